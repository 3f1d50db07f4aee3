//! Compares a target with its source, while both change.
//!
//! `survey` reads each side once and names the keys that seem to differ. Those get further `looks`,
//! which `compare` their fields, and only a difference that stays put is reported.

mod compare;
mod looks;
mod survey;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep},
};
use tracing::Instrument;

pub(crate) use self::compare::compare;
pub use self::compare::{Difference, Fault, Values};
use crate::{
    Error, Host, Request, Scope,
    config::{Name, Rate, StreamConfig},
    engine::{Assignment, Role},
    error::Result,
    fetch::Fetcher,
    origin::Database,
    row::Key,
    scheduler::Pace,
    targets::{
        Target, {self},
    },
};

/// How many batches of suspects settle at a time.
const AT_ONCE: usize = 32;

/// What to compare, and what to do about a difference.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Comparison {
    /// Whether to have the keys that differ delivered afresh.
    pub repair: bool,
    /// Only the rows whose `time_column` lies within this time. Extra rows are then not found.
    pub since: Option<Duration>,
    /// Counts the rows that are read, on both sides.
    pub progress: Arc<AtomicU64>,
}

/// What a comparison found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verdict {
    /// The rows that the source had.
    pub checked: u64,
    /// Keys that only the source has.
    pub missing: u64,
    /// Keys that only the target has.
    pub extra: u64,
    /// Keys that have other values in the two.
    pub different: u64,
    /// How many of those three are now mended.
    pub repaired: u64,
    /// Keys that kept changing, and were never seen equal.
    pub unsettled: u64,
}

impl Verdict {
    /// The differences that remain.
    pub fn left(&self) -> u64 {
        self.missing + self.extra + self.different - self.repaired
    }
}

/// Compares the target of `route` with its source, and tells `report` of each difference.
pub async fn verify(
    host: &Host,
    (stream, route): (&Name, &Name),
    config: &StreamConfig,
    comparison: &Comparison,
    report: impl FnMut(Difference),
) -> Result<Verdict> {
    Inquiry::new(host, (stream, route), config, comparison)?.run(report).await
}

pub(crate) struct Inquiry {
    host: Host,
    stream: Name,
    config: StreamConfig,
    route: Name,
    fetcher: Fetcher,
    target: Arc<dyn Target>,
    comparison: Comparison,
    checked: AtomicU64,
}

impl Inquiry {
    pub(crate) fn new(
        host: &Host,
        (stream, route): (&Name, &Name),
        config: &StreamConfig,
        comparison: &Comparison,
    ) -> Result<Self> {
        let own = config
            .routes
            .get(route)
            .filter(|route| route.target.holds_rows())
            .cloned()
            .map(Arc::new);
        let own = own.ok_or(Error::Setup("a cache holds no rows to compare".into()))?;
        let origin = config.source.origin.as_ref().map(Database::new).transpose()?.map(Arc::new);
        let (target, fetcher) =
            (targets::build(host, format!("{stream}.{route}"), &own)?, Fetcher::new(own, origin)?);
        fetcher.origin()?;
        let (host, stream, route, config) =
            (host.clone(), stream.clone(), route.clone(), config.clone());
        Ok(Self {
            host,
            stream,
            config,
            route,
            fetcher,
            target,
            comparison: comparison.clone(),
            checked: 0.into(),
        })
    }

    pub(crate) async fn run(&self, mut report: impl FnMut(Difference)) -> Result<Verdict> {
        let (mut verdict, suspects) = (Verdict::default(), self.suspects().await?);
        let mut settled =
            suspects.map_ok(|keys| self.settle(keys)).try_buffer_unordered(AT_ONCE).boxed();
        // Repairs take turns, since each may have to stand in for the leader.
        let mut faulty = Vec::new();
        while let Some((differences, unsettled)) = settled.try_next().await? {
            verdict.unsettled += unsettled;
            for difference in differences {
                *match difference.fault {
                    Fault::Missing => &mut verdict.missing,
                    Fault::Extra => &mut verdict.extra,
                    Fault::Different => &mut verdict.different,
                } += 1;
                if self.comparison.repair {
                    faulty.push(Key::from(&*difference.key));
                }
                report(difference);
            }
        }
        for keys in faulty.chunks(1000) {
            verdict.repaired += self.repair(keys.to_vec()).await?;
        }
        Ok(Verdict { checked: self.checked(), ..verdict })
    }

    /// How many rows of the source it has read.
    pub(crate) fn checked(&self) -> u64 {
        self.checked.load(Relaxed)
    }

    /// Has `keys` delivered afresh, and counts those that then agree.
    async fn repair(&self, keys: Vec<Key>) -> Result<u64> {
        let (route, scope) =
            (self.route.clone(), Scope::Keys(keys.iter().map(|key| key.to_string()).collect()));
        Box::pin(Request::Refresh { route, scope }.carry_out(
            &self.host,
            &self.stream,
            &self.config,
        ))
        .await?;
        Ok(keys.len() as u64 - self.settle(keys).await?.0.len() as u64)
    }

    /// Counts rows that were read, and waits for as long as the rate asks.
    async fn pace(&self, rows: usize, pace: &Mutex<Pace>) {
        self.comparison.progress.fetch_add(rows as u64, Relaxed);
        if let Some(rate @ Rate(_)) = self.fetcher.route.verify.rate {
            pace.lock().spend(rows, rate, Instant::now());
            let debt = pace.lock().debt(Instant::now());
            sleep(debt).await;
        }
    }
}

/// Runs the comparisons that routes have on a schedule, and sends each route's index and what is left.
pub(crate) fn keep_verifying(
    leader: &Assignment,
    config: &StreamConfig,
    configs: &watch::Receiver<StreamConfig>,
    verdicts: mpsc::UnboundedSender<(usize, u64)>,
) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    for (index, (name, route)) in
        config.routes.iter().enumerate().filter(|_| leader.role == Role::Leader)
    {
        let Some(timetable) = route.verify.timetable.clone() else { continue };
        let (host, stream, name) = (leader.host.clone(), leader.name.clone(), name.clone());
        let (configs, verdicts) = (configs.clone(), verdicts.clone());
        let comparison = Comparison { repair: route.verify.repair, ..Comparison::default() };
        let on_schedule = async move {
            loop {
                let (now, mut shown) = (host.clock.now(), 0..20);
                sleep(timetable.wait(now, now)).await;
                let log = |found: Difference| {
                    if shown.next().is_some() {
                        tracing::warn!(route = %name, "{found}");
                    }
                };
                let config = configs.borrow().clone();
                match async {
                    Inquiry::new(&host, (&stream, &name), &config, &comparison)?.run(log).await
                }
                .await
                {
                    Ok(verdict @ Verdict { checked, repaired, .. }) => {
                        tracing::info!(route = %name, checked, repaired, left = verdict.left(), "verified");
                        let _the_term_is_over = verdicts.send((index, verdict.left()));
                    }
                    Err(error) => {
                        tracing::error!(route = %name, "the scheduled verify failed: {error}")
                    }
                }
            }
        };
        tasks.spawn(on_schedule.in_current_span());
    }
    tasks
}
