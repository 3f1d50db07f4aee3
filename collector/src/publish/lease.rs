//! The time for which a publisher holds a dataset's lease, and the writes that it may then make.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::{Stream, TryStreamExt};
use parking_lot::Mutex;
use snapsync_common::{
    DatasetName, Error, History, Result, Table, Version,
    format::{Manifest, Run, Segment, archive, snapshot},
    runtime::Backoff,
    store::{Lease, Retained, Store},
};
use tokio::time::{Instant, sleep, sleep_until};

use super::Context;

/// How long to keep asking whether a commit landed, when its reply was lost.
const INQUIRY: Duration = Duration::from_secs(15);

/// A held lease. [`release`](Self::release) it, or others wait until it expires.
#[derive(Debug)]
pub struct Tenure {
    store: Arc<dyn Store>,
    lease: Lease,
    /// From when no one else can have published.
    pub(super) began: Instant,
    renewed: Mutex<Instant>,
}

impl Tenure {
    /// Takes the dataset's lease, unless another publisher has it.
    pub async fn acquire(context: &Context, dataset: &DatasetName) -> Result<Option<Self>> {
        let lease = Lease::new(dataset.clone());
        Ok(context.store.acquire(&lease).await?.then(|| Self::begin(context, lease)))
    }

    /// Takes the dataset's lease at once. A publisher that had it gives up, and writes nothing more.
    pub async fn seize(context: &Context, dataset: &DatasetName) -> Result<Self> {
        let lease = Lease::new(dataset.clone());
        context.store.seize(&lease).await.map(|()| Self::begin(context, lease))
    }

    fn begin(context: &Context, lease: Lease) -> Self {
        let began = Instant::now();
        Self { store: context.store.clone(), lease, began, renewed: Mutex::new(began) }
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
                () = self.renew_until_lost() => Err(Error::Superseded.into()),
            }
        }
    }

    pub(super) async fn renew(&self) -> Result<()> {
        *self.renewed.lock() = Instant::now();
        self.store.renew(&self.lease).await
    }

    async fn renew_until_lost(&self) {
        loop {
            let due = *self.renewed.lock() + Lease::TIME / 4;
            sleep_until(due).await;
            // An outage may end before the lease does, so only a refusal counts.
            if self.renew().await == Err(Error::Superseded) {
                return;
            }
        }
    }

    /// Writes the segments of one run.
    pub(super) async fn put(&self, segments: impl Stream<Item = Result<Segment>>) -> Result<Run> {
        let (mut segments, mut run) = (pin!(segments), Run::default());
        while let Some(segment) = segments.try_next().await? {
            self.store.put(&self.lease, &segment).await?;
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
                    return Ok(found.as_ref().map(Manifest::stamp) == Some(manifest.stamp()));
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
    pub(super) async fn put_held(&self, table: &Table, manifest: Manifest) -> Result<()> {
        self.drop_held().await?;
        let written = async {
            let (mut segments, mut run) =
                (pin!(snapshot::write(table, Version(0))), Run::default());
            while let Some(segment) = segments.try_next().await? {
                run.add(&segment);
                self.store.put_held(&self.lease, run.segments, &segment).await?;
            }
            let manifest = archive::seal(&Manifest { snapshot: Some(run), ..manifest })?;
            self.store.put_held(&self.lease, 0, &manifest).await
        };
        let written = written.await;
        if written.is_err() {
            let _next_holder_will = self.drop_held().await;
        }
        written
    }

    pub(super) async fn drop_held(&self) -> Result<()> {
        self.store.drop_held(&self.lease).await
    }

    pub(super) async fn trim(&self, retained: Retained) -> Result<()> {
        self.store.trim(&self.lease, retained).await
    }
}
