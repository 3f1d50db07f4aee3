//! Separates real differences from changes that are still being delivered.
//!
//! Each candidate is read several times, with a pause for the stream to catch up in between. Only a
//! real difference looks exactly the same each time.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep};

use super::{Difference, Verifier, compare::compare};
use crate::{
    Error,
    error::Result,
    model::Key,
    state::{Checkpoint, RouteStatus, StreamState, StreamStore, read_statuses},
    targets::TargetRow,
};

/// A difference is reported once it has been the same in this many consecutive rounds.
const REQUIRED_EQUAL_OBSERVATIONS: u32 = 3;
/// A key that still changes after this many rounds counts as unsettled.
const MAX_ROUNDS: u32 = 8;
/// The first pause is the route's settle time. Each later pause is that time divided by this.
const LATER_PAUSE_DIVISOR: u32 = 4;
/// The longest wait for a stream that is behind.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);
const CATCH_UP_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The result of rechecking one batch of candidates.
pub(super) struct RecheckResult {
    /// The differences that stayed the same.
    pub(super) differences: Vec<Difference>,
    /// How many keys kept changing, and were never seen equal.
    pub(super) unsettled: u64,
}

/// What the origin and the target had for one key in one round.
#[derive(PartialEq)]
struct KeyObservation {
    document: Option<String>,
    existing: Vec<TargetRow>,
}

/// A key that differed in one round.
struct Mismatch {
    key: Key,
    observation: KeyObservation,
    difference: Difference,
}

/// The latest observation of a key, and the number of consecutive rounds in which it was made.
struct RepeatedObservation {
    observation: KeyObservation,
    count: u32,
}

impl Verifier {
    /// Reads each key repeatedly, until it is equal on both sides or its difference stays the same.
    pub(super) async fn recheck(&self, mut undecided: Vec<Key>) -> Result<RecheckResult> {
        let mut latest = HashMap::<Key, RepeatedObservation>::default();
        let mut differences = Vec::new();
        let settle_time = self.fetcher.route.verify.settle_time;
        for round in 0..MAX_ROUNDS {
            if undecided.is_empty() {
                break;
            }
            match round {
                0 => {}
                1 => self.wait_for_delivery(settle_time).await?,
                _ => self.wait_for_delivery(settle_time / LATER_PAUSE_DIVISOR).await?,
            }
            let mismatches = self.find_mismatches(&undecided).await?;
            undecided.clear();
            for Mismatch { key, observation, difference } in mismatches {
                let count = match latest.remove(&key) {
                    Some(previous) if previous.observation == observation => previous.count + 1,
                    _ => 1,
                };
                if count == REQUIRED_EQUAL_OBSERVATIONS {
                    differences.push(difference);
                } else {
                    latest.insert(key.clone(), RepeatedObservation { observation, count });
                    undecided.push(key);
                }
            }
        }
        // Shorter keys come first, so that numeric keys are in numeric order.
        differences.sort_by(|a, b| (a.key.len(), &a.key).cmp(&(b.key.len(), &b.key)));
        Ok(RecheckResult { differences, unsettled: undecided.len() as u64 })
    }

    /// Reads `keys` from the origin and then from the target. Returns the keys that differ.
    async fn find_mismatches(&self, keys: &[Key]) -> Result<Vec<Mismatch>> {
        let mut documents = self.fetcher.fetch(keys).await?;
        let mut target_rows = HashMap::<Key, Vec<TargetRow>>::default();
        for row in self.target.get(keys).await? {
            target_rows.entry(row.key.clone()).or_default().push(row);
        }
        let storage = self.target.capabilities().storage;
        let mut mismatches = Vec::new();
        for key in keys {
            let Some(document) = documents.remove(key) else {
                let message = format!("the answer to `fetch` leaves the key {key:?} out");
                return Err(Error::Unavailable(message));
            };
            let existing = target_rows.remove(key).unwrap_or_default();
            if existing.is_empty() && self.target.capabilities().rows_expire {
                continue;
            }
            let Some(mut difference) = compare(key, document.as_deref(), &existing, storage) else {
                continue;
            };
            difference.hide_values(&self.fetcher.route.omit);
            let observation = KeyObservation { document, existing };
            if !self.is_of_excluded_tenant(&observation) {
                mismatches.push(Mismatch { key: key.clone(), observation, difference });
            }
        }
        Ok(mismatches)
    }

    /// Returns true if the route does not deliver the row's tenant, so the row may differ.
    fn is_of_excluded_tenant(&self, observation: &KeyObservation) -> bool {
        let route = &self.fetcher.route;
        let target_json = observation.existing.first().map(|row| &row.json);
        let Some(json) = observation.document.as_ref().or(target_json) else { return false };
        route.flow.tenant_filter.excludes_document(json, route.tenant_column.as_deref())
    }

    /// Sleeps for `min_wait`. If the stream is running, it then waits until the route has delivered
    /// everything that the origin had committed when this function was called.
    async fn wait_for_delivery(&self, min_wait: Duration) -> Result<()> {
        let started_at = Instant::now();
        let source_position = self.fetcher.origin()?.current_position().await.ok().flatten();
        sleep(min_wait).await;
        let stream_store = StreamStore::for_stream(&self.context, &self.stream);
        while started_at.elapsed() < CATCH_UP_TIMEOUT {
            let Some(status) = self.healthy_route_status().await else { break };
            let mut checkpoints = stream_store.read::<Checkpoint>().await?;
            let checkpoint = checkpoints.remove(self.route.as_str());
            let delivered_position = checkpoint.and_then(|checkpoint| checkpoint.position);
            let has_caught_up = match &source_position {
                Some(wanted) => {
                    delivered_position.is_some_and(|position| position.includes(wanted))
                }
                // Without a position, the oldest undelivered change must be newer than this call.
                None => status.lag_seconds < started_at.elapsed().as_secs_f64(),
            };
            if has_caught_up && !status.is_catching_up() {
                break;
            }
            sleep(CATCH_UP_POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns the route's status, if the stream runs and neither it nor the route is failing.
    async fn healthy_route_status(&self) -> Option<RouteStatus> {
        // A failed read is not an error. No stream delivers without Redis, so there is nothing to
        // wait for.
        let mut streams = read_statuses(&self.context).await.ok()?;
        let mut stream = streams.remove(self.stream.as_str())?;
        if stream.state != StreamState::Running || stream.error.is_some() {
            return None;
        }
        stream.routes.remove(&self.route).filter(|route| route.error.is_none())
    }
}
