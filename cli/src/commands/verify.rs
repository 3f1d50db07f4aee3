//! `verify`: compares a route's target with its origin, and can repair the differences.

use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use snapsync_stream::{Difference, VerifyOptions, VerifyReport, verify};
use tokio::time::sleep;

use super::{App, app::SelectedRoute};
use crate::{
    args::VerifyArgs,
    exit::Failure,
    output::{PROGRESS_INTERVAL, plural, printable, spinner},
};

/// How many differences the JSON result lists. Its counts include all of them.
const MAX_LISTED_DIFFERENCES: usize = 10_000;

/// The result of the command, as `--json` prints it.
#[derive(Serialize)]
struct VerifyOutput<'a> {
    route: &'a str,
    #[serde(flatten)]
    report: VerifyReport,
    differences: Vec<Difference>,
}

pub(super) async fn run(app: &App<'_>, args: VerifyArgs) -> Result<(), Failure> {
    let SelectedRoute { stream, route, stream_config } = app.select_route(&args.route)?;
    if args.repair {
        app.require_writable(stream, route)?;
    }
    let context = app.stream_context(app.redis());
    let progress = spinner("comparing", "{human_pos} rows read");
    let mut options = VerifyOptions::default();
    options.repair = args.repair;
    options.since = args.since;

    // Text output shows each difference at once. JSON output lists them in the final result.
    let mut differences = Vec::new();
    let on_difference = |difference: Difference| {
        if !app.output.is_json() {
            let line = || printable(&difference.to_string());
            // If the output is broken, printing the final result reports that.
            let _ = progress.suspend(|| app.output.print(&(), line));
        } else if differences.len() < MAX_LISTED_DIFFERENCES {
            differences.push(difference);
        }
    };
    let update_progress = async {
        loop {
            progress.set_position(options.progress.load(Relaxed));
            sleep(PROGRESS_INTERVAL).await;
        }
    };
    let compare = verify(&context, (stream, route), stream_config, &options, on_difference);
    let report = tokio::select! {
        result = compare => result?,
        never = update_progress => never,
    };
    progress.finish_and_clear();

    let json = VerifyOutput { route: route.as_str(), report, differences };
    app.output.print(&json, || format!("{route}: {}", describe(&report)))?;
    if report.remaining() == 0 {
        return Ok(());
    }
    let remaining = plural(report.remaining(), "difference");
    let message = if args.repair {
        format!("{remaining} left: see `snapsync parked list`")
    } else {
        format!("{remaining}: fix them with --repair")
    };
    Err(Failure::attention(message))
}

fn describe(report: &VerifyReport) -> String {
    let mut text = format!(
        "{} checked, {} missing, {} extra, {} different",
        plural(report.checked, "row"),
        report.missing,
        report.extra,
        report.different
    );
    if report.repaired > 0 {
        text += &format!(", {} repaired", report.repaired);
    }
    if report.unsettled > 0 {
        text += &format!(", {} changing too fast to tell", report.unsettled);
    }
    text
}
