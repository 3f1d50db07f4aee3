//! What operators do to a dataset. Each operation that changes anything is a new version.

use std::sync::Arc;

use snapsync_common::{
    Digest, History, LoadPath, LoadedVersion, NoCache, PageCache, PageTable, Version,
    format::{ChangeCounts, Controls, Indexes, Manifest, Reason, delta::Delta},
    load::load,
    runtime::offload,
    store::held,
};

use super::{LeaseGuard, Outcome, Published, Publisher, commit::Proposal, state::Standing};
use crate::{Collection, PublishError, publish::draft::Draft};

/// How many rolled-back contents a dataset remembers.
const MAX_REJECTED: usize = 32;

/// An operator's decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// Publish what a guard held; if a digest is given, only if it is that collection.
    Approve(Option<Digest>),
    /// Publish an earlier content again, and pause. By default, the last one not yet rolled back.
    Rollback(Option<Version>),
    /// Turn collections away.
    Pause,
    /// Take collections again.
    Resume,
    /// Publish a tombstone, and pause.
    Delete,
}

impl Publisher {
    /// Carries out `operation`, without the guards.
    pub async fn operate(
        &mut self,
        tenure: &LeaseGuard,
        operation: Operation,
    ) -> Result<Published, PublishError> {
        let mut standing = tenure.hold(self.establish(tenure)).await?;
        let proposal = tenure.hold(self.propose(&standing, operation)).await?;
        let is_so_already = |head: &LoadedVersion| {
            (head.id().digest, &head.manifest().controls)
                == (proposal.draft.table.digest(), &proposal.controls)
        };
        let result = if standing.sound_head().is_some_and(is_so_already) {
            standing.result(ChangeCounts::default(), Outcome::Unchanged)
        } else {
            let counts = proposal.draft.counts;
            self.issue(tenure, &mut standing, proposal).await?;
            standing.result(counts, Outcome::Published)
        };
        let is_settled = !matches!(operation, Operation::Pause | Operation::Resume);
        self.conclude(tenure, &standing, is_settled).await?;
        Ok(result)
    }

    async fn propose(
        &self,
        standing: &Standing,
        operation: Operation,
    ) -> Result<Proposal, PublishError> {
        let (store, dataset) = (&*self.context.store, &self.dataset);
        let (mut controls, mut settings) = (standing.controls(), self.settings());
        let (draft, checked, reason) = match operation {
            Operation::Pause | Operation::Resume => {
                let head = self.require_head(standing)?;
                controls.paused = operation == Operation::Pause;
                let (table, delta) = (head.table().clone(), Some(Delta::default()));
                let reason = if controls.paused { Reason::Paused } else { Reason::Resumed };
                let draft = Draft { table, counts: ChangeCounts::default(), delta };
                (draft, self.last_checked(head).await?, reason)
            }
            Operation::Delete => {
                if held::manifest(store, dataset).await?.is_none() {
                    self.require_known(standing)?;
                }
                (controls.paused, controls.deleted, controls.owner) = (true, true, None);
                let draft = self.draft(Collection::from_records::<&str, &str>([])?).await?;
                (draft, self.context.clock.now(), Reason::Deleted)
            }
            Operation::Approve(digest) => {
                let held = held::load(store, dataset).await?;
                let held = held.ok_or_else(|| refused(format!("nothing is held for {dataset}")))?;
                let Manifest { digest: found, checked, .. } = *held.manifest();
                if digest.is_some_and(|digest| digest != found) {
                    return Err(refused(format!(
                        "what is held now has the digest {found}: look again"
                    )));
                }
                controls.mark_published(found);
                settings = held.manifest().settings.clone();
                (self.draft_from(held.table()).await?, checked, Reason::Approved)
            }
            Operation::Rollback(to) => {
                let head = self.require_head(standing)?;
                let path = way_back(&standing.history, &controls, head, to)?;
                let cache: Arc<dyn PageCache> = Arc::new(NoCache);
                let target = load(store, dataset, &path, Some(head.table()), &cache).await?.content;
                if !controls.deleted {
                    controls.rejected.push(head.id().digest);
                    controls.rejected.drain(..controls.rejected.len().saturating_sub(MAX_REJECTED));
                }
                controls.mark_published(target.id().digest);
                controls.paused = true;
                // The earlier records may have repeats in a field that was made unique since.
                let Indexes { fields, unique } = &mut settings.indexes;
                fields.extend(unique.extract_if(.., |field| {
                    !target.manifest().settings.indexes.unique.contains(field)
                }));
                (
                    self.draft_from(target.table()).await?,
                    target.manifest().checked,
                    Reason::RolledBack,
                )
            }
        };
        Ok(Proposal { draft, reason, checked, controls, settings, checkpoint: None })
    }

    async fn draft_from(&self, table: &PageTable) -> Result<Draft, PublishError> {
        let table = table.clone();
        let collection =
            offload(table.raw_bytes() as usize, move || Collection::from_table(&table));
        Ok(self.draft(collection.await?).await?)
    }

    fn require_known(&self, standing: &Standing) -> Result<(), PublishError> {
        if standing.highest_version() == Version(0) {
            return Err(refused(format!(
                "there is no dataset {}; `status` lists them",
                self.dataset
            )));
        }
        Ok(())
    }

    fn require_head<'a>(&self, standing: &'a Standing) -> Result<&'a LoadedVersion, PublishError> {
        self.require_known(standing)?;
        standing.sound_head().ok_or(PublishError::Lost)
    }
}

/// The path to the version that a rollback publishes again.
fn way_back(
    history: &History,
    controls: &Controls,
    head: &LoadedVersion,
    to: Option<Version>,
) -> Result<LoadPath, PublishError> {
    let digest = head.id().digest;
    let is_wanted = |manifest: &&Manifest| match to {
        Some(version) => manifest.version == version,
        None => manifest.digest != digest && !controls.rejected.contains(&manifest.digest),
    };
    let mut candidates =
        history.manifests().iter().rev().filter(|m| !m.controls.deleted).filter(is_wanted);
    let target = candidates.find(|manifest| history.can_restore(manifest.version));
    let what = to.map_or("earlier content".into(), |version| format!("version {version}"));
    let target = target.ok_or_else(|| {
        refused(format!("Redis has no {what} to go back to; `history` marks those it has"))
    })?;
    Ok(LoadPath::to(target, Some(digest), history)?)
}

fn refused(cause: String) -> PublishError {
    PublishError::Refused(cause)
}
