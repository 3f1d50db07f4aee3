//! Making a version: write segments, commit, send notices, and tidy up.

use futures_util::stream;
use snapsync_common::{
    Error, History, LoadPath, LoadedVersion, Result, Timestamp, Version,
    format::{Controls, Manifest, Reason, Retention, Settings, snapshot},
    runtime::offload,
};

use super::{
    LeaseGuard, Publisher,
    node_reports::Fleet,
    retention::{KEEP_WHEN_FULL, retained, snapshot_is_due},
    state::Standing,
};
use crate::{PublishError, publish::draft::Draft};

/// A version that lacks only its number.
pub(super) struct Proposal {
    pub(super) draft: Draft,
    pub(super) reason: Reason,
    /// When the source had this content.
    pub(super) checked: Timestamp,
    pub(super) controls: Controls,
    pub(super) settings: Settings,
    pub(super) checkpoint: Option<String>,
}

impl Publisher {
    /// Makes `proposal` the next version, tidies up, and brings `standing` up to date.
    pub(super) async fn issue(
        &mut self,
        tenure: &LeaseGuard,
        standing: &mut Standing,
        proposal: Proposal,
    ) -> Result<()> {
        let head = self.commit(tenure, standing, proposal).await?;
        match tenure.hold(self.tidy(tenure, &mut standing.history, &head)).await {
            Ok(()) | Err(Error::Fenced) => {}
            Err(error) => {
                tracing::warn!(dataset = %self.dataset, "old versions stay for now: {error}")
            }
        }
        Ok(())
    }

    /// The same, without tidying up.
    pub(super) async fn commit(
        &mut self,
        tenure: &LeaseGuard,
        standing: &mut Standing,
        proposal: Proposal,
    ) -> Result<LoadedVersion> {
        let Proposal { draft, reason, checked, controls, settings, checkpoint } = proposal;
        let Draft { table, counts, delta } = draft;
        let time = self.context.clock.now();
        let version = standing.highest_version().next(time);
        let mut manifest = Manifest {
            version,
            parent: standing.head.as_ref().map(LoadedVersion::id),
            counts,
            time,
            checked,
            reason,
            controls,
            settings,
            checkpoint,
            ..Manifest::of(&table)
        };

        self.context.progress.set_message("writing");
        let write = async {
            if let Some(delta) = delta.filter(|_| manifest.parent.is_some()) {
                let segments = offload(delta.size(), move || delta.encode(version)).await?;
                manifest.delta =
                    Some(tenure.put(stream::iter(segments.into_iter().map(Ok))).await?);
            } else {
                manifest.snapshot = Some(tenure.put(snapshot::write(&table, version)).await?);
            }
            Ok(())
        };
        if let Err(error) = tenure.hold(write).await {
            let keep = keep_after(Some(&error), manifest.settings.keep);
            let _next_holder_will = self.trim(tenure, &mut standing.history, keep, None).await;
            return Err(error);
        }
        tenure.commit(&mut standing.history, &manifest).await?;

        let content = LoadedVersion::new(manifest, table)?;
        self.context.announce(&self.dataset, &self.check(content.id(), checked)).await;
        self.remember(content.clone());
        standing.newest = Some(content.manifest().into());
        standing.head = Some(content.clone());
        Ok(content)
    }

    /// Brings the plain copy up to `head`, if the dataset has one.
    pub(super) async fn mirror(&self, head: &LoadedVersion) -> Result<(), PublishError> {
        let Some(mirror) = &head.manifest().settings.mirror else { return Ok(()) };
        self.context.progress.set_message("mirroring");
        self.context.store.write_mirror(mirror, head).await.map_err(PublishError::Mirror)
    }

    /// Adds a snapshot to the new head if one is due, and removes what no one needs any more.
    async fn tidy(
        &self,
        tenure: &LeaseGuard,
        history: &mut History,
        head: &LoadedVersion,
    ) -> Result<()> {
        let mut added = Ok(());
        if snapshot_is_due(&LoadPath::to(head.manifest(), None, history)?) {
            added = async {
                let run = tenure.put(snapshot::write(head.table(), head.id().version)).await?;
                let amended = Manifest { snapshot: Some(run), ..head.manifest().clone() };
                tenure.commit(history, &amended).await
            }
            .await;
        }
        let keep = keep_after(added.as_ref().err(), head.manifest().settings.keep);
        self.trim(tenure, history, keep, None).await.and(added)
    }

    /// Removes what neither `keep` covers, nor a node is loading, nor is `spared` or later.
    pub(super) async fn trim(
        &self,
        tenure: &LeaseGuard,
        history: &mut History,
        keep: Retention,
        spared: Option<Version>,
    ) -> Result<()> {
        // Read afresh, since nodes have begun to load what was just announced.
        let reports = self.context.lookout.reports().await?;
        let loading = Fleet { reports: &reports, dataset: &self.dataset }.loading();
        let spared = loading.into_iter().chain(spared).min();
        let retained = retained(history, keep, self.context.clock.now(), spared);
        tenure.trim(retained).await.map(|()| history.trim(retained.oldest))
    }
}

/// A full Redis takes no write until something goes, so history gives way.
fn keep_after(error: Option<&Error>, usual: Retention) -> Retention {
    match error {
        Some(Error::OutOfMemory) => {
            Retention { versions: usual.versions.min(KEEP_WHEN_FULL), seconds: 0 }
        }
        _ => usual,
    }
}
