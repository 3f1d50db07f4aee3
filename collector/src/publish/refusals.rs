//! The reasons to refuse an operator's command.
//!
//! They are checked twice. The check before the lease is taken spares a collection in progress. The
//! check under the lease is the one that counts, because nothing can change after it.

use snapsync_common::{Digest, History, Version, format::Manifest, store::held};
use tokio::time::Instant;

use super::{
    Operation, PublishError, Publisher,
    recovery::{DatasetState, Reports},
};

impl Publisher {
    /// Fails if `operation` would be refused. It writes nothing, and loads no records.
    pub(super) async fn check_before_lease(
        &self,
        operation: Operation,
    ) -> Result<(), PublishError> {
        let report_cache = &self.context.report_cache;
        match self.check_with_reports(operation, report_cache.cached_reports().await?).await {
            // A node may know a version that the store has lost. That never helps an approval.
            Err(PublishError::Refused(_)) if !matches!(operation, Operation::Approve(_)) => {
                let reports = report_cache.request_reports_after_loss(Instant::now()).await?;
                self.check_with_reports(operation, reports).await
            }
            result => result,
        }
    }

    async fn check_with_reports(
        &self,
        operation: Operation,
        reports: Reports,
    ) -> Result<(), PublishError> {
        let store = &*self.context.store;
        let since = matches!(operation, Operation::Rollback(_)).then_some(Version(0));
        let history = History::read_newest(store, &self.dataset, since).await?;
        let state = DatasetState::without_head(&self.dataset, history, reports);
        match operation {
            Operation::Approve(digest) => {
                let held = held::manifest(store, &self.dataset).await?;
                self.check_approval(&state, &held.ok_or_else(|| self.nothing_is_held())?, digest)
            }
            Operation::Rollback(version) => {
                self.require_any_version(&state)?;
                rollback_target(&state.history, &state, version).map(drop)
            }
            Operation::Pause | Operation::Resume => self.require_any_version(&state),
            Operation::Promote { .. } => {
                state.history.rollout().map(drop).ok_or_else(|| self.no_rollout())
            }
            Operation::Delete => self.check_deletion(&state).await,
        }
    }

    /// Fails if `held` is obsolete, or is not the collection that the operator has seen.
    pub(super) fn check_approval(
        &self,
        state: &DatasetState,
        held: &Manifest,
        expected_digest: Option<Digest>,
    ) -> Result<(), PublishError> {
        // The start of a rollout deletes what is held, so only an old dump has both.
        if held::is_obsolete(held, &state.known_versions()) || state.history.rollout().is_some() {
            return Err(self.nothing_is_held());
        }
        if expected_digest.is_some_and(|expected| expected != held.digest) {
            return Err(PublishError::Refused(format!(
                "what is held now has the digest {}: look again",
                held.digest
            )));
        }
        Ok(())
    }

    pub(super) fn no_rollout(&self) -> PublishError {
        PublishError::Refused(format!(
            "{} has no rollout in progress; `history` shows how the last one ended",
            self.dataset
        ))
    }

    pub(super) fn nothing_is_held(&self) -> PublishError {
        PublishError::Refused(format!("nothing is held for {}", self.dataset))
    }

    pub(super) async fn check_deletion(&self, state: &DatasetState) -> Result<(), PublishError> {
        // A dataset whose first collection was held has no version, but it can still be deleted.
        if held::manifest(&*self.context.store, &self.dataset).await?.is_some() {
            return Ok(());
        }
        self.require_any_version(state)
    }

    pub(super) fn require_any_version(&self, state: &DatasetState) -> Result<(), PublishError> {
        if state.highest_version() == Version(0) {
            return Err(PublishError::Refused(format!(
                "there is no dataset {}; `status` lists them",
                self.dataset
            )));
        }
        Ok(())
    }
}

/// Chooses the version that a rollback publishes again. `history` must be the whole history.
pub(super) fn rollback_target<'a>(
    history: &'a History,
    state: &DatasetState,
    requested: Option<Version>,
) -> Result<&'a Manifest, PublishError> {
    let rejected = state.controls().rejected;
    let stable_version = history.rollout().and(history.head_version());
    let is_wanted = |manifest: &Manifest| match requested.or(stable_version) {
        Some(version) => manifest.version == version,
        None => {
            Some(manifest.digest) != state.latest_digest() && !rejected.contains(&manifest.digest)
        }
    };
    let target = history.manifests().iter().rfind(|manifest| {
        !manifest.controls.deleted && is_wanted(manifest) && history.can_restore(manifest.version)
    });
    target.ok_or_else(|| {
        let missing = match requested {
            Some(version) => format!("version {version}"),
            None => "earlier content".into(),
        };
        PublishError::Refused(format!(
            "Redis has no {missing} to go back to; `history` marks those it has"
        ))
    })
}
