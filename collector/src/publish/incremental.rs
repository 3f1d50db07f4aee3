//! Publishing changes as they come, for an owner that keeps a dataset's lease.
//!
//! A batch costs one delta and one commit. Snapshots are written beside the commits.

use std::sync::Arc;

use snapsync_common::{
    Change, DatasetName, Error, History, LoadPath, LoadedVersion, NoCache, PageTable, Result,
    Version,
    format::{
        ChangeCounts, Controls, Manifest, Reason, SegmentKind, SegmentStats, Settings,
        delta::Delta, snapshot,
    },
    runtime::offload,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    LeaseGuard, Policy, PublishContext, Publisher, commit::Proposal, owned, state::Standing,
};
use crate::{Collection, PublishError, publish::draft::Draft};

/// What a version costs beside its delta: a manifest, and a read by each node that starts.
const VERSION_BYTES: u64 = 1 << 10;
/// Deltas that weigh less than this are never worth a snapshot.
const LIGHT: u64 = 128 * VERSION_BYTES;

/// The publisher of a dataset that one owner feeds with changes. No guard applies to it.
///
/// After any error it must be [opened](Self::open) again, and may then find another head.
#[derive(Debug)]
pub struct IncrementalPublisher {
    publisher: Publisher,
    owner: String,
    takes_turns: bool,
    term: Option<Term>,
}

/// The time from one opening to the next error.
#[derive(Debug)]
struct Term {
    tenure: Arc<LeaseGuard>,
    standing: Standing,
    era: Era,
    /// The version whose snapshot is being written.
    copying: Option<(Version, AbortOnDropHandle<Result<SegmentStats>>)>,
}

/// What a starting node must load: the newest snapshot, and the deltas since.
#[derive(Debug, Default)]
struct Era {
    start: Version,
    snapshot: SegmentStats,
    delta_segments: u64,
    weight: u64,
}

impl IncrementalPublisher {
    /// A feed that is not yet open. `owner` is what other publishers are told.
    pub fn new(
        context: PublishContext,
        dataset: DatasetName,
        owner: String,
        settings: Settings,
    ) -> Self {
        let policy = Policy { settings: Some(settings), ..Policy::default() };
        Self {
            publisher: Publisher::new(context, dataset, policy),
            owner,
            takes_turns: false,
            term: None,
        }
    }

    /// Has it wait for its turn from the start, for an owner that is several processes at once.
    pub fn without_takeover(self) -> Self {
        Self { takes_turns: true, ..self }
    }

    /// Takes the lease if it has not got it, restores what the store lost, and gives the head.
    ///
    /// It fails while the dataset is paused, or has another owner.
    pub async fn open(&mut self) -> Result<Option<&LoadedVersion>, PublishError> {
        if self.term.is_none() {
            self.term = Some(self.begin().await?);
        }
        Ok(self.term.as_ref().and_then(|term| term.standing.sound_head()))
    }

    async fn begin(&mut self) -> Result<Term, PublishError> {
        let (context, dataset) = (self.publisher.context.clone(), self.publisher.dataset.clone());
        // Looked at first, so that another owner keeps its lease.
        let since = self.publisher.remembered().map_or(Version(0), |head| head.id().version);
        if let Some(head) =
            History::read(&*context.store, &dataset, since).await?.manifests().last()
        {
            self.may_feed(&head.controls)?;
        }
        // At first the lease is that of a dead forerunner. Later it is an operator's, who goes first.
        let tenure = match self.takes_turns {
            false => LeaseGuard::force_acquire(&context, &dataset).await?,
            true => LeaseGuard::acquire(&context, &dataset).await?.ok_or(PublishError::Busy)?,
        };
        self.takes_turns = true;
        let established = async {
            let standing = tenure.hold(self.publisher.establish(&tenure)).await?;
            self.may_feed(&standing.controls())?;
            Ok((Era::of(&standing)?, standing))
        };
        match established.await {
            Ok((era, standing)) => Ok(Term { tenure: tenure.into(), standing, era, copying: None }),
            Err(error) => {
                tenure.release().await;
                Err(error)
            }
        }
    }

    fn may_feed(&self, controls: &Controls) -> Result<(), PublishError> {
        let dataset = &self.publisher.dataset;
        match &controls.owner {
            Some(owner) if *owner != self.owner => Err(owned(dataset, owner)),
            _ if controls.paused => Err(PublishError::Refused(format!(
                "{dataset} is paused: run `snapsync resume {dataset}`"
            ))),
            _ => Ok(()),
        }
    }

    /// Publishes the head with `changes`. If they change nothing, there is no new version.
    pub async fn apply(&mut self, changes: Delta, checkpoint: String) -> Result<(), PublishError> {
        let Some(head) = self.open().await?.cloned() else {
            return self.replace(changes, checkpoint).await;
        };
        let (table, work) = (head.table().clone(), changes.size().saturating_mul(32));
        let draft = offload(work, move || draft_on(&table, changes)).await?;
        let is_same = draft.table.digest() == head.id().digest
            && head.manifest().checkpoint.is_some()
            && head.manifest().settings == self.publisher.settings();
        if is_same { Ok(()) } else { self.publish(draft, checkpoint).await }
    }

    /// Publishes the records that `changes` make of nothing.
    async fn replace(&mut self, changes: Delta, checkpoint: String) -> Result<(), PublishError> {
        let tenure = self.term.as_ref().map(|term| term.tenure.clone()).ok_or(Error::Fenced)?;
        let draft = offload(usize::MAX, move || {
            let collection = collect(changes.changes()?.into_iter())?;
            Ok::<_, PublishError>(Draft::new(&collection, None)?)
        });
        self.publish(tenure.hold(draft).await?, checkpoint).await
    }

    async fn publish(&mut self, draft: Draft, checkpoint: String) -> Result<(), PublishError> {
        let mut term = self.term.take().ok_or(Error::Fenced)?;
        let mut controls = term.standing.controls();
        controls.mark_published(draft.table.digest());
        controls.owner = Some(self.owner.clone());
        let (checked, settings) = (self.publisher.context.clock.now(), self.publisher.settings());
        let (reason, checkpoint) = (Reason::Streamed, Some(checkpoint));
        let proposal = Proposal { draft, reason, checked, controls, settings, checkpoint };
        let done = async {
            let head = self.publisher.commit(&term.tenure, &mut term.standing, proposal).await?;
            if head.manifest().snapshot.is_none() {
                term.era.add(head.manifest());
                return term.tidy(&self.publisher).await;
            }
            term.copying = None;
            term.begin_era(&self.publisher).await
        };
        let done = done.await;
        self.go_on(term, done).await
    }

    /// Renews the lease and checks that the store is whole. Call it about once a second.
    ///
    /// `is_current` tells nodes that the source has nothing newer than the head.
    pub async fn heartbeat(&mut self, is_current: bool) -> Result<(), PublishError> {
        let Some(mut term) = self.term.take() else { return Ok(()) };
        let done = async {
            term.tenure.renew().await?;
            let Some(head) = term.standing.head.as_ref().map(LoadedVersion::id) else {
                return Ok(());
            };
            let (rumours, publisher) = (self.publisher.rumours().await?, &mut self.publisher);
            if rumours.finds_damage {
                publisher.distrust();
            }
            let is_doubted = rumours.is_past || rumours.finds_damage;
            if is_doubted && term.standing.sound_head().is_some()
                || !term.era.is_stored(publisher, head.version).await?
            {
                return Err(Error::Corrupt("Redis has lost a part of the dataset".into()));
            }
            if is_current {
                publisher.checked = publisher.context.clock.now();
            }
            let check = publisher.check(head, publisher.checked);
            publisher.context.store.put_catalog_entry(&publisher.dataset, &check).await?;
            term.tidy(publisher).await
        };
        let done = done.await;
        self.go_on(term, done).await
    }

    async fn go_on(&mut self, term: Term, done: Result<()>) -> Result<(), PublishError> {
        self.term = Some(term);
        if done.is_err() {
            self.close().await;
        }
        Ok(done?)
    }

    /// Gives the lease up.
    pub async fn close(&mut self) {
        if let Some(Term { tenure, .. }) = self.term.take() {
            tenure.release().await;
        }
    }
}

impl Term {
    /// Commits a snapshot that has been written, or begins one that is due.
    async fn tidy(&mut self, publisher: &Publisher) -> Result<()> {
        if let Some((version, task)) = self.copying.take_if(|(_, task)| task.is_finished()) {
            let run =
                task.await.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()));
            let history = &mut self.standing.history;
            let manifest = history.get(version).cloned().ok_or(Error::Fenced)?;
            self.tenure.commit(history, &Manifest { snapshot: Some(run?), ..manifest }).await?;
            self.begin_era(publisher).await?;
        }
        if let (None, Some(head)) = (&self.copying, self.standing.head.clone())
            && self.era.weight > LIGHT.max(self.era.snapshot.bytes / 4)
        {
            let (tenure, version) = (self.tenure.clone(), head.id().version);
            let write = async move { tenure.put(snapshot::write(head.table(), version)).await };
            self.copying = Some((version, AbortOnDropHandle::new(tokio::spawn(write))));
        }
        Ok(())
    }

    /// The era before stays, so that a node which is a moment behind needs no snapshot.
    async fn begin_era(&mut self, publisher: &Publisher) -> Result<()> {
        let before = std::mem::replace(&mut self.era, Era::of(&self.standing)?);
        let (history, keep) = (&mut self.standing.history, publisher.settings().keep);
        publisher.trim(&self.tenure, history, keep, Some(before.start)).await
    }
}

impl Era {
    fn of(standing: &Standing) -> Result<Self> {
        let Some(head) = standing.head.as_ref().and(standing.history.manifests().last()) else {
            return Ok(Self::default());
        };
        let LoadPath { snapshot, deltas, .. } = LoadPath::to(head, None, &standing.history)?;
        let first = snapshot.unwrap_or_default();
        let mut era = Self {
            start: first.version,
            snapshot: first.segment_stats(SegmentKind::Snapshot),
            ..Self::default()
        };
        deltas.iter().for_each(|manifest| era.add(manifest));
        Ok(era)
    }

    fn add(&mut self, manifest: &Manifest) {
        let run = manifest.segment_stats(SegmentKind::Delta);
        self.delta_segments += u64::from(run.segments);
        self.weight += run.bytes + VERSION_BYTES;
    }

    /// Counts what the store has, which finds an evicted key and a lost commit.
    async fn is_stored(&self, publisher: &Publisher, head: Version) -> Result<bool> {
        let (store, dataset) = (&publisher.context.store, &publisher.dataset);
        let (snapshot, deltas, heads) = tokio::try_join!(
            store.count_segments(dataset, SegmentKind::Snapshot, self.start..=self.start),
            store.count_segments(dataset, SegmentKind::Delta, Version(self.start.0 + 1)..=head),
            store.manifests(dataset, head),
        )?;
        Ok((snapshot, deltas, heads.len())
            == (self.snapshot.segments.into(), self.delta_segments, 1))
    }
}

/// `table` with `delta`, as a snapshot if it has outgrown its pages.
fn draft_on(table: &PageTable, delta: Delta) -> Result<Draft, PublishError> {
    let changes = delta.changes()?;
    let (mut counts, mut bytes) = (ChangeCounts::default(), table.raw_bytes());
    for change in &changes {
        match (table.get(change.key).is_some(), change.value) {
            (false, Some(value)) => {
                counts.added += 1;
                bytes += (change.key.len() + value.len()) as u64;
            }
            (true, Some(_)) => counts.changed += 1,
            (true, None) => counts.removed += 1,
            (false, None) => {}
        }
    }
    let records = table.records() + counts.added - counts.removed;
    if PageTable::bits_for(records, bytes).abs_diff(table.bits()) < 2 {
        return Ok(Draft { table: table.apply(&changes, &NoCache)?, counts, delta: Some(delta) });
    }
    let is_changed = |order| changes.binary_search_by_key(&order, Change::order).is_ok();
    let kept: Vec<_> = (table.entries_after(None).filter(|entry| !is_changed(entry.order())))
        .map(|entry| (entry.key, entry.value()))
        .collect();
    let kept = kept.iter().map(|(key, value)| Change::new(key, Some(value)));
    let collection = collect(kept.chain(changes.iter().copied()))?;
    Ok(Draft { counts, ..Draft::new(&collection, None)? })
}

fn collect<'a>(changes: impl Iterator<Item = Change<'a>>) -> Result<Collection, PublishError> {
    let records =
        changes.filter_map(|change| Some((String::from_utf8_lossy(change.key), change.value?)));
    Ok(Collection::from_records(records)?)
}
