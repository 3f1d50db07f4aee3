use std::{collections::BTreeSet, time::Duration};

use serde::Serialize;
use snapsync_common::{
    Clock, Version,
    overview::{HeadView, NodeProgress, Overview},
};
use snapsync_stream::StreamStatus;

use super::{App, outcome, stream_status};
use crate::{
    exit::Failure,
    output::{printable, span, table},
};

pub(super) async fn run(app: &App<'_>, max_age: Option<Duration>) -> Result<(), Failure> {
    #[derive(Serialize)]
    struct Shown<'a> {
        #[serde(flatten)]
        status: &'a Overview,
        streams: &'a stream_status::Streams,
    }
    let store = app.redis();
    let (status, streams) = (
        Overview::read(&*store, &*store, Clock::system().now()).await?,
        StreamStatus::read_all(&app.host(store)).await?,
    );
    app.output.result(&Shown { status: &status, streams: &streams }, || {
        let routes = (!streams.is_empty()).then(|| stream_status::tables(&streams));
        [dataset_table(&status), node_table(&status)]
            .into_iter()
            .chain(routes)
            .collect::<Vec<_>>()
            .join("\n\n")
    })?;
    let Some(limit) = max_age.map(|max_age| max_age.as_secs()) else { return Ok(()) };
    let mut alerts = alerts(&status, limit);
    alerts.extend(stream_status::alerts(&streams, limit));
    if status.datasets.is_empty() && streams.is_empty() {
        alerts.insert("Redis has no datasets".into());
    }
    outcome::combine(alerts.into_iter().map(Failure::attention).collect())
}

/// What is older than `limit` seconds, or missing.
fn alerts(status: &Overview, limit: u64) -> BTreeSet<String> {
    let mut alerts = BTreeSet::new();
    for (name, head) in status.datasets.iter().filter(|(_, head)| !head.deleted) {
        if head.version == Version(0) {
            alerts.insert(format!("{name} is held, and has no version"));
        } else if head.age_seconds > limit {
            alerts.insert(format!("{name} is {} old", span(head.age_seconds)));
        }
    }
    for node in status.nodes.iter().filter(|node| node.live) {
        for (name, position) in &node.datasets {
            if !status.datasets.contains_key(name) {
                alerts.insert(format!("Redis lacks {name}, which nodes follow: start its collector, or run `snapsync resume {name}`"));
            } else if position.lag_seconds > limit {
                alerts.insert(format!(
                    "{} lags on {name} by {}",
                    printable(&node.name),
                    span(position.lag_seconds)
                ));
            }
        }
    }
    alerts
}

fn dataset_table(status: &Overview) -> String {
    if status.datasets.is_empty() {
        return "Redis has no datasets.".into();
    }
    let rows = status.datasets.iter().map(|(name, head)| {
        let state = match head {
            HeadView { deleted: true, .. } => "deleted".into(),
            HeadView { paused: true, held: Some(reason), .. } => format!("paused; held: {reason}"),
            HeadView { paused: true, .. } => "paused".into(),
            HeadView { held: Some(reason), .. } => format!("held: {reason}"),
            _ => "ok".into(),
        };
        [
            name.to_string(),
            head.version.to_string(),
            head.records.to_string(),
            span(head.age_seconds),
            state,
        ]
    });
    table(["DATASET", "VERSION", "RECORDS", "AGE", "STATE"], rows)
}

fn node_table(status: &Overview) -> String {
    if status.nodes.is_empty() {
        return "No node has reported.".into();
    }
    let mut rows = Vec::new();
    for node in &status.nodes {
        let silent =
            (!node.live).then(|| format!("silent for {}", span(node.reported_seconds_ago)));
        if node.datasets.is_empty() {
            let state = silent.clone().unwrap_or("empty".into());
            rows.push([node.name.clone(), "-".into(), "-".into(), "-".into(), state]);
        }
        for (dataset, NodeProgress { version, state, lag_seconds, error }) in &node.datasets {
            let version = version.map_or("-".into(), |version| version.to_string());
            let state =
                error.as_ref().map_or(state.to_string(), |error| format!("{state}: {error}"));
            let state = silent.clone().unwrap_or(state);
            rows.push([node.name.clone(), dataset.to_string(), version, span(*lag_seconds), state]);
        }
    }
    table(["NODE", "DATASET", "VERSION", "LAG", "STATE"], rows)
}
