//! `reindex`: rebuilds a route's search index under another name, and moves its alias.

use snapsync_stream::{Difference, Reindex, ReindexOutcome, StreamStatuses};

use super::{App, app::SelectedRoute, stream_progress::with_progress_bars};
use crate::{
    args::ReindexArgs,
    exit::Failure,
    output::{plural, printable},
};

/// How many of the differences in the new index are logged.
const MAX_LOGGED_DIFFERENCES: usize = 20;

pub(super) async fn run(app: &App<'_>, args: ReindexArgs) -> Result<(), Failure> {
    let SelectedRoute { stream, route, .. } = app.select_route(&args.route)?;
    app.require_writable(stream, route)?;
    // The command may have to run the stream, which must not include the routes of migrations.
    let config = &app.config.runnable_streams[stream];
    let context = app.stream_context(app.redis());
    let statuses = StreamStatuses::default();
    let reindex = Reindex::new(&context, (stream, route), config, &statuses)?;

    let mut differences = 0;
    let log_difference = |difference: Difference| {
        differences += 1;
        if differences <= MAX_LOGGED_DIFFERENCES {
            tracing::warn!("{}", printable(&difference.to_string()));
        }
    };
    let outcome = match &args.into {
        Some(index) => with_progress_bars(&statuses, reindex.run(index, log_difference)).await?,
        None => reindex.cancel().await?,
    };
    app.output.print(&outcome, || format!("{route}: {}", describe(&outcome)))
}

fn describe(outcome: &ReindexOutcome) -> String {
    let ReindexOutcome { alias, index, previous, verified, .. } = outcome;
    let Some(previous) = previous else { return format!("the alias {alias} stays on {index}") };
    let checked =
        verified.map(|report| format!(", after {} checked", plural(report.checked, "row")));
    format!(
        "the alias {alias} has moved to {index}{}. {previous} is kept, and no longer written: \
         `--into {previous}` goes back",
        checked.unwrap_or_default()
    )
}
