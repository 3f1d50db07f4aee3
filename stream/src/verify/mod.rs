//! Compares a target with its origin, while both keep changing.
//!
//! In this module, the *source* is the side that has the correct data: the origin's rows or, if the
//! route has `fetch`, their documents. It is not the stream's change source.
//!
//! - `scan` reads each side once, and finds the *candidates*: the keys that seem to differ.
//! - `recheck` reads the candidates several more times. It reports only the differences that stay
//!   the same, because any other may be a change that is still being delivered.
//! - `compare` decides whether two documents are equal, and which of their fields are not.
//! - `schedule` runs the verifications that routes have on a schedule.

mod compare;
mod recheck;
mod scan;
mod schedule;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;

pub use self::compare::{Difference, DifferenceKind, FieldValues};
pub(crate) use self::{
    compare::{Storage, compare},
    schedule::run_schedules,
};
use crate::{
    Error,
    config::{Name, StreamConfig},
    context::StreamContext,
    error::Result,
    model::Key,
    origin::{self, Fetcher},
    state::{AdminRequest, RefreshScope, StreamStatuses},
    targets::{self, Target},
};

/// How many batches of candidates are rechecked at the same time.
const MAX_CONCURRENT_RECHECKS: usize = 32;
/// How many keys one refresh request repairs.
const REPAIR_BATCH_SIZE: usize = 1000;

/// What to compare, and what to do about a difference.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// Whether to deliver the keys that differ again.
    pub repair: bool,
    /// If this is set, only the rows whose `time_column` is at most this old are compared. Extra
    /// rows in the target are then not found.
    pub since: Option<Duration>,
    /// A counter of the rows that have been read from both sides.
    pub progress: Arc<AtomicU64>,
}

/// The result of a verification.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct VerifyReport {
    /// How many rows were read from the origin.
    pub checked: u64,
    /// How many keys only the origin has.
    pub missing: u64,
    /// How many keys only the target has.
    pub extra: u64,
    /// How many keys have different values in the origin and the target.
    pub different: u64,
    /// How many of the missing, extra and different keys were repaired.
    pub repaired: u64,
    /// How many keys kept changing, and were never seen equal.
    pub unsettled: u64,
}

impl VerifyReport {
    /// Returns the number of differences that were not repaired.
    pub fn remaining(&self) -> u64 {
        self.missing + self.extra + self.different - self.repaired
    }
}

/// Compares the target of `route` with its origin, and calls `on_difference` for each difference.
pub async fn verify(
    context: &StreamContext,
    (stream, route): (&Name, &Name),
    config: &StreamConfig,
    options: &VerifyOptions,
    on_difference: impl FnMut(Difference),
) -> Result<VerifyReport> {
    Verifier::new(context, (stream, route), config, options)?.run(on_difference).await
}

/// One verification of one route.
pub(crate) struct Verifier {
    context: StreamContext,
    stream: Name,
    config: StreamConfig,
    route: Name,
    fetcher: Fetcher,
    target: Arc<dyn Target>,
    options: VerifyOptions,
    checked_rows: AtomicU64,
}

impl Verifier {
    /// Creates a verifier. It fails unless the stream has an origin and the target stores rows.
    pub(crate) fn new(
        context: &StreamContext,
        (stream, route): (&Name, &Name),
        config: &StreamConfig,
        options: &VerifyOptions,
    ) -> Result<Self> {
        let no_rows_error = || Error::Setup("a cache or a webhook holds no rows to compare".into());
        let route_config = Arc::new(config.routes.get(route).ok_or_else(no_rows_error)?.clone());
        let target = targets::build(context, format!("{stream}.{route}"), &route_config)?;
        if !route_config.target.can_be_read() {
            return Err(no_rows_error());
        }
        let fetcher = Fetcher::new(route_config, origin::build(&config.source)?)?;
        // The scan needs an origin, so fail now if there is none.
        fetcher.origin()?;
        Ok(Self {
            context: context.clone(),
            stream: stream.clone(),
            config: config.clone(),
            route: route.clone(),
            fetcher,
            target,
            options: options.clone(),
            checked_rows: AtomicU64::new(0),
        })
    }

    /// Finds and reports the differences, and then repairs them if the options say so.
    async fn run(&self, mut on_difference: impl FnMut(Difference)) -> Result<VerifyReport> {
        let candidates = self.candidate_keys().await?;
        let rechecks = candidates.map_ok(|keys| self.recheck(keys));
        let mut results = rechecks.try_buffer_unordered(MAX_CONCURRENT_RECHECKS).boxed();
        let mut report = VerifyReport::default();
        let mut keys_to_repair = Vec::new();
        while let Some(result) = results.try_next().await? {
            report.unsettled += result.unsettled;
            for difference in result.differences {
                match difference.kind {
                    DifferenceKind::Missing => report.missing += 1,
                    DifferenceKind::Extra => report.extra += 1,
                    DifferenceKind::Different => report.different += 1,
                }
                if self.options.repair {
                    keys_to_repair.push(Key::from(difference.key.as_str()));
                }
                on_difference(difference);
            }
        }
        // Repairs run one after another, because each may have to act as the stream's leader.
        for keys in keys_to_repair.chunks(REPAIR_BATCH_SIZE) {
            report.repaired += self.repair(keys.to_vec()).await?;
        }
        report.checked = self.checked_rows();
        Ok(report)
    }

    /// Returns the number of rows that have been read from the origin so far.
    pub(crate) fn checked_rows(&self) -> u64 {
        self.checked_rows.load(Relaxed)
    }

    /// Asks the stream to deliver `keys` again. Returns how many of them were then seen equal.
    async fn repair(&self, keys: Vec<Key>) -> Result<u64> {
        let request = AdminRequest::Refresh {
            route: self.route.clone(),
            scope: RefreshScope::Keys(keys.iter().map(|key| key.to_string()).collect()),
        };
        let statuses = StreamStatuses::default();
        Box::pin(request.submit_and_wait(&self.context, &self.stream, &self.config, &statuses))
            .await?;
        let key_count = keys.len() as u64;
        let result = self.recheck(keys).await?;
        Ok(key_count - result.differences.len() as u64 - result.unsettled)
    }
}
