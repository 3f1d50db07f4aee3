//! Tells a real difference from a change that is on its way: only the first stays exactly as it is.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::{Instant, sleep};

use super::{Difference, Inquiry, compare::compare};
use crate::{
    State, StreamStatus,
    checkpoint::Checkpoint,
    config::{TargetConfig, Transport},
    error::Result,
    ledger::Ledger,
    row::Key,
    targets::Held,
};

/// A difference must be the same in this many looks in a row.
const STEADY: u32 = 3;
/// After this many, a key that still changes is given up on.
const MOST: u32 = 8;
/// The longest wait for a stream that is behind.
const PATIENCE: Duration = Duration::from_secs(60);

/// What the source and the target have for a key.
type Sight = (Option<String>, Vec<Held>);

impl Inquiry {
    /// The differences among `keys` that last, and the number of keys that never came to rest.
    pub(super) async fn settle(&self, mut keys: Vec<Key>) -> Result<(Vec<Difference>, u64)> {
        let (mut seen, mut differences) = (HashMap::<Key, (Sight, u32)>::default(), Vec::new());
        for round in 0..MOST {
            if keys.is_empty() {
                break;
            }
            if round > 0 {
                self.let_settle(round == 1).await?;
            }
            for (key, sight, difference) in self.look(&std::mem::take(&mut keys)).await? {
                let times = seen
                    .remove(&key)
                    .filter(|(last, _)| *last == sight)
                    .map_or(1, |(_, times)| times + 1);
                if times == STEADY {
                    differences.push(difference);
                } else {
                    seen.insert(key.clone(), (sight, times));
                    keys.push(key);
                }
            }
        }
        differences.sort_by(|a, b| (a.key.len(), &a.key).cmp(&(b.key.len(), &b.key)));
        Ok((differences, keys.len() as u64))
    }

    /// Those of `keys` that differ right now.
    async fn look(&self, keys: &[Key]) -> Result<Vec<(Key, Sight, Difference)>> {
        let (route, mut documents) = (&self.fetcher.route, self.fetcher.fetch(keys).await?);
        let mut held = HashMap::<Key, Vec<Held>>::default();
        for row in self.target.read(keys).await? {
            held.entry(row.key.clone()).or_default().push(row);
        }
        let is_shut_out = |json: &String| {
            route.flow.gate.shuts_out_document(json, route.tenant_column.as_deref())
        };
        let differing = keys.iter().filter_map(|key| {
            let unanswered = || {
                crate::Error::Unavailable(format!(
                    "the answer to `fetch` leaves the key {key:?} out"
                ))
            };
            let Some(document) = documents.remove(key) else { return Some(Err(unanswered())) };
            let held = held.remove(key).unwrap_or_default();
            let difference = compare(
                key,
                document.as_deref(),
                &held,
                matches!(route.target, TargetConfig::Sql(_)),
            )?;
            let is_exempt =
                document.as_ref().or(held.first().map(|held| &held.json)).is_some_and(is_shut_out);
            (!is_exempt).then(|| Ok((key.clone(), (document, held), difference)))
        });
        differing.collect()
    }

    /// Waits for the settle time, and until a running stream has delivered what was committed by now.
    async fn let_settle(&self, is_first: bool) -> Result<()> {
        let (route, host, began) = (&self.fetcher.route, &self.host, Instant::now());
        let is_binlog = matches!(self.config.source.transport, Transport::Binlog { .. });
        let end = if is_binlog { self.fetcher.origin()?.end().await.ok() } else { None };
        sleep(if is_first { route.verify.settle } else { route.verify.settle / 4 }).await;
        let ledger = Ledger::of_stream(host, &self.stream);
        while began.elapsed() < PATIENCE {
            // Without Redis no stream delivers, so there is nothing to wait for.
            let status =
                StreamStatus::read_all(host).await.unwrap_or_default().remove(self.stream.as_str());
            let status =
                status.filter(|status| status.state == State::Running && status.error.is_none());
            let Some(status) = status
                .and_then(|mut status| status.routes.remove(&self.route))
                .filter(|route| route.error.is_none())
            else {
                break;
            };
            let passed = ledger
                .read::<Checkpoint>()
                .await?
                .remove(self.route.as_str())
                .and_then(|checkpoint| checkpoint.position);
            let has_passed = match &end {
                Some(end) => passed.is_some_and(|passed| passed.covers(end)),
                None => status.lag_seconds < began.elapsed().as_secs_f64(),
            };
            if has_passed && !status.resyncing {
                break;
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }
}
