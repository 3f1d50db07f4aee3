//! Finds what is wrong in a fleet. `status` and the status page both show the result of [`find`].
//!
//! Nothing here does I/O.
//!
//! - `datasets`, `nodes`, `clients`, `streams`: the checks of each part of an [`Overview`].
//! - `commands`: writes the commands that a problem suggests.

mod clients;
mod commands;
mod datasets;
mod nodes;
mod streams;
#[cfg(test)]
mod tests;

use std::{fmt, time::Duration};

use serde::Serialize;

pub use self::commands::Commands;
use crate::{
    DatasetName, Namespace,
    format::Report,
    overview::{NodeView, Overview},
};

/// A node, a client or a route lags once it is this far behind, unless `max_age` is shorter.
const MAX_LAG: Duration = Duration::from_secs(30);
/// The most names that a sentence lists.
const MAX_LISTED_NAMES: usize = 10;

/// One thing that is wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Problem {
    /// How bad it is.
    pub severity: Severity,
    /// What kind of thing is wrong.
    pub kind: Kind,
    /// The dataset that it is about, if there is one.
    pub dataset: Option<DatasetName>,
    /// What is wrong, as a sentence without its full stop.
    pub title: String,
    /// Why, or how it shows. This is often another program's message.
    pub cause: String,
    /// What a person should do.
    pub advice: String,
    /// The commands for that, in the order in which `advice` names them.
    pub commands: Vec<String>,
    /// Whether the problem makes `status` exit with 3.
    #[serde(skip)]
    pub is_alert: bool,
}

/// How bad a problem is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something has failed, or data is lost or stuck.
    Error,
    /// Something waits for a person, or is slow.
    Warning,
}

/// The kinds of problem, the worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The store cannot be read, so there may be any other problem.
    Unknown,
    /// The store lacks a dataset's newest version, or cannot read it.
    Lost,
    /// A node cannot load a version.
    NodeFailing,
    /// A node has stopped reporting.
    NodeSilent,
    /// A dataset's last collection failed.
    CollectionFailing,
    /// A running collector has missed a dataset's collection.
    NotCollected,
    /// A stream has stopped, or it or one of its routes fails.
    StreamFailing,
    /// A route's target differs from its source.
    TargetDiffers,
    /// A rollout cannot succeed unless a person acts.
    RolloutStuck,
    /// A client refuses a version.
    ClientRejected,
    /// A client has a version that the store has lost.
    ClientAhead,
    /// Nodes follow a dataset that nobody has published.
    Missing,
    /// A dataset is older than its limit. This is the last kind that is an error.
    TooOld,
    /// A rollout was taken back.
    RolloutAborted,
    /// A guard has stopped a collection.
    Held,
    /// A rollout waits long after its stage should have ended.
    RolloutWaiting,
    /// A dataset is paused.
    Paused,
    /// A node lags.
    NodeLagging,
    /// A client lags.
    ClientLagging,
    /// A route lags.
    RouteLagging,
    /// A stream has parked changes.
    Parked,
    /// A process has refused its new config.
    ConfigRefused,
    /// A node cannot write its disk cache.
    DiskCacheFailing,
    /// All processes of a client have stopped asking.
    ClientSilent,
    /// The store has no datasets and no streams.
    Empty,
}

/// What every check needs.
struct Context<'a> {
    overview: &'a Overview,
    commands: Commands<'a>,
    max_age: Option<Duration>,
}

/// Returns every problem in `overview`, the worst first.
///
/// `max_age` is the flag of `status`. It limits lags, and the age of each dataset that has no
/// limit of its own. It also makes more kinds an alert.
pub fn find(overview: &Overview, max_age: Option<Duration>) -> Vec<Problem> {
    let context = Context { overview, commands: Commands::new(&overview.namespace), max_age };
    let mut problems = datasets::find(&context);
    problems.extend(nodes::find(&context));
    problems.extend(clients::find(&context));
    problems.extend(streams::find(&context));
    problems.extend(refused_configs(&context));
    problems.sort_by_key(|problem| problem.kind);
    if overview.is_embedded {
        // A command would act on some Redis, and not on this store.
        problems.iter_mut().for_each(|problem| problem.commands.clear());
    }
    problems
}

/// Returns the problem of a node that cannot read the overview, for the reason `cause`.
pub fn unknown(namespace: &Namespace, cause: &str) -> Problem {
    Problem::new(Kind::Unknown, "The state of the fleet is unknown", cause)
        .advise(
            "This node serves what it has, which gets older. It cannot tell what is published, \
             held or rolling out, or how the other nodes are. Bring back Redis or the path to it. \
             Another machine may still reach it.",
        )
        .suggest(Commands::new(namespace).general("status"))
}

/// Returns the problems that a node knows of by itself, for when no overview has its `report`.
pub fn of_node(namespace: &Namespace, report: Report) -> Vec<Problem> {
    let nodes = vec![NodeView::without_store(report)];
    let overview = Overview { nodes, ..Overview::default() };
    nodes::find(&Context { overview: &overview, commands: Commands::new(namespace), max_age: None })
}

fn refused_configs<'a>(context: &'a Context<'_>) -> impl Iterator<Item = Problem> + 'a {
    context.overview.refused_configs.iter().map(|refusal| {
        let title = format!("The config on {} was refused, and the old one stays", refusal.host);
        Problem::new(Kind::ConfigRefused, title, &refusal.error)
            .advise("Correct the file. The process then reloads it.")
            .suggest(context.commands.check_config(&refusal.path))
    })
}

impl Context<'_> {
    /// Returns true if so long a lag is a problem.
    fn is_lagging(&self, seconds: u64) -> bool {
        seconds > MAX_LAG.as_secs() || self.exceeds_max_age_flag(seconds)
    }

    fn exceeds_max_age_flag(&self, seconds: u64) -> bool {
        self.max_age.is_some_and(|max_age| seconds > max_age.as_secs())
    }

    fn has_max_age_flag(&self) -> bool {
        self.max_age.is_some()
    }
}

impl Problem {
    fn new(kind: Kind, title: impl Into<String>, cause: impl Into<String>) -> Self {
        Self {
            severity: if kind <= Kind::TooOld { Severity::Error } else { Severity::Warning },
            kind,
            dataset: None,
            title: title.into(),
            cause: cause.into(),
            advice: String::new(),
            commands: Vec::new(),
            is_alert: false,
        }
    }

    fn about(self, dataset: &DatasetName) -> Self {
        Self { dataset: Some(dataset.clone()), ..self }
    }

    fn advise(self, advice: &str) -> Self {
        Self { advice: advice.into(), ..self }
    }

    fn suggest(mut self, command: impl Into<Option<String>>) -> Self {
        self.commands.extend(command.into());
        self
    }

    fn alert_if(self, is_alert: bool) -> Self {
        Self { is_alert, ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.title, self.cause)
    }
}

/// Returns a text like `a, b, c`, or `a, b, c and 7 more`. `count` is the number of all names.
fn list_names<'a>(names: impl Iterator<Item = &'a str>, count: usize) -> String {
    let listed: Vec<_> = names.take(MAX_LISTED_NAMES).collect();
    match count - listed.len() {
        0 => listed.join(", "),
        others => format!("{} and {others} more", listed.join(", ")),
    }
}
