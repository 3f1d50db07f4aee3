//! The time for which a publisher holds a dataset's lease, and the writes that it may then make.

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

/// How long to keep asking whether a commit landed, when its reply was lost.
const INQUIRY: Duration = Duration::from_secs(15);

/// A held lease. [`release`](Self::release) it, or others wait until it expires.
#[derive(Debug)]
pub struct LeaseGuard {
    store: Arc<dyn VersionStore>,
    lease: Lease,
    /// From when no one else can have published.
    pub(super) began: Instant,
    renewer: LeaseRenewer,
}

impl LeaseGuard {
    /// Takes the dataset's lease, unless another publisher has it.
    pub async fn acquire(context: &PublishContext, dataset: &DatasetName) -> Result<Option<Self>> {
        let lease = Lease::new(dataset.clone());
        Ok(context.store.acquire(&lease).await?.then(|| Self::begin(context, lease)))
    }

    /// Takes the dataset's lease at once. A publisher that had it gives up, and writes nothing more.
    pub async fn force_acquire(context: &PublishContext, dataset: &DatasetName) -> Result<Self> {
        let lease = Lease::new(dataset.clone());
        context.store.force_acquire(&lease).await.map(|()| Self::begin(context, lease))
    }

    fn begin(context: &PublishContext, lease: Lease) -> Self {
        let began = Instant::now();
        let renewer = LeaseRenewer::new(context.store.clone(), lease.clone(), Lease::TTL / 4);
        Self { store: context.store.clone(), lease, began, renewer }
    }

    /// Gives the lease up. If the store cannot be told, the lease expires by itself.
    pub async fn release(&self) {
        let _expires_anyway = self.store.release(&self.lease).await;
    }

    /// Runs `work` while renewing the lease, and abandons it if the lease is lost.
    pub(super) fn hold<T, E: From<Error>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> impl Future<Output = Result<T, E>> {
        // Boxed, because holds nest, and each level would copy a large future onto the stack.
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

    /// Writes the segments of one run.
    pub(super) async fn put(
        &self,
        segments: impl Stream<Item = Result<Segment>>,
    ) -> Result<SegmentStats> {
        let (mut segments, mut run) = (pin!(segments), SegmentStats::default());
        while let Some(segment) = segments.try_next().await? {
            self.store.put_segment(&self.lease, &segment).await?;
            run.add(&segment);
        }
        Ok(run)
    }

    /// Commits `manifest` on top of `history`, and finds out the truth if the reply is lost.
    pub(super) async fn commit(&self, history: &mut History, manifest: &Manifest) -> Result<()> {
        match self.store.commit(&self.lease, history.head_version(), manifest).await {
            Ok(()) => {}
            Err(error) if self.has_landed(manifest).await? => {
                tracing::debug!("committed despite: {error}")
            }
            Err(error) => return Err(error),
        }
        history.push(manifest.clone());
        Ok(())
    }

    /// Gives up the lease first, so that a commit which is still on its way can no longer land.
    async fn has_landed(&self, manifest: &Manifest) -> Result<bool> {
        let (deadline, mut backoff) =
            (Instant::now() + INQUIRY, Backoff::up_to(Duration::from_secs(1)));
        loop {
            match self.release_and_find(manifest.version).await {
                Ok(found) => {
                    return Ok(found.as_ref().map(Manifest::id) == Some(manifest.id()));
                }
                Err(_) if Instant::now() < deadline => sleep(backoff.next_wait()).await,
                Err(error) => {
                    let version = manifest.version;
                    return Err(Error::Unavailable(format!(
                        "version {version} may or may not have been published; check with `status`. {error}"
                    )));
                }
            }
        }
    }

    async fn release_and_find(&self, version: Version) -> Result<Option<Manifest>> {
        self.store.release(&self.lease).await?;
        Ok(History::read(&*self.store, &self.lease.dataset, version).await?.get(version).cloned())
    }

    /// Replaces the [held](snapsync_common::store::held) collection.
    pub(super) async fn put_held(&self, table: &PageTable, manifest: Manifest) -> Result<()> {
        self.drop_held().await?;
        let written = async {
            let (mut segments, mut run) =
                (pin!(snapshot::write(table, Version(0))), SegmentStats::default());
            while let Some(segment) = segments.try_next().await? {
                run.add(&segment);
                self.store.put_held(&self.lease, run.segments, &segment).await?;
            }
            let manifest = archive::encode_manifest(&Manifest { snapshot: Some(run), ..manifest })?;
            self.store.put_held(&self.lease, 0, &manifest).await
        };
        let written = written.await;
        if written.is_err() {
            let _next_holder_will = self.drop_held().await;
        }
        written
    }

    pub(super) async fn drop_held(&self) -> Result<()> {
        self.store.delete_held(&self.lease).await
    }

    pub(super) async fn trim(&self, retained: TrimBounds) -> Result<()> {
        self.store.trim(&self.lease, retained).await
    }
}
