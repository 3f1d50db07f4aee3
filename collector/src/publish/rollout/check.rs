//! Runs the command that must pass after each stage of a rollout.

use std::time::Duration;

use snapsync_common::{
    DatasetName,
    format::{AbortCause, Objection, Rollout},
};
use tokio::{
    io::{AsyncReadExt, copy, sink},
    net::unix::pipe::Receiver,
    time::timeout,
};

use crate::Program;

/// How long the command may run. One that gives no answer has failed.
const CHECK_TIMEOUT: Duration = Duration::from_secs(300);
/// How much of the command's standard output goes into the objection.
const MAX_OUTPUT_BYTES: u64 = 300;

/// Runs `check` for the last stage that `rollout` has reached. Fails unless it exits with 0.
pub(super) async fn run(
    check: &Program,
    dataset: &DatasetName,
    rollout: &Rollout,
) -> Result<(), Objection> {
    let variables = [
        ("SNAPSYNC_DATASET", dataset.to_string()),
        ("SNAPSYNC_STAGE", rollout.stage().into()),
        ("SNAPSYNC_VERSION", rollout.staged.version.to_string()),
    ];
    let mut output = Vec::new();
    let run = async {
        let (mut process, stdout) = check.spawn(&variables)?;
        let mut stdout = Receiver::from_owned_fd(stdout.into())?;
        let read_output = async {
            (&mut stdout).take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await?;
            copy(&mut stdout, &mut sink()).await
        };
        let (status, _) = tokio::join!(process.child.wait(), read_output);
        status
    };
    let failure = match timeout(CHECK_TIMEOUT, run).await {
        Ok(Ok(status)) if status.success() => return Ok(()),
        Ok(Ok(status)) => format!("failed with {status}"),
        Ok(Err(error)) => format!("cannot start: {error}"),
        Err(_) => format!("did not end within {} s", CHECK_TIMEOUT.as_secs()),
    };
    let mut message = format!("the check {} {failure}", check.name());
    let output = String::from_utf8_lossy(&output).replace(char::is_control, " ");
    if !output.trim().is_empty() {
        message += &format!(" ({})", output.trim());
    }
    Err(Objection::new(AbortCause::CheckFailed, message))
}
