//! The problems of datasets: what is lost, failing, held, paused, too old or stuck in a rollout.

use std::collections::BTreeSet;

use super::{Context, Kind, MAX_LAG, Problem};
use crate::{
    DatasetName, Error, Version,
    config::duration::format_seconds,
    overview::{HeadView, Loss, group_by_shared},
};

pub(super) fn find(context: &Context<'_>) -> Vec<Problem> {
    let overview = context.overview;
    let mut problems = Vec::new();
    for (name, loss) in &overview.losses {
        problems.push(lost(context, name, loss).about(name));
    }
    for name in missing_datasets(context) {
        problems.push(missing(context, name).about(name));
    }
    let has_nothing = overview.datasets.is_empty() && overview.streams.is_empty();
    if has_nothing && problems.is_empty() && !overview.is_limited {
        problems.push(empty(context));
    }

    for (name, failure) in &overview.unpublished {
        let title = format!("{name} has no version, and its collections are failing");
        problems.push(collection_failing(context, title, &failure.error).about(name));
    }
    for (name, head) in overview.datasets.iter().filter(|(_, head)| !head.deleted) {
        let failing = head.collection_error.as_ref().map(|error| {
            collection_failing(context, format!("The collections of {name} are failing"), error)
        });
        let found = [
            failing.or_else(|| not_collected(context, name, head)),
            too_old(context, name, head),
            held(context, name, head),
            paused(context, name, head),
            rollout_blocked(context, name, head),
            rollout_aborted(context, name, head),
        ];
        problems.extend(found.into_iter().flatten().map(|problem| problem.about(name)));
    }
    problems
}

fn lost(context: &Context<'_>, name: &DatasetName, loss: &Loss) -> Problem {
    let has_head = context.overview.datasets.contains_key(name);
    let title = match &loss.error {
        Some(_) => format!("The newest version of {name} in Redis cannot be read"),
        None if has_head => format!("Redis is behind the nodes on {name}"),
        None => format!("Redis has lost {name}"),
    };
    let cause = match (&loss.error, loss.served) {
        (Some(error), _) => error.to_string(),
        (None, Some(version)) => format!(
            "A node still has version {version}, which Redis lacks. Redis may also have lost the \
             history and a held collection."
        ),
        (None, None) => "The catalog lists it, but no live node serves it.".into(),
    };
    let problem = Problem::new(Kind::Lost, title, cause).alert_if(context.has_max_age_flag());
    if matches!(loss.error, Some(Error::UnsupportedFormat(_))) {
        return problem.advise("Upgrade this program.");
    }
    if loss.served.is_none() {
        return problem.advise(PUBLISH_ADVICE).suggest(collect_once(context));
    }
    // Both commands restore the dataset. This one leaves it as paused as it was.
    let verb = if loss.is_paused { "pause" } else { "resume" };
    problem
        .advise(
            "Start its collector, or copy it back from the node. If nodes need a token, set \
             SNAPSYNC_TOKEN for this command.",
        )
        .suggest(context.commands.on_dataset(verb, name))
}

const PUBLISH_ADVICE: &str = "Start its collector, or publish it.";

fn collect_once(context: &Context<'_>) -> String {
    context.commands.general("collector -c FILE --once")
}

/// Returns the datasets that live nodes follow, and of which the store knows nothing.
fn missing_datasets<'a>(context: &Context<'a>) -> BTreeSet<&'a DatasetName> {
    let overview = context.overview;
    let live_nodes = overview.nodes.iter().filter(|node| node.live);
    let groups = group_by_shared(live_nodes, |node| &node.datasets);
    let followed = groups.into_iter().flat_map(|(datasets, _)| datasets.keys());
    followed
        .filter(|name| !overview.datasets.contains_key(*name))
        .filter(|name| !overview.losses.contains_key(*name))
        .collect()
}

fn missing(context: &Context<'_>, name: &DatasetName) -> Problem {
    let title = format!("Redis lacks {name}, which nodes follow");
    let cause = "It was never published or is lost, or a node's `--dataset` is misspelled.";
    Problem::new(Kind::Missing, title, cause)
        .advise(PUBLISH_ADVICE)
        .suggest(collect_once(context))
        .alert_if(context.has_max_age_flag())
}

fn empty(context: &Context<'_>) -> Problem {
    let namespace = &context.overview.namespace;
    let store = if context.overview.is_embedded { "The store" } else { "Redis" };
    let cause = format!("Nothing was published in the namespace {namespace}, or it is lost.");
    Problem::new(Kind::Empty, format!("{store} has no datasets"), cause)
        .advise("Check the namespace. Then start a collector, or publish a file.")
        .suggest(context.commands.general("publish NAME FILE --key FIELD"))
        .alert_if(context.has_max_age_flag())
}

fn collection_failing(context: &Context<'_>, title: String, error: &str) -> Problem {
    Problem::new(Kind::CollectionFailing, title, error)
        .advise("Remove the cause. This command reads the source, and publishes nothing.")
        .suggest(context.commands.general("check -c FILE"))
}

fn not_collected(context: &Context<'_>, name: &DatasetName, head: &HeadView) -> Option<Problem> {
    (head.overdue_seconds > MAX_LAG.as_secs() && !head.paused).then(|| {
        let cause = format!(
            "A collection was due {} ago. Its collector has stopped, or its source hangs.",
            format_seconds(head.overdue_seconds)
        );
        Problem::new(Kind::NotCollected, format!("{name} is no longer collected"), cause)
            .advise("Start the collector again. If the dataset is to stay as it is, pause it.")
            .suggest(context.commands.general("collector -c FILE"))
            .suggest(context.commands.on_dataset("pause", name))
    })
}

fn too_old(context: &Context<'_>, name: &DatasetName, head: &HeadView) -> Option<Problem> {
    let max_age = head.max_age_seconds.or(context.max_age.map(|max_age| max_age.as_secs()))?;
    if head.version == Version(0) || head.age_seconds <= max_age {
        return None;
    }
    let title = format!("{name} is {} old", format_seconds(head.age_seconds));
    let cause = format!(
        "Its source has not been read and found good within the limit of {}.",
        format_seconds(max_age)
    );
    let problem = Problem { is_alert: true, ..Problem::new(Kind::TooOld, title, cause) };
    let advice = if head.paused {
        "It is paused. Resume it once its source is good."
    } else if head.collection_error.is_some() {
        "Its collections fail, so remove the cause of that."
    } else if head.held.is_some() {
        "Its newest collection is held. Correct the source, or approve the change."
    } else if head.rollout.is_some() {
        "It gets older until its rollout ends. Choose a limit that is longer than a rollout."
    } else {
        let advice = "See that its collector or its stream runs, or collect it now.";
        return Some(problem.advise(advice).suggest(collect_once(context)));
    };
    Some(problem.advise(advice))
}

fn held(context: &Context<'_>, name: &DatasetName, head: &HeadView) -> Option<Problem> {
    let reason = head.held.as_ref()?;
    let digest = head.held_collection.as_ref()?.digest;
    let has_version = head.version > Version(0);
    let title = format!("{name} is held{}", if has_version { "" } else { ", and has no version" });
    let advice = if context.overview.is_embedded {
        "Correct the source, or restart `snapsync up` to accept the change."
    } else {
        "See what would change. Then correct the source, or approve the change."
    };
    let problem = Problem::new(Kind::Held, title, reason)
        .advise(advice)
        .suggest(context.commands.diff_held(name))
        .suggest(context.commands.approve(name, digest));
    Some(problem.alert_if(context.has_max_age_flag() && !has_version))
}

fn paused(context: &Context<'_>, name: &DatasetName, head: &HeadView) -> Option<Problem> {
    head.paused.then(|| {
        let cause = "Changes to its source are not published.";
        Problem::new(Kind::Paused, format!("{name} is paused"), cause)
            .advise("See who paused it and why. Resume it once its source is good.")
            .suggest(context.commands.on_dataset("history", name))
            .suggest(context.commands.on_dataset("resume", name))
    })
}

fn rollout_blocked(context: &Context<'_>, name: &DatasetName, head: &HeadView) -> Option<Problem> {
    let rollout = head.rollout.as_ref()?;
    let state = head.rollout_state.as_ref()?;
    let (kind, word) = match (state.needs_attention, state.is_overdue) {
        (true, _) => (Kind::RolloutStuck, "stuck"),
        (false, true) => (Kind::RolloutWaiting, "overdue"),
        (false, false) => return None,
    };
    let cause = format!(
        "Version {} is staged on {}, and the rollout {}.",
        rollout.version, rollout.stage, state.text
    );
    let problem = Problem::new(kind, format!("The rollout of {name} is {word}"), cause)
        .suggest(context.commands.on_dataset("rollback", name))
        .alert_if(state.needs_attention);
    if state.must_abort {
        return Some(problem.advise("No collector has taken it back yet, so do that yourself."));
    }
    let advice = "Give it what it waits for, take it back, or move it on without waiting.";
    Some(problem.advise(advice).suggest(context.commands.on_dataset("promote", name)))
}

fn rollout_aborted(context: &Context<'_>, name: &DatasetName, head: &HeadView) -> Option<Problem> {
    let abort = head.aborted.as_ref()?;
    let title = format!("The rollout of version {} of {name} was aborted", abort.version);
    let problem = Problem::new(Kind::RolloutAborted, title, &abort.objection.message)
        .advise("The nodes serve the records from before. Correct the source, and publish again.")
        .suggest(context.commands.on_dataset("history", name));
    Some(problem.alert_if(context.has_max_age_flag()))
}
