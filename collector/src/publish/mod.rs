//! The publish cycle: collect, compare with the head, run the guards, and issue a version.
//!
//! `recovery` says where the dataset stands, `issue` makes the version, and `operation` is for
//! operators. A `feed` publishes changes instead of collections. All writes go through a [`Tenure`].

pub(crate) mod collection;
mod commit;
mod context;
mod draft;
pub(crate) mod guard;
mod head;
mod incremental;
mod indexes;
mod lease;
mod node_reports;
mod operations;
mod outcome;
mod recovery;
pub(crate) mod report_cache;
mod retention;
mod state;

use snapsync_common::{
    DatasetName, Digest, Error, LoadedVersion, Result, Timestamp, VersionId,
    format::{CatalogEntry, ChangeCounts, Controls, Indexes, Manifest, Reason, Settings},
    runtime::offload,
    store::held,
};

use self::{commit::Proposal, state::Standing};
pub use self::{
    context::PublishContext,
    incremental::IncrementalPublisher,
    lease::LeaseGuard,
    operations::Operation,
    outcome::{Outcome, Published},
};
use crate::{CollectError, Collection, Guard, PublishError, publish::draft::Draft};

/// What a publisher lets through, and what it writes into manifests.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Policy {
    /// What holds a suspicious collection.
    pub guard: Guard,
    /// Whether to publish past the guard and past a pause. The pause stays.
    pub force: bool,
    /// The dataset's settings; `None` keeps those of the head.
    pub settings: Option<Settings>,
    /// Indexes in place of those in the settings.
    pub indexes: Option<Indexes>,
}

/// Publishes the versions of one dataset.
#[derive(Debug)]
pub struct Publisher {
    context: PublishContext,
    dataset: DatasetName,
    policy: Policy,
    /// The newest version that it has written or read, so that the next diff needs no download.
    remembered: Option<LoadedVersion>,
    /// When the source was last seen to have the remembered records.
    checked: Timestamp,
    /// Whether the store must prove that it has the remembered version, by handing it over.
    is_distrustful: bool,
}

impl Publisher {
    /// A publisher that knows nothing yet. It reads the head when it first needs to.
    pub fn new(context: PublishContext, dataset: DatasetName, policy: Policy) -> Self {
        let (remembered, checked, is_distrustful) = Default::default();
        Self { context, dataset, policy, remembered, checked, is_distrustful }
    }

    /// Publishes what `collect` yields, unless the head has it already or it is stopped.
    ///
    /// Whatever the source does, a version that the store has lost is restored meanwhile.
    pub async fn publish(
        &mut self,
        tenure: &LeaseGuard,
        collect: impl Future<Output = Result<Collection, CollectError>>,
    ) -> Result<Published, PublishError> {
        let started = self.context.clock.now();
        let collect = async { Ok::<_, Error>(collect.await) };
        let both = async { tokio::try_join!(biased; collect, self.prepare(tenure)) };
        let (collection, (mut standing, is_certain)) = tenure.hold(both).await?;
        let collection = collection?;
        self.respect_owner(&standing.controls())?;
        if !is_certain && self.judge(&standing, &collection) != Outcome::Unchanged {
            standing = tenure.hold(self.establish(tenure)).await?;
        }

        let (outcome, digest) = (self.judge(&standing, &collection), collection.digest());
        let collection = tenure.hold(self.vet(collection, &outcome)).await?;
        let counts = match &outcome {
            Outcome::Published => self.admit(tenure, &mut standing, collection, started).await?,
            Outcome::Held { reason, .. } => {
                self.note_check(&standing, digest, started).await?;
                tenure.hold(self.detain(tenure, collection, reason, started)).await?
            }
            Outcome::Unchanged | Outcome::Paused => {
                self.note_check(&standing, digest, started).await?;
                ChangeCounts::default()
            }
        };
        // What is held must never be older than what the source says now.
        let is_settled = match outcome {
            Outcome::Held { .. } => false,
            Outcome::Paused => held::manifest(&*self.context.store, &self.dataset)
                .await
                .is_ok_and(|held| held.is_some_and(|held| held.digest != digest)),
            _ => true,
        };
        self.conclude(tenure, &standing, is_settled).await?;
        Ok(standing.result(counts, outcome))
    }

    /// What [`publish`](Self::publish) would do with `collection`. It writes nothing.
    pub async fn preview(&mut self, collection: Collection) -> Result<Published, PublishError> {
        let standing = self.glance().await?;
        self.respect_owner(&standing.controls())?;
        let (outcome, records) = (self.judge(&standing, &collection), collection.records());
        let collection = self.vet(collection, &outcome).await?;
        Ok(Published { records, ..standing.result(self.draft(collection).await?.counts, outcome) })
    }

    /// Where the dataset stands, and whether that is certain.
    ///
    /// Calling the roll costs every node a report, so a routine check puts it off until it matters.
    async fn prepare(&mut self, tenure: &LeaseGuard) -> Result<(Standing, bool)> {
        if self.remembered.is_some() {
            let standing = self.glance().await?;
            if !standing.is_broken()
                && standing.history.head_version() == Some(standing.highest_version())
            {
                return Ok((standing, false));
            }
        }
        Ok((self.establish(tenure).await?, true))
    }

    pub(crate) fn respect_owner(&self, controls: &Controls) -> Result<(), PublishError> {
        match &controls.owner {
            Some(owner) if !self.policy.force => Err(owned(&self.dataset, owner)),
            _ => Ok(()),
        }
    }

    fn judge(&self, standing: &Standing, collection: &Collection) -> Outcome {
        let (controls, digest) = (standing.controls(), collection.digest());
        let is_newest =
            standing.newest.as_ref().is_some_and(|newest| newest.stamp.digest == digest)
                && !controls.deleted;
        let is_head =
            standing.sound_head().is_some_and(|head| head.manifest().settings == self.settings());
        if controls.paused && !self.policy.force {
            return Outcome::Paused;
        }
        if is_newest {
            return if is_head { Outcome::Unchanged } else { Outcome::Published };
        }
        let guard = Some(&self.policy.guard).filter(|_| !self.policy.force);
        let objection =
            guard.and_then(|guard| guard.objection(collection, standing.records(), &controls));
        objection.map_or(Outcome::Published, |reason| Outcome::Held { reason, digest })
    }

    /// Checks a collection that is to be written against the indexes.
    async fn vet(
        &self,
        collection: Collection,
        outcome: &Outcome,
    ) -> Result<Collection, PublishError> {
        let (indexes, dataset) = (self.settings().indexes, self.dataset.clone());
        if matches!(outcome, Outcome::Unchanged | Outcome::Paused) {
            return Ok(collection);
        }
        let before = self.remembered.iter().flat_map(|head| head.manifest().settings.indexes.all());
        for field in before.filter(|field| !indexes.all().any(|kept| kept == *field)) {
            tracing::warn!(%dataset, "this drops the index on {:?}", field.as_str());
        }
        let work = collection.raw_bytes() as usize * indexes.all().count();
        Ok(offload(work, move || {
            indexes::check(&dataset, &collection, &indexes).map(|()| collection)
        })
        .await?)
    }

    /// Makes `collection` the next version.
    async fn admit(
        &mut self,
        tenure: &LeaseGuard,
        standing: &mut Standing,
        collection: Collection,
        checked: Timestamp,
    ) -> Result<ChangeCounts> {
        let mut controls = standing.controls();
        controls.mark_published(collection.digest());
        // The owner would go on from records that are no longer there.
        controls.paused |= controls.owner.is_some();
        let reason = if self.policy.force { Reason::Forced } else { Reason::Collected };
        let draft = tenure.hold(self.draft(collection)).await?;
        let (counts, settings) = (draft.counts, self.settings());
        let proposal = Proposal { draft, reason, checked, controls, settings, checkpoint: None };
        self.issue(tenure, standing, proposal).await?;
        Ok(counts)
    }

    /// Sets `collection` aside for a person to look at, unless it is there already.
    async fn detain(
        &self,
        tenure: &LeaseGuard,
        collection: Collection,
        objection: &str,
        checked: Timestamp,
    ) -> Result<ChangeCounts> {
        let (note, settings) = (Some(objection.into()), self.settings());
        if let Ok(Some(held)) = held::manifest(&*self.context.store, &self.dataset).await
            && (held.digest, &held.note, &held.settings) == (collection.digest(), &note, &settings)
        {
            return Ok(held.counts);
        }
        let Draft { table, counts, .. } = self.draft(collection).await?;
        let manifest =
            Manifest { counts, time: checked, checked, settings, note, ..Manifest::of(&table) };
        tenure.put_held(&table, manifest).await.map(|()| counts)
    }

    /// Notes in the catalog that the source had `digest` at `time`. It is a good check if the head has too.
    async fn note_check(
        &mut self,
        standing: &Standing,
        digest: Digest,
        time: Timestamp,
    ) -> Result<()> {
        let check = match standing.sound_head() {
            Some(head) if head.id().digest == digest => {
                self.checked = time;
                self.check(head.id(), time)
            }
            Some(head) => CatalogEntry {
                attempted: Some(time),
                ..self.check(head.id(), self.last_checked(head).await?)
            },
            None if standing.is_broken() => return Ok(()),
            None => CatalogEntry {
                attempted: Some(time),
                ..self.check(VersionId::default(), Timestamp::default())
            },
        };
        self.context.store.put_catalog_entry(&self.dataset, &check).await
    }

    /// When the source last had the records of `head`. The catalog knows better than the manifest.
    async fn last_checked(&self, head: &LoadedVersion) -> Result<Timestamp> {
        let catalog = self.context.lookout.catalog().await?;
        let listed = catalog.get(&self.dataset).filter(|check| check.id == head.id());
        Ok(listed.map_or(head.manifest().checked, |check| check.time).max(self.checked))
    }

    /// Drops what was held if that is now `settled`, and brings the mirror up to the head.
    async fn conclude(
        &self,
        tenure: &LeaseGuard,
        standing: &Standing,
        settled: bool,
    ) -> Result<(), PublishError> {
        if settled {
            let _next_check_will = tenure.drop_held().await;
        }
        let Some(head) = standing.sound_head() else { return Ok(()) };
        tenure.hold(self.mirror(head)).await
    }

    async fn draft(&self, collection: Collection) -> Result<Draft> {
        self.context.progress.set_message("comparing");
        let previous = self.remembered.as_ref().map(|content| content.table().clone());
        let size = collection.raw_bytes() + previous.as_ref().map_or(0, |table| table.raw_bytes());
        offload(size as usize, move || Draft::new(&collection, previous.as_ref())).await
    }

    fn remember(&mut self, content: LoadedVersion) {
        if self.remembered.as_ref().is_none_or(|old| old.id().digest != content.id().digest) {
            self.checked = content.manifest().checked;
        }
        (self.remembered, self.is_distrustful) = (Some(content), false);
    }

    fn settings(&self) -> Settings {
        let inherited = || self.remembered.as_ref().map(|last| last.manifest().settings.clone());
        let settings = self.policy.settings.clone().or_else(inherited).unwrap_or_default();
        Settings { indexes: self.policy.indexes.clone().unwrap_or(settings.indexes), ..settings }
    }

    fn check(&self, stamp: VersionId, time: Timestamp) -> CatalogEntry {
        CatalogEntry { id: stamp, time, attempted: None, collector: self.context.collector.clone() }
    }
}

fn owned(dataset: &DatasetName, owner: &str) -> PublishError {
    PublishError::Refused(format!(
        "{dataset} is fed by {owner}: `publish --force` pauses that, and `delete` ends its claim"
    ))
}
