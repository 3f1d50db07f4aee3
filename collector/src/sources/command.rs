//! Reads a dataset from the standard output of a program.

use std::{
    fmt, io,
    path::{PathBuf, absolute},
    process::Stdio,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

use super::{CollectResult, context::ReadContext};
use crate::{CollectError, Format, FormatOptions};

/// A program that prints a dataset. It runs without a shell, so its arguments are not interpreted.
#[derive(Clone, PartialEq)]
pub(super) struct CommandSource {
    /// The program, followed by its arguments.
    command_line: Vec<String>,
    pub(super) working_dir: PathBuf,
    pub(super) options: FormatOptions,
}

impl CommandSource {
    pub(super) fn new(
        command_line: Vec<String>,
        mut options: FormatOptions,
    ) -> Result<Self, String> {
        if command_line.first().is_none_or(String::is_empty) {
            return Err("`command` names no program".into());
        }
        let default_format = if options.at.is_some() { Format::Json } else { Format::Jsonl };
        options.format = options.format.or(Some(default_format));
        Ok(Self { command_line, working_dir: ".".into(), options })
    }

    /// Returns the name for messages. It is only the program, because arguments may be secrets.
    pub(super) fn name(&self) -> &str {
        self.command_line[0].split_whitespace().next().unwrap_or_default()
    }

    pub(super) async fn collect(&self, context: &ReadContext) -> CollectResult {
        let source_error = |cause| CollectError::Source(format!("{}: {cause}", self.name()));
        let (mut process, stdout) =
            self.spawn().map_err(|error| source_error(format!("cannot start: {error}")))?;

        let mut builder = context.collection_builder().for_replies();
        let mut stdout = context.monitor().wrap(stdout);
        let input_name = format!("the output of {}", self.name());
        let options = self.options.clone();
        let format = options.format.unwrap_or(Format::Jsonl);
        let parse = move || {
            let parsed = builder.add_input(&input_name, &mut stdout, format, &options);
            let collected = parsed.and_then(|_| builder.finish());
            (collected, stdout.has_ended)
        };
        let (collected, output_has_ended) = context.run_blocking(parse).await;

        // A program that crashes leaves an incomplete last line, which fails to parse. The exit
        // status is then the real cause, so it is also checked after a parse error at the end.
        if collected.is_ok() || output_has_ended {
            let waited = process.child.wait().await;
            let status = waited.map_err(|error| source_error(error.to_string()))?;
            if !status.success() {
                return Err(source_error(format!("it failed with {status}")));
            }
        }
        collected
    }

    /// Starts the program in a new process group. Returns it with its standard output.
    fn spawn(&self) -> io::Result<(ProcessGroup, io::PipeReader)> {
        let working_dir = absolute(&self.working_dir)?;
        let name = self.command_line[0].as_str();
        // A name without a slash is looked up in `PATH`.
        let program = if name.contains('/') { working_dir.join(name) } else { name.into() };
        let (pipe_reader, pipe_writer) = io::pipe()?;
        let child = Command::new(program)
            .args(&self.command_line[1..])
            .current_dir(working_dir)
            .stdin(Stdio::null())
            .stdout(pipe_writer)
            .process_group(0)
            .spawn()?;
        let group_id = child.id().and_then(|id| Pid::from_raw(id as i32));
        Ok((ProcessGroup { child, group_id }, pipe_reader))
    }
}

impl fmt::Debug for CommandSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Command").field(&self.name()).finish_non_exhaustive()
    }
}

/// A program and the processes that it has started.
///
/// Dropping it kills them all, unless the program has exited and has been waited for.
struct ProcessGroup {
    child: Child,
    group_id: Option<Pid>,
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // After the program has been waited for, another process may have been given its id.
        let was_waited_for = self.child.id().is_none();
        if !was_waited_for && let Some(group_id) = self.group_id {
            // An error means that the processes have already exited.
            let _ = kill_process_group(group_id, Signal::KILL);
        }
    }
}
