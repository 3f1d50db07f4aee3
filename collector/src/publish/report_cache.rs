//! Reads the nodes' reports and the catalog once for all the datasets of a process.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use snapsync_common::{
    Result,
    runtime::SingleFlight,
    store::{Catalog, Notice, ReceivedReport, Store},
};
use tokio::time::{Instant, sleep};

/// How long a reading is shared.
pub(crate) const FRESH: Duration = Duration::from_secs(1);
/// How long nodes take to find a store that has just started, and to report to it.
const RECONNECT: Duration = Duration::from_millis(1500);
/// How long a roll call waits for nodes that do not answer.
const ROLL_CALL: Duration = Duration::from_secs(1);
/// How long the report of a node that fell silent is kept.
const FORGET_NODES_AFTER: Duration = Duration::from_secs(600);

pub(crate) type Reports = Arc<[ReceivedReport]>;

#[derive(Debug)]
pub(crate) struct Lookout {
    store: Arc<dyn Store>,
    catalog: SingleFlight<Result<Arc<Catalog>>>,
    reports: SingleFlight<Result<Reports>>,
    roll: SingleFlight<Result<Reports>>,
}

impl Lookout {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        let (catalog, reports, roll) = Default::default();
        Self { store, catalog, reports, roll }
    }

    /// The catalog, as it was a moment ago.
    pub(crate) async fn catalog(&self) -> Result<Arc<Catalog>> {
        self.catalog.within(FRESH, async { self.store.catalog().await.map(Arc::new) }).await
    }

    /// The reports, as they were a moment ago.
    pub(crate) async fn recent_reports(&self) -> Result<Reports> {
        self.reports.within(FRESH, self.read()).await
    }

    /// The reports, as they are now.
    pub(super) async fn reports(&self) -> Result<Reports> {
        self.reports.since(Instant::now(), self.read()).await
    }

    /// Reports that the running nodes have made after `moment`, whatever the store had lost.
    pub(super) async fn roll_call(&self, moment: Instant) -> Result<Reports> {
        self.roll.since(moment, self.call_the_roll()).await
    }

    async fn call_the_roll(&self) -> Result<Reports> {
        loop {
            let called = Instant::now();
            let reports = self.gather_answers().await?;
            // Asked afterwards, because the store may have restarted in the middle.
            let uptime = self.store.uptime().await?.saturating_sub(called.elapsed());
            if uptime >= RECONNECT {
                return Ok(reports);
            }
            sleep((RECONNECT - uptime).min(RECONNECT / 4)).await;
        }
    }

    async fn gather_answers(&self) -> Result<Reports> {
        let (called, mut answers) = (Instant::now(), BTreeMap::new());
        let mut subscribers = self.store.notify(&Notice::ReportRequest).await?;
        loop {
            // Gathered as they come, since the store may evict one while another is awaited.
            let (reports, waited) = (self.read().await?, called.elapsed());
            answers.extend(reports.iter().map(|heard| (heard.report.name.clone(), heard.clone())));
            let live = answers.values().filter(|heard| heard.is_live()).count();
            let answered = reports.iter().filter(|heard| heard.age <= waited).count();
            if answered >= subscribers.max(live) || waited >= ROLL_CALL {
                return self.prune(answers.into_values()).await;
            }
            if waited >= ROLL_CALL / 4 {
                subscribers = self.store.notify(&Notice::ReportRequest).await?;
            }
            sleep(waited.min(ROLL_CALL - waited)).await;
        }
    }

    async fn read(&self) -> Result<Reports> {
        self.store.reports().await.map(Reports::from)
    }

    /// Removes the reports of nodes that are long gone.
    async fn prune(&self, reports: impl Iterator<Item = ReceivedReport>) -> Result<Reports> {
        let (gone, kept): (Vec<_>, _) = reports.partition(|heard| heard.age > FORGET_NODES_AFTER);
        for heard in gone {
            self.store.delete_report(&heard.report.name).await?;
        }
        Ok(kept.into())
    }
}
