//! A dataset's lease, and the writes that the store accepts only from the lease's holder.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, TryStreamExt};
use snapsync_common::{
    DatasetName, Error, History, PageTable, Result, Version,
    format::{Manifest, Segment, SegmentStats, archive, snapshot},
    runtime::Backoff,
    store::{Lease, LeaseRenewer, TrimBounds, VersionStore},
};
use tokio::time::{Instant, sleep};

use super::PublishContext;

/// How long to keep trying to find out whether a commit succeeded, after it returned an error.
const COMMIT_CHECK_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest wait between two of those attempts.
const MAX_COMMIT_CHECK_DELAY: Duration = Duration::from_secs(1);
/// The index of the manifest among the segments of a held collection. Its records start at 1.
const HELD_MANIFEST_INDEX: u32 = 0;

/// An acquired lease on a dataset.
///
/// Dropping it does not release the lease. Call [`release`](Self::release), or other publishers
/// must wait until the lease expires.
#[derive(Debug)]
pub struct LeaseGuard {
    store: Arc<dyn VersionStore>,
    lease: Lease,
    /// The time at which the lease was acquired. No one else can publish while it is held.
    pub(super) acquired_at: Instant,
    renewer: LeaseRenewer,
}

impl LeaseGuard {
    /// Takes the dataset's lease. Returns `None` if another publisher holds it.
    pub async fn acquire(context: &PublishContext, dataset: &DatasetName) -> Result<Option<Self>> {
        let lease = Lease::new(dataset.clone());
        if !context.store.acquire(&lease).await? {
            return Ok(None);
        }
        Ok(Some(Self::new(context, lease)))
    }

    /// Takes the dataset's lease, even if another publisher holds it. The store refuses all further
    /// writes of that publisher, which then stops.
    pub async fn force_acquire(context: &PublishContext, dataset: &DatasetName) -> Result<Self> {
        let lease = Lease::new(dataset.clone());
        context.store.force_acquire(&lease).await?;
        Ok(Self::new(context, lease))
    }

    fn new(context: &PublishContext, lease: Lease) -> Self {
        let acquired_at = Instant::now();
        let renewal_interval = Lease::TTL / 4;
        let renewer = LeaseRenewer::new(context.store.clone(), lease.clone(), renewal_interval);
        Self { store: context.store.clone(), lease, acquired_at, renewer }
    }

    /// Releases the lease.
    pub async fn release(&self) {
        // If the store cannot be reached, the lease expires by itself.
        let _ = self.store.release(&self.lease).await;
    }

    /// Runs `work` while renewing the lease. If the lease is lost, this cancels `work` and returns
    /// [`Error::Fenced`].
    pub(super) fn with_keep_alive<T, E: From<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, E>> {
        // Calls of this function nest. Without the box, each level would copy a large future onto
        // the stack.
        let work = Box::pin(work);
        async {
            tokio::select! {
                biased;
                result = work => result,
                () = self.renewer.renew_until_lost() => Err(Error::Fenced.into()),
            }
        }
    }

    pub(super) async fn renew(&self) -> Result<()> {
        self.renewer.renew().await
    }

    /// Writes the segments of one snapshot or delta, and returns their number and size.
    pub(super) async fn put_segments(
        &self,
        segments: impl Stream<Item = Result<Segment>>,
    ) -> Result<SegmentStats> {
        let mut segments = pin!(segments);
        let mut stats = SegmentStats::default();
        while let Some(segment) = segments.try_next().await? {
            self.store.put_segment(&self.lease, &segment).await?;
            stats.add(&segment);
        }
        Ok(stats)
    }

    /// Commits `manifest` on top of `history`, and adds it to `history`.
    ///
    /// An error from the store may mean that only the reply was lost, so this then checks whether
    /// the commit succeeded. That check releases the lease.
    pub(super) async fn commit(&self, history: &mut History, manifest: &Manifest) -> Result<()> {
        if let Err(error) = self.store.commit(&self.lease, history.head_version(), manifest).await {
            if !self.was_committed(manifest).await? {
                return Err(error);
            }
            tracing::debug!("the commit succeeded, although it returned an error: {error}");
        }
        history.push(manifest.clone());
        Ok(())
    }

    /// Returns true if the store has `manifest`. It retries for a while if the store fails.
    async fn was_committed(&self, manifest: &Manifest) -> Result<bool> {
        let version = manifest.version;
        let deadline = Instant::now() + COMMIT_CHECK_TIMEOUT;
        let mut backoff = Backoff::up_to(MAX_COMMIT_CHECK_DELAY);
        loop {
            match self.release_and_read_manifest(version).await {
                // The id is not enough, because a commit may only add a snapshot to its version.
                Ok(stored) => return Ok(stored.as_ref() == Some(manifest)),
                Err(_) if Instant::now() < deadline => sleep(backoff.next_wait()).await,
                Err(error) => {
                    return Err(Error::Unavailable(format!(
                        "version {version} may or may not have been published; check with `status`. {error}"
                    )));
                }
            }
        }
    }

    /// Returns the stored manifest of `version`. It releases the lease first, so that a commit
    /// that is still on its way to the store cannot succeed after the read.
    async fn release_and_read_manifest(&self, version: Version) -> Result<Option<Manifest>> {
        self.store.release(&self.lease).await?;
        let history = History::read(&*self.store, &self.lease.dataset, version).await?;
        Ok(history.get(version).cloned())
    }

    /// Replaces the [held](snapsync_common::store::held) collection.
    pub(super) async fn replace_held(&self, table: &PageTable, manifest: Manifest) -> Result<()> {
        self.delete_held().await?;
        let result = self.write_held(table, manifest).await;
        if result.is_err() {
            // If this fails too, the lease's next holder deletes the incomplete collection.
            let _ = self.delete_held().await;
        }
        result
    }

    async fn write_held(&self, table: &PageTable, manifest: Manifest) -> Result<()> {
        let mut segments = pin!(snapshot::write(table, Version(0)));
        let mut stats = SegmentStats::default();
        while let Some(segment) = segments.try_next().await? {
            stats.add(&segment);
            self.store.put_held(&self.lease, stats.segments, &segment).await?;
        }
        let manifest = archive::encode_manifest(&Manifest { snapshot: Some(stats), ..manifest })?;
        self.store.put_held(&self.lease, HELD_MANIFEST_INDEX, &manifest).await
    }

    pub(super) async fn delete_held(&self) -> Result<()> {
        self.store.delete_held(&self.lease).await
    }

    pub(super) async fn trim(&self, bounds: TrimBounds) -> Result<()> {
        self.store.trim(&self.lease, bounds).await
    }
}

#[cfg(test)]
mod tests {
    use snapsync_common::{Services, store::EmbeddedStore};

    use super::*;

    #[tokio::test]
    async fn a_failed_commit_that_adds_a_snapshot_is_not_taken_for_the_earlier_commit() {
        let context = PublishContext::new(Services::new(Arc::new(EmbeddedStore::default())));
        let lease = LeaseGuard::force_acquire(&context, &"items".parse().unwrap()).await.unwrap();
        let mut history = History::default();
        let head = Manifest { version: Version(1), ..Manifest::default() };
        lease.commit(&mut history, &head).await.unwrap();

        let never_written = SegmentStats { segments: 1, bytes: 1 };
        let with_snapshot = Manifest { snapshot: Some(never_written), ..head.clone() };
        assert!(matches!(lease.commit(&mut history, &with_snapshot).await, Err(Error::Corrupt(_))));
        assert_eq!(history.manifests(), [head]);
    }
}
