//! `status`: shows the datasets, the nodes and the streams. With `--max-age`, it also alerts.

use std::{collections::BTreeSet, time::Duration};

use serde::Serialize;
use snapsync_common::{
    Clock, Version,
    clients::ClientProgress,
    overview::{HeadView, NodeProgress, NodeView, Overview},
};
use snapsync_stream::StreamStatus;

use super::{
    App,
    problem_status::Problems,
    stream_status::{self, StatusByStream},
};
use crate::{
    exit::{Failure, combine_failures},
    output::{format_seconds, format_table, printable},
};

/// The result of the command, as `--json` prints it.
#[derive(Serialize)]
struct StatusOutput<'a> {
    #[serde(flatten)]
    overview: &'a Overview,
    streams: &'a StatusByStream,
    #[serde(flatten)]
    problems: &'a Problems,
}

pub(super) async fn run(app: &App<'_>, max_age: Option<Duration>) -> Result<(), Failure> {
    let store = app.redis();
    let mut overview = Overview::read(&*store, &*store, &*store, Clock::system().now()).await?;
    let problems = Problems::read(&*store, &mut overview).await?;
    let streams = StreamStatus::read_all(&app.stream_context(store)).await?;
    let json = StatusOutput { overview: &overview, streams: &streams, problems: &problems };
    app.output.print(&json, || describe(&overview, &streams, &problems))?;

    let mut alerts = rollout_alerts(&overview);
    let Some(max_age) = max_age else {
        return combine_failures(alerts.into_iter().map(Failure::attention).collect());
    };
    alerts.extend(dataset_and_node_alerts(&overview, max_age.as_secs()));
    alerts.extend(client_alerts(&overview, max_age.as_secs()));
    alerts.extend(stream_status::alerts(&streams, max_age.as_secs()));
    if overview.datasets.is_empty() && streams.is_empty() {
        alerts.insert("Redis has no datasets".into());
    }
    combine_failures(alerts.into_iter().map(Failure::attention).collect())
}

/// Returns a message for each rollout that cannot succeed unless a person acts.
fn rollout_alerts(overview: &Overview) -> BTreeSet<String> {
    let alert = |(name, head): (_, &HeadView)| {
        let state = head.rollout_state.as_ref().filter(|state| state.needs_attention)?;
        Some(format!("the rollout of {name} {}", printable(&state.text)))
    };
    overview.datasets.iter().filter_map(alert).collect()
}

/// Returns a message for each dataset that is missing, lost or too old, and each node that lags.
fn dataset_and_node_alerts(overview: &Overview, max_age_seconds: u64) -> BTreeSet<String> {
    let mut alerts = BTreeSet::new();
    for (name, head) in overview.datasets.iter().filter(|(_, head)| !head.deleted) {
        if let Some(abort) = &head.aborted {
            alerts.insert(format!(
                "the rollout of {name} was aborted, because {}",
                printable(&abort.objection.message)
            ));
        }
        if head.version == Version(0) {
            alerts.insert(format!("{name} is held, and has no version"));
        } else if head.age_seconds > max_age_seconds {
            alerts.insert(format!("{name} is {} old", format_seconds(head.age_seconds)));
        }
    }
    for (name, _) in overview.datasets.iter().filter(|(_, head)| head.lost_version.is_some()) {
        alerts.insert(format!(
            "Redis is behind the nodes on {name}: start its collector, \
             or run `snapsync pause {name}`, and then `resume` unless it was paused"
        ));
    }
    for node in overview.nodes.iter().filter(|node| node.live) {
        for (name, progress) in &node.datasets {
            if !overview.datasets.contains_key(name) {
                alerts.insert(format!(
                    "Redis lacks {name}, which nodes follow: \
                     start its collector, or run `snapsync resume {name}`"
                ));
            } else if progress.lag_seconds > max_age_seconds {
                let lag = format_seconds(progress.lag_seconds);
                alerts.insert(format!("{} lags on {name} by {lag}", printable(&node.name)));
            }
        }
    }
    alerts
}

/// Returns a message for each live client that has rejected a version, lags or is ahead.
fn client_alerts(overview: &Overview, max_age_seconds: u64) -> Vec<String> {
    let mut alerts = Vec::new();
    for client in &overview.clients {
        let name = printable(&client.name);
        let live = client.datasets.iter().filter(|(_, progress)| progress.processes > 0);
        for (dataset, progress) in live {
            if let Some(error) = &progress.error {
                alerts.push(format!("on {dataset}, the client {name} has {}", printable(error)));
            } else if progress.state == "ahead" {
                alerts.push(format!(
                    "the client {name} has a version of {dataset} that Redis has lost"
                ));
            } else if progress.version.is_some() && progress.lag_seconds > max_age_seconds {
                let lag = format_seconds(progress.lag_seconds);
                alerts.push(format!("the client {name} lags on {dataset} by {lag}"));
            }
        }
    }
    alerts
}

fn describe(overview: &Overview, streams: &StatusByStream, problems: &Problems) -> String {
    let mut sections = vec![dataset_table(overview), node_table(overview)];
    if !overview.clients.is_empty() {
        sections.push(client_table(overview));
    }
    if !streams.is_empty() {
        sections.push(stream_status::describe(streams));
    }
    sections.extend(problems.describe());
    sections.join("\n\n")
}

fn dataset_table(overview: &Overview) -> String {
    if overview.datasets.is_empty() {
        return "Redis has no datasets.".into();
    }
    let rows = overview.datasets.iter().map(|(name, head)| {
        [
            name.to_string(),
            head.version.to_string(),
            head.records.to_string(),
            format_seconds(head.age_seconds),
            dataset_state(head),
        ]
    });
    format_table(["DATASET", "VERSION", "RECORDS", "AGE", "STATE"], rows)
}

fn dataset_state(head: &HeadView) -> String {
    let failure = head.collection_error.as_ref().filter(|_| !head.deleted);
    let failure = failure.map(|error| format!("collections are failing: {error}"));
    let states: Vec<_> =
        version_state(head).into_iter().chain(rollout_state(head)).chain(failure).collect();
    if states.is_empty() { "ok".into() } else { states.join("; ") }
}

fn rollout_state(head: &HeadView) -> Option<String> {
    if let (Some(rollout), Some(state)) = (&head.rollout, &head.rollout_state) {
        return Some(format!(
            "version {} is staged on {}, and {}",
            rollout.version, rollout.stage, state.text
        ));
    }
    let message = &head.aborted.as_ref()?.objection.message;
    // The reason for a hold may already say so.
    let is_said = head.held.as_ref().is_some_and(|held| held.contains(message));
    (!is_said).then(|| format!("the last rollout was aborted, because {message}"))
}

/// Returns what is unusual about the newest version, if anything is.
fn version_state(head: &HeadView) -> Option<String> {
    let state = match head {
        HeadView { lost_version: Some(version), .. } => {
            format!("Redis is behind: a node serves version {version}")
        }
        HeadView { deleted: true, .. } => "deleted".into(),
        HeadView { paused: true, held: Some(reason), .. } => format!("paused; held: {reason}"),
        HeadView { paused: true, .. } => "paused".into(),
        HeadView { held: Some(reason), .. } => format!("held: {reason}"),
        _ => return None,
    };
    Some(state)
}

/// Returns a table with a row for each dataset of each node, and one for each node without any.
fn node_table(overview: &Overview) -> String {
    if overview.nodes.is_empty() {
        return "No node has reported.".into();
    }
    let mut rows = Vec::new();
    for node in &overview.nodes {
        let name = match &node.via {
            Some(upstream) => format!("{} (via {upstream})", node.name),
            None => node.name.clone(),
        };
        if node.datasets.is_empty() {
            let state = node_state(node, None);
            rows.push([name.clone(), "-".into(), "-".into(), "-".into(), state]);
        }
        for (dataset, progress) in &node.datasets {
            rows.push([
                name.clone(),
                dataset.to_string(),
                progress.version.map_or("-".into(), |version| version.to_string()),
                format_seconds(progress.lag_seconds),
                node_state(node, Some(progress)),
            ]);
        }
    }
    format_table(["NODE", "DATASET", "VERSION", "LAG", "STATE"], rows)
}

fn node_state(node: &NodeView, progress: Option<&NodeProgress>) -> String {
    if !node.live {
        return format!("silent for {}", format_seconds(node.reported_seconds_ago));
    }
    match progress {
        None => "empty".into(),
        Some(NodeProgress { state, error: Some(error), .. }) => format!("{state}: {error}"),
        Some(NodeProgress { state, cache_error: Some(error), .. }) => {
            format!("{state}; the disk cache fails: {error}")
        }
        Some(NodeProgress { state, .. }) => state.to_string(),
    }
}

/// Returns a table with a row for each dataset of each client.
fn client_table(overview: &Overview) -> String {
    let mut rows = Vec::new();
    for client in &overview.clients {
        for (dataset, progress) in &client.datasets {
            rows.push([
                client.name.clone(),
                dataset.to_string(),
                progress.version.map_or("-".into(), |version| version.to_string()),
                format_seconds(progress.lag_seconds),
                client_state(progress),
            ]);
        }
    }
    format_table(["CLIENT", "DATASET", "VERSION", "LAG", "STATE"], rows)
}

fn client_state(progress: &ClientProgress) -> String {
    match progress {
        ClientProgress { processes: 1.., error: Some(error), .. } => error.clone(),
        ClientProgress { processes: live @ 1.., silent_processes: silent @ 1.., state, .. } => {
            format!("{state} ({live} live, {silent} silent)")
        }
        ClientProgress { processes: count @ 2.., state, .. } => {
            format!("{state} ({count} processes)")
        }
        ClientProgress { state, .. } => state.to_string(),
    }
}
