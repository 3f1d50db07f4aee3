//! The publish cycle: collect, compare with the head, write segments, commit, send notices, trim.

mod context;
mod fleet;
mod head;
mod retention;
mod tenure;

use futures_util::stream;
use serde::Serialize;
use snapsync_common::{
    Content, DatasetName, Error, History, Result, Route, Stamp, Timestamp, Version,
    format::{Check, Counts, Manifest, Reason, snapshot},
    store::Heard,
    task::offload,
};

pub use self::{context::Context, tenure::Tenure};
use self::{
    fleet::Fleet,
    retention::{KEEP, KEEP_WHEN_FULL, retained, snapshot_is_due},
};
use crate::{CollectError, Collection, PublishError, draft::Draft};

/// What a publish did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Published {
    /// The dataset.
    pub dataset: DatasetName,
    /// The head afterwards.
    pub version: Version,
    /// How many records the head has.
    pub records: u64,
    /// What this publish changed.
    #[serde(flatten)]
    pub counts: Counts,
    /// Whether there is a new version.
    pub outcome: Outcome,
}

/// How a publish ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Outcome {
    /// There is a new version.
    Published,
    /// The head already had this content.
    Unchanged,
}

/// Publishes the versions of one dataset.
#[derive(Debug)]
pub struct Publisher {
    context: Context,
    dataset: DatasetName,
    /// The newest version that it has written or read, so that the next diff needs no download.
    held: Option<Content>,
}

/// What the store had when a cycle began.
struct Survey {
    history: History,
    /// The head, if a starting node could load it.
    head: Option<Content>,
}

impl Publisher {
    /// A publisher that knows nothing yet. It reads the head when it first needs to.
    pub fn new(context: Context, dataset: DatasetName) -> Self {
        Self { context, dataset, held: None }
    }

    /// Publishes what `collect` yields, unless the head already has it.
    pub async fn publish(
        &mut self,
        tenure: &Tenure,
        collect: impl Future<Output = Result<Collection, CollectError>>,
    ) -> Result<Published, PublishError> {
        let started = self.context.clock.now();
        let collect = async { Ok::<_, PublishError>(collect.await?) };
        let survey = async { Ok(self.survey(tenure).await?) };
        let (collection, survey) =
            tenure.hold(async { tokio::try_join!(biased; collect, survey) }).await?;
        let reports = self.context.reports().await?;

        if let Some(head) = &survey.head
            && head.stamp().digest == collection.digest()
            && !self.fleet(&reports).is_past(head.stamp())
        {
            self.context
                .store
                .record_check(&self.dataset, &self.check(head.stamp(), started))
                .await?;
            return Ok(self.result(head.manifest(), Counts::default(), Outcome::Unchanged));
        }

        self.context.progress.set_message("comparing");
        let previous = self.held.clone();
        let size =
            collection.raw_bytes() + previous.as_ref().map_or(0, |held| held.table().raw_bytes());
        let draft = offload(size as usize, move || {
            Draft::new(&collection, previous.as_ref().map(Content::table))
        });
        let draft = tenure.hold(draft).await?;
        Ok(self.issue(tenure, survey, &reports, draft, (Reason::Collected, started)).await?)
    }

    /// Reads the manifests, clears what earlier holders left uncommitted, and gets the head.
    async fn survey(&mut self, tenure: &Tenure) -> Result<Survey> {
        let history = History::read(&*self.context.store, &self.dataset, Version(0)).await?;
        let head = match head::load(
            &*self.context.store,
            &self.dataset,
            &history,
            self.held.as_ref(),
        )
        .await
        {
            Err(Error::Damaged(cause)) => {
                tracing::warn!(dataset = %self.dataset, "the head must be written again: {cause}");
                None
            }
            other => other?,
        };
        tenure.trim(retained(&history, usize::MAX, None)).await?;
        self.held = head.clone().or(self.held.take());
        Ok(Survey { history, head })
    }

    /// Makes `draft` the next version. `checked` is when the source had its content.
    async fn issue(
        &mut self,
        tenure: &Tenure,
        Survey { mut history, head }: Survey,
        reports: &[Heard],
        Draft { table, counts, delta }: Draft,
        (reason, checked): (Reason, Timestamp),
    ) -> Result<Published> {
        let known = self.fleet(reports).stamps().chain(self.held.as_ref().map(Content::stamp));
        let highest = known.map(|stamp| stamp.version).chain(history.head_version()).max();
        let time = self.context.clock.now();
        let version = highest.unwrap_or_default().next(time);
        let mut manifest = Manifest {
            version,
            digest: table.digest(),
            records: table.records(),
            raw_bytes: table.raw_bytes(),
            parent: head.as_ref().map(Content::stamp),
            counts,
            time,
            checked,
            reason,
            ..Manifest::default()
        };

        self.context.progress.set_message("writing");
        let write = async {
            match delta.filter(|_| head.is_some()) {
                Some(delta) => {
                    let segments = offload(delta.size(), move || delta.seal(version)).await?;
                    manifest.delta =
                        Some(tenure.put(stream::iter(segments.into_iter().map(Ok))).await?);
                }
                None => {
                    manifest.snapshot = Some(tenure.put(snapshot::write(&table, version)).await?)
                }
            }
            Ok(())
        };
        if let Err(error) = tenure.hold(write).await {
            let keep = if error == Error::Full { KEEP_WHEN_FULL } else { KEEP };
            let _next_holder_will =
                tenure.trim(retained(&history, keep, self.fleet(reports).loading())).await;
            return Err(error);
        }
        tenure.commit(&mut history, &manifest).await?;
        self.context.announce(&self.dataset, &self.check(manifest.stamp(), checked)).await;

        let content = Content::new(manifest.clone(), table)?;
        if let Err(error) = tenure.hold(self.tidy(tenure, history, &content)).await {
            tracing::warn!(dataset = %self.dataset, "old versions stay until the next publish: {error}");
        }
        self.held = Some(content);
        Ok(self.result(&manifest, counts, Outcome::Published))
    }

    /// Adds a snapshot to the new head if one is due, and removes what no one needs any more.
    async fn tidy(&self, tenure: &Tenure, mut history: History, head: &Content) -> Result<()> {
        let mut added = Ok(());
        if snapshot_is_due(&Route::to(head.manifest(), None, &history)?) {
            added = async {
                let run = tenure.put(snapshot::write(head.table(), head.stamp().version)).await?;
                tenure
                    .commit(
                        &mut history,
                        &Manifest { snapshot: Some(run), ..head.manifest().clone() },
                    )
                    .await
            }
            .await;
        }
        // Read again, since nodes have begun to load what was just announced.
        let reports = self.context.reports().await?;
        let keep = if added == Err(Error::Full) { KEEP_WHEN_FULL } else { KEEP };
        tenure.trim(retained(&history, keep, self.fleet(&reports).loading())).await.and(added)
    }

    fn fleet<'a>(&'a self, reports: &'a [Heard]) -> Fleet<'a> {
        Fleet { reports, dataset: &self.dataset }
    }

    fn check(&self, stamp: Stamp, time: Timestamp) -> Check {
        Check { stamp, time, collector: self.context.collector.clone() }
    }

    fn result(&self, head: &Manifest, counts: Counts, outcome: Outcome) -> Published {
        let (version, records) = (head.version, head.records);
        Published { dataset: self.dataset.clone(), version, records, counts, outcome }
    }
}
