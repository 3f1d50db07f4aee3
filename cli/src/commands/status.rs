use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::Serialize;
use snapsync_collector::held;
use snapsync_common::{
    Clock, DatasetName, Digest, History, Timestamp, Version,
    format::{Check, Controls, Holding, Manifest},
    store::Heard,
};
use url::Url;

use super::{App, outcome};
use crate::{
    exit::Failure,
    output::{printable, span, table},
};

#[derive(Serialize)]
struct Status {
    datasets: BTreeMap<DatasetName, Head>,
    nodes: Vec<NodeStatus>,
}

#[derive(Serialize)]
struct Head {
    version: Version,
    records: u64,
    digest: Digest,
    /// Since the source was last seen to have these records.
    age_seconds: u64,
    paused: bool,
    deleted: bool,
    /// Why a collection is held, if one is.
    held: Option<String>,
}

#[derive(Serialize)]
struct NodeStatus {
    name: String,
    address: Option<Url>,
    live: bool,
    reported_seconds_ago: u64,
    datasets: BTreeMap<DatasetName, Position>,
}

/// Where a node stands against the head.
#[derive(Serialize)]
struct Position {
    version: Option<Version>,
    state: &'static str,
    /// Since the first version that the node lacks was published.
    lag_seconds: u64,
    error: Option<String>,
}

pub(super) async fn run(app: &App<'_>, max_age: Option<Duration>) -> Result<(), Failure> {
    let store = app.redis();
    let (catalog, reports) = (store.catalog().await?, store.reports().await?);
    let reported = reports.iter().flat_map(|heard| heard.report.datasets.keys());
    let mut histories = BTreeMap::new();
    for name in catalog.keys().chain(reported).collect::<BTreeSet<_>>() {
        histories.insert(name.clone(), History::read(&*store, name, Version(0)).await?);
    }
    let now = Clock::system().now();
    let mut datasets = BTreeMap::new();
    for (name, history) in &histories {
        let held = held::manifest(&*store, name).await.ok().flatten().and_then(|held| held.note);
        datasets.extend(
            head(history, catalog.get(name), now).map(|head| (name.clone(), Head { held, ..head })),
        );
    }
    let nodes = reports.into_iter().map(|heard| node(heard, &histories, now)).collect();
    let status = Status { datasets, nodes };
    app.output
        .result(&status, || format!("{}\n\n{}", dataset_table(&status), node_table(&status)))?;
    let alerts = max_age.map(|max_age| alerts(&status, max_age.as_secs())).unwrap_or_default();
    outcome::combine(alerts.into_iter().map(Failure::attention).collect())
}

/// What is older than `limit` seconds, or missing.
fn alerts(status: &Status, limit: u64) -> BTreeSet<String> {
    let mut alerts = BTreeSet::new();
    if status.datasets.is_empty() {
        alerts.insert("Redis has no datasets".into());
    }
    for (name, head) in
        status.datasets.iter().filter(|(_, head)| !head.deleted && head.age_seconds > limit)
    {
        alerts.insert(format!("{name} is {} old", span(head.age_seconds)));
    }
    for node in status.nodes.iter().filter(|node| node.live) {
        for (name, position) in &node.datasets {
            if !status.datasets.contains_key(name) {
                alerts.insert(format!("Redis lacks {name}, which nodes follow"));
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

fn head(history: &History, check: Option<&Check>, now: Timestamp) -> Option<Head> {
    let head = history.head().ok()??;
    let check = check.filter(|check| check.stamp.digest == head.digest);
    let checked = check.map_or(head.checked, |check| check.time.max(head.checked));
    let age_seconds = now.since(checked).as_secs();
    let Manifest { version, records, digest, controls: Controls { paused, deleted, .. }, .. } =
        *head;
    Some(Head { version, records, digest, age_seconds, paused, deleted, held: None })
}

fn node(heard: Heard, histories: &BTreeMap<DatasetName, History>, now: Timestamp) -> NodeStatus {
    let (live, Heard { age, report }) = (heard.is_live(), heard);
    let place = |(name, holding)| {
        let position = position(holding, &histories[&name], now);
        (name, position)
    };
    NodeStatus {
        name: report.name,
        address: report.address,
        live,
        reported_seconds_ago: age.as_secs(),
        datasets: report.datasets.into_iter().map(place).collect(),
    }
}

fn position(holding: Holding, history: &History, now: Timestamp) -> Position {
    let version = holding.serving.map(|stamp| stamp.version);
    let lacking = history.manifests().iter().find(|manifest| Some(manifest.version) > version);
    let state = match (holding.serving, lacking) {
        _ if holding.loading.is_some() => "loading",
        (None, _) => "empty",
        (_, Some(_)) => "behind",
        (serving, _) if serving == history.manifests().last().map(|head| head.stamp()) => "current",
        _ => "ahead",
    };
    let lag_seconds = lacking.map_or(0, |manifest| now.since(manifest.time).as_secs());
    Position { version, state, lag_seconds, error: holding.failure.map(|failure| failure.message) }
}

fn dataset_table(status: &Status) -> String {
    if status.datasets.is_empty() {
        return "Redis has no datasets.".into();
    }
    let rows = status.datasets.iter().map(|(name, head)| {
        let state = match head {
            Head { deleted: true, .. } => "deleted".into(),
            Head { paused: true, .. } => "paused".into(),
            Head { held: Some(reason), .. } => format!("held: {reason}"),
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

fn node_table(status: &Status) -> String {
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
        for (dataset, Position { version, state, lag_seconds, error }) in &node.datasets {
            let version = version.map_or("-".into(), |version| version.to_string());
            let state =
                error.as_ref().map_or(state.to_string(), |error| format!("{state}: {error}"));
            let state = silent.clone().unwrap_or(state);
            rows.push([node.name.clone(), dataset.to_string(), version, span(*lag_seconds), state]);
        }
    }
    table(["NODE", "DATASET", "VERSION", "LAG", "STATE"], rows)
}
