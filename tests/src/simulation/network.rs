//! Carries one process's calls to the store and to nodes, and delays or loses some of them.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use reqwest::Url;
use snapsync_common::{
    DatasetName, Error, Result,
    format::{Report, Segment},
    load::peers::Peers,
    store::Lease,
};
use snapsync_node::Node;
use tokio::time::{sleep, timeout};

use super::{checker::InvariantChecker, process::SimulatedProcess};
use crate::harness::{Interceptor, StoreCall};

/// A delay that is long enough for a lease to expire.
const LEASE_EXPIRY_DELAY_MS: u64 = Lease::TTL.as_millis() as u64 + 500;

/// How long a follower waits for an answer, as it does over HTTP.
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// How well the network works for one process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum NetworkCondition {
    Healthy,
    /// Any call may be lost, be delayed until a lease expires, or crash the process.
    Flaky,
    /// Calls take so long that new versions are published while a node still loads an older one.
    Slow,
    /// The process cannot subscribe, and the notices that it sends are lost.
    NoPubSub,
    /// Every call is lost, and other processes cannot reach this one.
    Partitioned,
}

/// The network as one process sees it.
#[derive(Clone, Debug)]
pub(super) struct SimulatedNetwork {
    process: SimulatedProcess,
    checker: Arc<InvariantChecker>,
}

impl SimulatedNetwork {
    pub(super) fn new(process: SimulatedProcess, checker: Arc<InvariantChecker>) -> Self {
        Self { process, checker }
    }

    /// Simulates the transfer of one request or one reply. Fails if that message is lost.
    async fn transmit(&self, kind: StoreCall<'_>) -> Result<()> {
        use NetworkCondition::{Flaky, NoPubSub, Partitioned, Slow};

        let lost = Err(Error::Unavailable("lost".into()));
        // The width of a range below is the chance of that fault, in percent.
        let roll = fastrand::u8(..100);
        let delay_ms = match (self.process.network_condition(), kind, roll) {
            (Partitioned, ..) | (NoPubSub, StoreCall::Notify | StoreCall::Subscribe, _) => {
                return lost;
            }
            (Flaky, _, 0..8) | (Flaky, StoreCall::Commit(_), 8..30) => return lost,
            (Flaky, _, 98) => {
                self.checker.log(format_args!("{} crashes", self.process.name));
                self.process.crash.cancel();
                return pending().await;
            }
            (Flaky, _, 99) => LEASE_EXPIRY_DELAY_MS,
            (Slow, ..) => fastrand::u64(50..600),
            _ => fastrand::u64(..3),
        };
        if delay_ms > 0 {
            sleep(Duration::from_millis(delay_ms)).await;
        }
        Ok(())
    }

    /// Returns the node at `address`, if a request can reach it. The host is the node's name.
    async fn connect(&self, address: &Url) -> Result<Node> {
        self.transmit(StoreCall::Other).await?;
        let node = self.checker.reachable_node(address.host_str().unwrap());
        node.ok_or(Error::Unavailable("no answer".into()))
    }
}

impl Interceptor for SimulatedNetwork {
    async fn around<T: Send>(
        &self,
        kind: StoreCall<'_>,
        call: impl Future<Output = Result<T>> + Send,
    ) -> Result<T> {
        if let StoreCall::Acquire = kind {
            self.process.record_lease_request();
        }
        self.transmit(kind).await?;
        let reply = call.await;
        if let StoreCall::Commit(manifest) = kind
            && reply.is_ok()
        {
            self.checker.check_commit(&self.process, manifest);
        }
        self.checker.check_nodes();
        // The reply can be lost too, although the store has already executed the call.
        self.transmit(kind).await?;
        reply
    }
}

#[async_trait]
impl Peers for SimulatedNetwork {
    async fn notify(&self, address: &Url) -> Result<()> {
        self.connect(address).await?;
        Ok(())
    }

    async fn reports(&self, address: &Url) -> Vec<Result<Report>> {
        let report = self.connect(address).await.map(|node| node.report());
        vec![report]
    }

    async fn archive(
        &self,
        address: &Url,
        dataset: &DatasetName,
    ) -> Result<BoxStream<'static, Result<Segment>>> {
        let archive = self.connect(address).await?.copy(dataset.as_str());
        // On a flaky network, the transfer may end early.
        let max_segments = match self.process.network_condition() {
            NetworkCondition::Flaky => fastrand::usize(..6),
            _ => usize::MAX,
        };
        let segments = archive.ok_or(Error::Unavailable("the node has no version".into()))?;
        Ok(segments.take(max_segments).boxed())
    }

    async fn ask_upstream(&self, address: &Url, request: Vec<u8>) -> Result<Bytes> {
        let node = self.connect(address).await?;
        let answer = timeout(READ_TIMEOUT, node.answer_follower(request)).await;
        let answer = answer.unwrap_or(Err(Error::Unavailable("no answer in time".into())));
        self.checker.check_nodes();
        // The upstream may have crashed while it held the answer back.
        self.connect(address).await?;
        answer
    }
}
