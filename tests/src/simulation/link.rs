//! One process's way to the store and to the nodes.

use std::{future::pending, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use reqwest::Url;
use snapsync_common::{
    DatasetName, Error, Result,
    format::{Report, Segment},
    load::peers::Peers,
    store::Lease,
};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::referee::Referee;
use crate::harness::{Call, Interceptor};

/// Clones share it.
#[derive(Clone, Debug)]
pub(super) struct Link {
    pub(super) name: String,
    pub(super) referee: Arc<Referee>,
    /// Ends the process at once.
    pub(super) crash: CancellationToken,
    pub(super) state: Arc<Mutex<LinkState>>,
}

#[derive(Debug)]
pub(super) struct LinkState {
    pub(super) weather: Weather,
    /// When the weather last changed.
    pub(super) since: Instant,
    /// How far the process's wall clock is off, in milliseconds.
    pub(super) clock_error: i64,
    /// When it last asked for the lease.
    pub(super) leased: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Weather {
    Fair,
    /// Any call may be lost or held up, or be the process's last.
    Stormy,
    /// Calls take so long that publishes overtake a load.
    Slow,
    /// It cannot subscribe, and its notices are lost.
    Deaf,
    Cut,
}

impl Link {
    pub(super) fn new(name: &str, referee: &Arc<Referee>) -> Self {
        let now = Instant::now();
        let state = LinkState { weather: Weather::Fair, since: now, clock_error: 0, leased: now };
        let (referee, crash) = (referee.clone(), CancellationToken::new());
        Self { name: name.into(), referee, crash, state: Arc::new(state.into()) }
    }

    pub(super) fn weather(&self) -> Weather {
        self.state.lock().weather
    }

    pub(super) fn set_weather(&self, weather: Weather) {
        let mut state = self.state.lock();
        if state.weather != weather {
            (state.weather, state.since) = (weather, Instant::now());
        }
    }

    /// The way of a request, or of its reply.
    async fn travel(&self, kind: Call<'_>) -> Result<()> {
        let lost = Err(Error::Unavailable("lost".into()));
        let millis = match (self.weather(), kind, fastrand::u8(..100)) {
            (Weather::Cut, ..) | (Weather::Deaf, Call::Notify | Call::Subscribe, _) => return lost,
            (Weather::Stormy, _, 0..8) | (Weather::Stormy, Call::Commit(_), 8..30) => return lost,
            (Weather::Stormy, _, 98) => {
                self.referee.note(format_args!("{} crashes", self.name));
                self.crash.cancel();
                return pending().await;
            }
            (Weather::Stormy, _, 99) => Lease::TTL.as_millis() as u64 + 500,
            (Weather::Slow, ..) => fastrand::u64(50..600),
            _ => fastrand::u64(..3),
        };
        if millis > 0 {
            sleep(Duration::from_millis(millis)).await;
        }
        Ok(())
    }

    async fn reach(&self, address: &Url) -> Result<snapsync_node::Node> {
        self.travel(Call::Other).await?;
        let node = self.referee.reachable_node(address.host_str().unwrap());
        node.ok_or(Error::Unavailable("no answer".into()))
    }
}

impl Interceptor for Link {
    async fn around<T: Send>(
        &self,
        kind: Call<'_>,
        call: impl Future<Output = Result<T>> + Send,
    ) -> Result<T> {
        if let Call::Acquire = kind {
            self.state.lock().leased = Instant::now();
        }
        self.travel(kind).await?;
        let reply = call.await;
        if let (Call::Commit(manifest), Ok(_)) = (kind, &reply) {
            self.referee.committed(self, manifest);
        }
        self.referee.inspect_nodes();
        self.travel(kind).await?;
        reply
    }
}

#[async_trait]
impl Peers for Link {
    async fn notify(&self, node: &Url) -> Result<()> {
        self.reach(node).await.map(drop)
    }

    async fn reports(&self, name: &Url) -> Vec<Result<Report>> {
        vec![self.reach(name).await.map(|node| node.report())]
    }

    async fn archive(
        &self,
        node: &Url,
        dataset: &DatasetName,
    ) -> Result<BoxStream<'static, Result<Segment>>> {
        let copy = self.reach(node).await?.copy(dataset.as_str());
        let cut_at =
            if self.weather() == Weather::Stormy { fastrand::usize(..6) } else { usize::MAX };
        Ok(copy.ok_or(Error::Unavailable("not held".into()))?.take(cut_at).boxed())
    }
}
