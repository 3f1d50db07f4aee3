//! The problems of the named clients of the change feed.

use super::{Context, Kind, Problem, list_names};
use crate::{
    DatasetName, Version,
    clients::{ClientProgress, ClientView},
    config::duration::format_seconds,
};

pub(super) fn find(context: &Context<'_>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for client in &context.overview.clients {
        let live = client.datasets.iter().filter(|(_, progress)| progress.processes > 0);
        for (dataset, progress) in live {
            let problem = live_problem(context, &client.name, dataset, progress);
            problems.extend(problem.map(|problem| problem.about(dataset)));
        }
        problems.extend(silent(client));
    }
    problems
}

fn live_problem(
    context: &Context<'_>,
    client: &str,
    dataset: &DatasetName,
    progress: &ClientProgress,
) -> Option<Problem> {
    if let Some(error) = &progress.error {
        return Some(rejected(context, client, dataset, progress.version, error));
    }

    let version = progress.version?;
    if progress.state == "ahead" {
        let title = format!("The client {client} has a version of {dataset} that Redis has lost");
        let problem =
            Problem::new(Kind::ClientAhead, title, format!("It serves version {version}."))
                .advise(
                    "A client never goes backwards, so it waits for a newer version. Publish one.",
                )
                .suggest(context.commands.general("collector -c FILE --once"));
        return Some(problem.alert_if(context.has_max_age_flag()));
    }
    context.is_lagging(progress.lag_seconds).then(|| {
        let lag = format_seconds(progress.lag_seconds);
        let title = format!("The client {client} lags on {dataset} by {lag}");
        Problem::new(Kind::ClientLagging, title, format!("It still serves version {version}."))
            .advise("Check that its node is current, and read the client's log.")
            .alert_if(context.exceeds_max_age_flag(progress.lag_seconds))
    })
}

/// `served` is the version that the client still serves, if it has ever accepted one.
fn rejected(
    context: &Context<'_>,
    client: &str,
    dataset: &DatasetName,
    served: Option<Version>,
    error: &str,
) -> Problem {
    let title = format!("The client {client} refuses the newest version of {dataset}");
    let problem =
        Problem::new(Kind::ClientRejected, title, error).alert_if(context.has_max_age_flag());
    let (Some(served), Some(head)) = (served, context.overview.datasets.get(dataset)) else {
        return problem.advise("It has no data. Correct the source, or the client's checks.");
    };
    let newest = head.rollout.as_ref().map_or(head.version, |rollout| rollout.version);
    problem
        .advise("It keeps what it has. See what has changed since, and roll back if that is bad.")
        .suggest(context.commands.diff(dataset, served, newest))
        .suggest(context.commands.rollback(dataset, served))
}

fn silent(client: &ClientView) -> Option<Problem> {
    let silent = client.datasets.iter().filter(|(_, progress)| progress.processes == 0);
    let names: Vec<_> = silent.map(|(name, _)| name.as_str()).collect();
    (!names.is_empty()).then(|| {
        let datasets = list_names(names.iter().copied(), names.len());
        let cause = format!("It has stopped asking for {datasets}, without saying that it leaves.");
        Problem::new(Kind::ClientSilent, format!("The client {} is silent", client.name), cause)
            .advise("See whether it has crashed or is cut off. It is forgotten after a minute.")
    })
}
