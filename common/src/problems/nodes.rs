//! The problems of nodes. Nodes that have the same problem are named together.

use std::collections::{BTreeMap, BTreeSet};

use super::{Commands, Context, Kind, Problem, list_names};
use crate::{
    DatasetName, Version,
    config::duration::format_seconds,
    overview::{NodeProgress, NodeView, group_by_shared},
};

/// The most problems of one kind and dataset. Causes often differ only in a number or a path, so
/// the nodes with further ones share one problem.
const MAX_CAUSES: usize = 5;
const OTHER_CAUSES: &str = "Their causes differ. The table of the dataset's nodes has each.";

/// The nodes that share one problem with a dataset.
struct Affected<'a> {
    cause: &'a str,
    nodes: Vec<&'a [&'a NodeView]>,
    max_lag_seconds: u64,
    /// The oldest version that one of the nodes still serves.
    oldest_version: Option<Version>,
}

pub(super) fn find(context: &Context<'_>) -> Vec<Problem> {
    let mut problems = dataset_problems(context);
    problems.extend(silent_nodes(&context.overview.nodes));
    problems
}

fn dataset_problems(context: &Context<'_>) -> Vec<Problem> {
    let live_nodes = context.overview.nodes.iter().filter(|node| node.live);
    let groups = group_by_shared(live_nodes, |node| &node.datasets);
    let mut found = BTreeMap::<_, Vec<Affected<'_>>>::new();
    for (datasets, nodes) in &groups {
        for (name, progress) in *datasets {
            for (kind, cause) in faults(context, progress) {
                let affected = with_cause(found.entry((kind, name)).or_default(), cause);
                affected.nodes.push(nodes);
                affected.max_lag_seconds = affected.max_lag_seconds.max(progress.lag_seconds);
                affected.oldest_version =
                    affected.oldest_version.into_iter().chain(progress.version).min();
            }
        }
    }

    let mut problems = Vec::new();
    for ((kind, name), causes) in found {
        for affected in causes {
            problems.push(describe(context, kind, name, &affected).about(name));
        }
    }
    problems
}

/// Returns each kind of problem that a node has with one dataset, and its cause.
fn faults<'a>(
    context: &Context<'_>,
    progress: &'a NodeProgress,
) -> impl Iterator<Item = (Kind, &'a str)> + use<'a> {
    let loading = match (&progress.error, progress.state) {
        (Some(error), _) => Some((Kind::NodeFailing, error.as_str())),
        _ if !context.is_lagging(progress.lag_seconds) => None,
        (None, "loading") => Some((Kind::NodeLagging, "A snapshot is still loading.")),
        (None, "empty") => Some((Kind::NodeLagging, "No version has loaded yet.")),
        (None, _) => Some((Kind::NodeLagging, "A newer version has not arrived.")),
    };
    let cache = progress.cache_error.as_deref().map(|error| (Kind::DiskCacheFailing, error));
    loading.into_iter().chain(cache)
}

/// Returns the entry of `causes` that nodes with `cause` belong to. It adds one if necessary.
fn with_cause<'a, 'b>(causes: &'b mut Vec<Affected<'a>>, cause: &'a str) -> &'b mut Affected<'a> {
    let known = causes.iter().position(|affected| affected.cause == cause);
    let position = known.unwrap_or(causes.len().min(MAX_CAUSES));
    if position == causes.len() {
        let cause = if position < MAX_CAUSES { cause } else { OTHER_CAUSES };
        causes.push(Affected {
            cause,
            nodes: Vec::new(),
            max_lag_seconds: 0,
            oldest_version: None,
        });
    }
    &mut causes[position]
}

fn describe(
    context: &Context<'_>,
    kind: Kind,
    name: &DatasetName,
    affected: &Affected<'_>,
) -> Problem {
    let nodes = || affected.nodes.iter().copied().flatten();
    let count = affected.nodes.iter().map(|group| group.len()).sum();
    let names = list_names(nodes().map(|node| node.name.as_str()), count);
    let subject = format!("The {} {names}", if count == 1 { "node" } else { "nodes" });
    let is_alert = context.exceeds_max_age_flag(affected.max_lag_seconds);
    match kind {
        Kind::NodeFailing => {
            let problem =
                Problem::new(kind, format!("{subject} cannot load {name}"), affected.cause)
                    .alert_if(is_alert);
            let Some(version) = affected.oldest_version else {
                return problem
                    .advise("Reads of it fail there. Remove the cause, or publish other data.")
                    .suggest(context.commands.on_dataset("history", name));
            };
            problem
                .advise("An earlier version is served there. Remove the cause, or roll back.")
                .suggest(context.commands.rollback(name, version))
        }
        Kind::NodeLagging => {
            let verb = if count == 1 { "lags" } else { "lag" };
            let lag = format_seconds(affected.max_lag_seconds);
            let address = nodes().next().and_then(|node| node.address.as_ref());
            Problem::new(kind, format!("{subject} {verb} on {name} by {lag}"), affected.cause)
                .advise(
                    "If this lasts, check its link to Redis or its relay, and read the node's log.",
                )
                .suggest(address.map(Commands::node_health))
                .alert_if(is_alert)
        }
        _ => Problem::new(kind, format!("{subject} cannot save {name} to disk"), affected.cause)
            .advise("Make room in the folder of `--cache-dir`, or correct its permissions."),
    }
}

/// Returns a problem for each silent node. Those behind a relay that is not live share one.
fn silent_nodes(nodes: &[NodeView]) -> Vec<Problem> {
    let live_names: BTreeSet<_> =
        nodes.iter().filter(|node| node.live).map(|node| &node.name).collect();
    let mut problems = Vec::new();
    let mut names_by_relay = BTreeMap::<_, Vec<_>>::new();
    for node in nodes.iter().filter(|node| !node.live) {
        match node.via.as_ref().filter(|relay| !live_names.contains(relay)) {
            Some(relay) => names_by_relay.entry(relay).or_default().push(node.name.as_str()),
            None => problems.push(silent_node(node)),
        }
    }
    for (relay, names) in names_by_relay {
        let title = format!("Nothing is known of the nodes behind {relay}");
        let cause = format!(
            "The reports of {} came through that relay, which no longer reports.",
            list_names(names.iter().copied(), names.len())
        );
        let advice = "If they still run, they get no new versions: start the relay again, and \
                      give each a second `--upstream`. They are forgotten after 10 minutes.";
        problems.push(Problem::new(Kind::NodeSilent, title, cause).advise(advice));
    }
    problems
}

fn silent_node(node: &NodeView) -> Problem {
    let silence = format_seconds(node.reported_seconds_ago);
    let mut cause = format!("It has not reported for {silence}, so it has stopped or is cut off.");
    if !node.datasets.is_empty() {
        let names = node.datasets.keys().map(DatasetName::as_str);
        cause += &format!(" It followed {}.", list_names(names, node.datasets.len()));
    }
    Problem::new(Kind::NodeSilent, format!("The node {} is silent", node.name), cause)
        .advise("See whether it runs, and start it again. It is forgotten after 10 minutes.")
        .suggest(node.address.as_ref().map(Commands::node_health))
}
