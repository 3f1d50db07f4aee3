//! The follower's decisions, as pure functions. Time is an input.
//!
//! Which segments to load is decided by [`snapsync_common::plan`].

use std::time::Duration;

use snapsync_common::{
    Error, Plan, Version,
    format::{Failure, Manifest},
};
use tokio::time::Instant;

/// How long after its start a follower that has data still asks its peers for a newer version.
/// One attempt is not enough, because the peers may be starting too.
const STARTUP_PERIOD: Duration = Duration::from_secs(60);
/// How long after its start a follower refuses a version that is older than a running peer's. If no
/// copy has arrived by then, old data is better than none.
const MAX_WAIT_FOR_NEWER_COPY: Duration = Duration::from_secs(30);

/// How an attempt to reach the store's head ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CatchUpOutcome {
    /// The node serves the head.
    AtHead,
    /// The head does not fit within the memory limit. A copy from a peer would not fit either.
    TooLarge,
    /// The store is down, empty or behind, or its data cannot be used. A peer may do better.
    StoreUnusable,
    /// A peer serves this version, and the store has lost it. Nothing was loaded.
    PeerIsAhead(Version),
}

impl CatchUpOutcome {
    pub(super) fn of_failed_load(error: &Error) -> Self {
        match error {
            Error::TooLarge(_) => Self::TooLarge,
            _ => Self::StoreUnusable,
        }
    }
}

/// Returns the version `on_peers` if the node would serve an older one after following `plan`.
///
/// `on_peers` must have been learned before the plan was made. Otherwise it may simply have been
/// published since.
pub(super) fn newer_on_peers(
    plan: &Plan,
    current: Option<Version>,
    on_peers: Option<Version>,
) -> Option<Version> {
    let planned = match plan {
        Plan::Load(path) => path.target.version,
        Plan::UpToDate | Plan::StoreIsBehind => current?,
    };
    on_peers.filter(|on_peers| *on_peers > planned)
}

/// Returns true if a follower that knows of a newer version on a peer should accept nothing older.
pub(super) fn should_wait_for_copy(uptime: Duration) -> bool {
    uptime < MAX_WAIT_FOR_NEWER_COPY
}

/// Returns true if the follower should ask other nodes for a copy.
pub(super) fn should_ask_peers(outcome: CatchUpOutcome, uptime: Duration, has_data: bool) -> bool {
    match outcome {
        CatchUpOutcome::AtHead | CatchUpOutcome::TooLarge => false,
        CatchUpOutcome::StoreUnusable => uptime < STARTUP_PERIOD || !has_data,
        CatchUpOutcome::PeerIsAhead(_) => true,
    }
}

/// Returns what the node's report says about `error`.
///
/// Returns `None` for an outage, because the store's client logs its own outages.
pub(super) fn failure_to_report(version: Version, error: &Error) -> Option<Failure> {
    if matches!(error, Error::Unavailable(_)) {
        return None;
    }
    let damaged = matches!(error, Error::Corrupt(_));
    Some(Failure { version, damaged, message: error.to_string() })
}

/// A load that failed, and that the follower must not repeat too soon.
pub(super) struct FailedLoad {
    target: Manifest,
    pub(super) error: Error,
    retry_at: Instant,
}

impl FailedLoad {
    /// Returns `None` for an outage, which says nothing about the version and may end at any time.
    pub(super) fn new(target: &Manifest, error: &Error, retry_at: Instant) -> Option<Self> {
        if matches!(error, Error::Unavailable(_)) {
            return None;
        }
        Some(Self { target: target.clone(), error: error.clone(), retry_at })
    }

    /// Returns true if it is too early to load `target`, because that would fail in the same way.
    pub(super) fn blocks(&self, target: &Manifest, now: Instant) -> bool {
        let is_same_version = *target == self.target;
        let is_also_too_large =
            matches!(self.error, Error::TooLarge(_)) && target.raw_bytes >= self.target.raw_bytes;
        (is_same_version || is_also_too_large) && now < self.retry_at
    }
}

#[cfg(test)]
mod tests {
    use snapsync_common::LoadPath;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn manifest(version: u64, raw_bytes: u64) -> Manifest {
        Manifest { version: Version(version), raw_bytes, ..Manifest::default() }
    }

    fn corrupt() -> Error {
        Error::Corrupt("a bad segment".into())
    }

    fn too_large() -> Error {
        Error::TooLarge("over the limit".into())
    }

    #[test]
    fn peers_are_asked_only_during_startup_or_while_there_is_no_data() {
        let outcome = CatchUpOutcome::of_failed_load(&corrupt());
        assert!(should_ask_peers(outcome, SECOND, true));
        assert!(should_ask_peers(outcome, STARTUP_PERIOD, false));
        assert!(!should_ask_peers(outcome, STARTUP_PERIOD, true));
    }

    #[test]
    fn peers_are_not_asked_if_the_store_is_not_at_fault() {
        assert!(!should_ask_peers(CatchUpOutcome::AtHead, SECOND, true));
        assert!(!should_ask_peers(CatchUpOutcome::of_failed_load(&too_large()), SECOND, false));
    }

    #[test]
    fn a_peer_is_ahead_only_if_the_node_would_otherwise_serve_an_older_version() {
        let path = LoadPath { target: manifest(5, 0), snapshot: None, deltas: Vec::new() };
        let load_5 = Plan::Load(Box::new(path));
        let version = |number| Some(Version(number));
        assert_eq!(newer_on_peers(&load_5, None, version(6)), version(6));
        assert_eq!(newer_on_peers(&load_5, version(4), version(5)), None);
        assert_eq!(newer_on_peers(&Plan::UpToDate, version(5), version(6)), version(6));
        assert_eq!(newer_on_peers(&Plan::StoreIsBehind, None, version(6)), None);
    }

    #[test]
    fn only_corrupt_data_is_reported_as_damaged() {
        assert!(failure_to_report(Version(1), &corrupt()).unwrap().damaged);
        assert!(!failure_to_report(Version(1), &too_large()).unwrap().damaged);
    }

    #[test]
    fn an_outage_is_not_reported_and_does_not_delay_a_retry() {
        let outage = Error::Unavailable("no connection".into());
        assert_eq!(failure_to_report(Version(1), &outage), None);
        assert!(FailedLoad::new(&manifest(1, 100), &outage, Instant::now()).is_none());
    }

    #[test]
    fn a_corrupt_version_blocks_only_itself_and_only_until_the_retry() {
        let now = Instant::now();
        let failed = FailedLoad::new(&manifest(1, 100), &corrupt(), now + SECOND).unwrap();
        assert!(failed.blocks(&manifest(1, 100), now));
        assert!(!failed.blocks(&manifest(1, 100), now + SECOND));
        assert!(!failed.blocks(&manifest(2, 100), now));
    }

    #[test]
    fn a_version_that_is_too_large_also_blocks_those_that_are_no_smaller() {
        let now = Instant::now();
        let failed = FailedLoad::new(&manifest(1, 100), &too_large(), now + SECOND).unwrap();
        assert!(failed.blocks(&manifest(2, 100), now));
        assert!(!failed.blocks(&manifest(2, 99), now));
    }
}
