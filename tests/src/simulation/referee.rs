//! Knows all that has happened, and checks the promises against it.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    time::Duration,
};

use parking_lot::Mutex;
use snapsync_collector::{Operation, PublishError, Published};
use snapsync_common::{
    Digest, VersionId,
    format::{Manifest, Reason},
};
use snapsync_node::{Node, Unserved};
use tokio::time::Instant;

use super::{
    Story,
    cast::DATASET,
    link::{Link, Weather},
    source::State,
};

/// How long a node's link must have been fair for the node to count as reachable.
const SETTLED: Duration = Duration::from_secs(13);

#[derive(Debug)]
pub(super) struct Referee {
    pub(super) began: Instant,
    facts: Mutex<Facts>,
    journal: Mutex<Vec<String>>,
}

#[derive(Debug, Default)]
struct Facts {
    /// Every state that the source has had.
    contents: HashMap<Digest, State>,
    commits: Vec<Manifest>,
    nodes: BTreeMap<String, Watched>,
    breach: Option<String>,
    needs_force: bool,
}

#[derive(Debug)]
struct Watched {
    node: Node,
    link: Link,
    /// What it was last seen to serve, and since when.
    served: Option<(VersionId, Instant)>,
}

impl Referee {
    pub(super) fn new() -> Self {
        let referee =
            Self { began: Instant::now(), facts: Mutex::default(), journal: Mutex::default() };
        referee.learn(State::Down);
        referee
    }

    pub(super) fn note(&self, event: impl Display) {
        self.journal.lock().push(format!("{:7.3} {event}", self.began.elapsed().as_secs_f64()));
    }

    pub(super) fn learn(&self, state: State) {
        self.facts.lock().contents.insert(state.digest(), state);
    }

    /// Watches a node that has just started, in place of any that had its name.
    pub(super) fn watch(&self, node: Node, link: Link) {
        self.facts.lock().nodes.insert(link.name.clone(), Watched { node, link, served: None });
    }

    pub(super) fn reachable_node(&self, name: &str) -> Option<Node> {
        let facts = self.facts.lock();
        let is_up = |link: &Link| link.weather() != Weather::Cut && !link.crash.is_cancelled();
        facts
            .nodes
            .get(name)
            .filter(|watched| is_up(&watched.link))
            .map(|watched| watched.node.clone())
    }

    /// What each node serves.
    pub(super) fn served(&self) -> Vec<Option<VersionId>> {
        self.inspect_nodes();
        self.facts.lock().nodes.values().map(|watched| Some(watched.served?.0)).collect()
    }

    pub(super) fn committed(&self, publisher: &Link, manifest: &Manifest) {
        let Manifest { version, digest, reason, controls, .. } = manifest;
        let mut facts = self.facts.lock();
        let state = facts.contents.get(digest).copied();
        self.note(format_args!(
            "{} commits {version}: {state:?}, {reason:?}, {controls:?}",
            publisher.name
        ));
        let is_new = facts.commits.iter().all(|earlier| earlier.id() != manifest.id());
        let was_published = facts.commits.iter().any(|earlier| earlier.digest == *digest);
        let breach = match (reason, state) {
            (_, None) => Some("the source never had this content"),
            (Reason::Restored, _) if !was_published => {
                Some("what was restored was never published")
            }
            (Reason::Collected, Some(State::Shrunk(_))) if !was_published => {
                Some("a guard was passed")
            }
            (Reason::Collected, _) if is_new => facts.overrules_an_operator(publisher, manifest),
            _ => None,
        };
        facts.breach = facts.breach.take().or(breach.map(String::from));
        if is_new {
            facts.commits.push(manifest.clone());
        }
    }

    pub(super) fn inspect_nodes(&self) {
        let Facts { contents, commits, nodes, breach, .. } = &mut *self.facts.lock();
        for (name, watched) in nodes {
            if let Err(cause) = watched.inspect(commits, contents) {
                breach.get_or_insert(format!("{name} {cause}"));
            }
        }
    }

    /// Takes note of what an operator was told.
    pub(super) fn told(&self, operation: Operation, answer: Result<Published, PublishError>) {
        if operation == Operation::Resume {
            self.facts.lock().needs_force = answer == Err(PublishError::Lost);
        }
        self.note(format_args!("{operation:?} gives {:?}", answer.map(|done| done.outcome)));
    }

    /// Whether the last attempt to resume found the newest version lost everywhere.
    pub(super) fn needs_force(&self) -> bool {
        self.facts.lock().needs_force
    }

    pub(super) fn blow_whistle(&self, breach: String) {
        self.facts.lock().breach.get_or_insert(breach);
    }

    pub(super) fn has_seen_a_breach(&self) -> bool {
        self.facts.lock().breach.is_some()
    }

    /// Lets go of the nodes, which hold the referee in turn.
    pub(super) fn verdict(&self) -> Result<Story, String> {
        let (facts, journal) =
            (std::mem::take(&mut *self.facts.lock()), self.journal.lock().clone());
        match facts.breach {
            Some(breach) => Err(format!("{}\nA promise is broken: {breach}", journal.join("\n"))),
            None => Ok(Story { versions: facts.commits.len(), journal }),
        }
    }
}

impl Facts {
    /// A pause or a rollback binds a collection for as long as a reachable node remembers it.
    fn overrules_an_operator(&self, publisher: &Link, manifest: &Manifest) -> Option<&'static str> {
        let highest = self.commits.iter().map(|commit| commit.version).max()?;
        let [newest] = self.commits.iter().filter(|c| c.version == highest).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let leased = publisher.state.lock().leased;
        let remembers = |Watched { link, served, .. }: &Watched| {
            let state = link.state.lock();
            let is_reachable = state.weather == Weather::Fair && state.since + SETTLED < leased;
            is_reachable
                && !link.crash.is_cancelled()
                && served.is_some_and(|(stamp, since)| stamp == newest.id() && since < leased)
        };
        let controls = self.nodes.values().any(remembers).then_some(&newest.controls)?;
        (controls.paused.then_some("a pause was ignored"))
            .or(controls.rejected.contains(&manifest.digest).then_some("rolled-back data returned"))
    }
}

impl Watched {
    fn inspect(
        &mut self,
        commits: &[Manifest],
        contents: &HashMap<Digest, State>,
    ) -> Result<(), &'static str> {
        let snapshot = self.node.snapshot(DATASET);
        let before = self.served.map(|(stamp, _)| stamp);
        let stamp = match &snapshot {
            Ok(snapshot) => snapshot.stamp(),
            Err(Unserved::Deleted) => self.node.report().datasets[DATASET].serving.unwrap(),
            Err(_) if before.is_some() => return Err("lost its data"),
            Err(_) if self.node.is_ready() => return Err("is ready without data"),
            Err(_) => return Ok(()),
        };
        if before == Some(stamp) {
            return Ok(());
        }
        self.served = Some((stamp, Instant::now()));
        if before.is_some_and(|before| before.version >= stamp.version) {
            return Err("went backwards");
        }
        let commit = commits.iter().find(|commit| commit.id() == stamp);
        let commit = commit.ok_or("serves a version that was never committed")?;
        let Ok(snapshot) = snapshot else {
            return commit
                .controls
                .deleted
                .then_some(())
                .ok_or("dropped a dataset that was not deleted");
        };
        let expected = contents.get(&stamp.digest).map(|state| state.records()).unwrap_or_default();
        let is_whole = snapshot.table().entries_after(None).count() == expected.len()
            && expected.into_iter().all(|(key, value)| {
                snapshot.get(&key).map(|record| record.to_vec()) == Some(value.into())
            });
        is_whole.then_some(()).ok_or("serves records that are not its version's")
    }
}
