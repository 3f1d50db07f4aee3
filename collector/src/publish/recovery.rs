//! Finding out where a dataset stands, and writing its newest version again if the store lost it.

use std::{sync::Arc, time::Duration};

use snapsync_common::{
    Error, History, LoadedVersion, NoCache, PageCache, Result, Version,
    format::{ChangeCounts, Reason},
    load::peers::fetch_newest,
};
use tokio::time::{Instant, sleep};

use super::{
    LeaseGuard, Publisher, commit::Proposal, head, node_reports::Fleet, retention::committed,
    state::Standing,
};
use crate::{PublishError, publish::draft::Draft};

/// Time for every node that hears a roll call to answer it.
const STRAGGLERS: Duration = Duration::from_millis(50);

/// What the nodes' recent reports say against the version that a publisher remembers.
pub(crate) struct Rumours {
    pub(crate) is_past: bool,
    pub(crate) finds_damage: bool,
}

impl Publisher {
    /// The newest version that it has written or read.
    pub(crate) fn remembered(&self) -> Option<&LoadedVersion> {
        self.remembered.as_ref()
    }

    /// Makes the next look at the store load the head as a starting node would, byte for byte.
    pub(crate) fn distrust(&mut self) {
        self.is_distrustful = true;
    }

    pub(crate) async fn rumours(&self) -> Result<Rumours> {
        let reports = self.context.lookout.recent_reports().await?;
        let fleet = Fleet { reports: &reports, dataset: &self.dataset };
        let head = self.remembered().map(LoadedVersion::id).unwrap_or_default();
        Ok(Rumours { is_past: fleet.is_past(head), finds_damage: fleet.finds_damage(head.version) })
    }

    /// Catches up with the head, and tells whether the store needs a [repair](Self::repair).
    pub(crate) async fn needs_repair(&mut self) -> Result<bool> {
        Ok(self.glance().await?.is_broken())
    }

    /// Restores what the store has lost. It is [`PublishError::Lost`] if only a new collection can.
    pub(crate) async fn repair(&mut self, tenure: &LeaseGuard) -> Result<(), PublishError> {
        let standing = tenure.hold(self.establish(tenure)).await?;
        if let Some(head) = standing.sound_head() {
            let check = self.check(head.id(), self.checked.max(head.manifest().checked));
            self.context.store.put_catalog_entry(&self.dataset, &check).await?;
            tenure.hold(self.mirror(head)).await?;
        }
        if standing.is_broken() { Err(PublishError::Lost) } else { Ok(()) }
    }

    /// Where the dataset stands, by reports that may be stale. It writes nothing.
    pub(super) async fn glance(&mut self) -> Result<Standing> {
        let survey = self.survey().await?;
        let reports = self.context.lookout.recent_reports().await?;
        Ok(Standing::new(&self.dataset, survey, self.remembered(), reports))
    }

    /// Where the dataset stands for certain, with its newest version restored if that can be done.
    pub(super) async fn establish(&mut self, tenure: &LeaseGuard) -> Result<Standing> {
        let lookout = self.context.lookout.clone();
        let (survey, mut reports) =
            tokio::try_join!(biased; self.survey(), lookout.roll_call(tenure.began))?;
        // After a flush the roll has no names, and a starting node may be counted for one that has yet to answer.
        if survey.0.head_version().is_none() && !reports.is_empty() {
            sleep(STRAGGLERS).await;
            reports = lookout.roll_call(Instant::now()).await?;
        }
        let mut standing = Standing::new(&self.dataset, survey, self.remembered(), reports);
        tenure.trim(committed(&standing.history)).await?;
        if standing.is_broken()
            && let Some(copy) = self.find_newest(&standing).await
        {
            let proposal = Proposal {
                draft: Draft {
                    table: copy.table().clone(),
                    counts: ChangeCounts::default(),
                    delta: None,
                },
                reason: Reason::Restored,
                checked: self.checked.max(copy.manifest().checked),
                controls: standing.controls(),
                settings: copy.manifest().settings.clone(),
                checkpoint: copy.manifest().checkpoint.clone(),
            };
            self.issue(tenure, &mut standing, proposal).await?;
            let (dataset, version) = (&self.dataset, standing.highest_version());
            tracing::warn!(%dataset, %version, "Redis had lost or damaged the newest version: restored");
        }
        Ok(standing)
    }

    /// The manifests, and the head if it is whole.
    async fn survey(&mut self) -> Result<(History, Option<LoadedVersion>)> {
        let (store, dataset) = (&*self.context.store, &self.dataset);
        let history = History::read(store, dataset, Version(0)).await?;
        let loaded = head::load(store, dataset, &history, self.remembered(), self.is_distrustful);
        let head = match loaded.await {
            Err(Error::Corrupt(cause)) => {
                tracing::debug!(%dataset, "the head cannot be loaded: {cause}");
                None
            }
            other => other?,
        };
        if let Some(head) = &head {
            self.remember(head.clone());
        }
        Ok((history, head))
    }

    /// The newest version's records, from memory or from a node. Older ones would undo a publish.
    async fn find_newest(&self, standing: &Standing) -> Option<LoadedVersion> {
        let digest = standing.newest.as_ref()?.stamp.digest;
        if let Some(own) = self.remembered().filter(|own| own.id().digest == digest) {
            return Some(own.clone());
        }
        let live = standing.reports.iter().filter(|heard| heard.is_live());
        let (peers, cache) = (&*self.context.peers, Arc::new(NoCache) as Arc<dyn PageCache>);
        let reports = live.map(|heard| &heard.report).collect();
        fetch_newest(peers, reports, &self.dataset, |offer| offer.digest == digest, &cache)
            .await
            .inspect_err(|error| tracing::debug!(dataset = %self.dataset, "no copy: {error}"))
            .ok()?
    }
}
