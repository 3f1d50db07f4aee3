//! Submits an operator's request to a stream, and waits until the stream's leader has completed it.

use std::time::Duration;

use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Error,
    config::{Name, StreamConfig},
    context::StreamContext,
    engine::{MAX_FAILURE_DURATION, Role, StreamTask, run_stream},
    error::Result,
    state::{
        AdminRequest, LastLeader, Receipt, RefreshScope, StreamStatus, StreamStatuses, StreamStore,
    },
};

/// How often a command checks whether its request is complete.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A receipt is removed by the first request that comes this long after it.
const RECEIPT_LIFETIME: Duration = Duration::from_secs(600);

impl AdminRequest {
    /// Stores the request, and waits until it is complete. If the store loses the request, it is
    /// stored again.
    ///
    /// If no process leads the stream, this process leads it until the request is complete.
    /// `statuses` shows the stream's status meanwhile.
    pub async fn submit_and_wait(
        self,
        context: &StreamContext,
        stream: &Name,
        config: &StreamConfig,
        statuses: &StreamStatuses,
    ) -> Result<()> {
        let mut config = config.clone();
        if let Self::Refresh { route, scope } = &self {
            config.routes.retain(|name, _| name == route);
            check_refresh(&config, scope)?;
        }
        let stream_store = StreamStore::for_stream(context, stream);
        let id = fastrand::u64(1..);
        remove_old_receipts(context, &stream_store).await?;
        let submit = || stream_store.write(None, [(id.to_string(), Some(self.clone()))]);
        submit().await?;

        let stop = CancellationToken::new();
        let wait = async {
            let _stop_guard = stop.drop_guard_ref();
            loop {
                wait_for_removal(context, stream, &config, id, statuses).await?;
                if is_completed(&stream_store, id).await? {
                    return Ok(());
                }
                tracing::warn!("Redis has lost the request, so it is sent again");
                submit().await?;
            }
        };
        let one_shot = StreamTask {
            statuses: statuses.clone(),
            ..StreamTask::new(context, stream.clone(), Role::OneShot(id))
        };
        let configs = watch::Sender::new(config.clone());
        tokio::try_join!(wait, run_stream(&one_shot, configs.subscribe(), &stop))?;
        Ok(())
    }
}

async fn remove_old_receipts(context: &StreamContext, stream_store: &StreamStore) -> Result<()> {
    let mut receipts = stream_store.read::<Receipt>().await?;
    receipts.retain(|_, receipt| context.clock.now().since(receipt.time) > RECEIPT_LIFETIME);
    let removals = receipts.into_keys().map(|id| (id, None));
    Ok(stream_store.write::<Receipt>(None, removals).await?)
}

/// Returns true if a request that has left the store was completed, and false if it was lost.
async fn is_completed(stream_store: &StreamStore, request_id: u64) -> Result<bool> {
    if stream_store.read::<Receipt>().await?.contains_key(&request_id.to_string()) {
        return Ok(true);
    }
    let last_leaders = stream_store.read::<LastLeader>().await?;
    Ok(last_leaders.values().any(|leader| !leader.writes_receipts))
}

/// Waits until the request is no longer in the store.
///
/// It fails if the leader cannot deliver for longer than [`MAX_FAILURE_DURATION`].
async fn wait_for_removal(
    context: &StreamContext,
    stream: &Name,
    config: &StreamConfig,
    request_id: u64,
    statuses: &StreamStatuses,
) -> Result<()> {
    let stream_store = StreamStore::for_stream(context, stream);
    let request_id = request_id.to_string();
    let mut last_healthy_at = Instant::now();
    while stream_store.read::<AdminRequest>().await?.contains_key(&request_id) {
        let status = statuses.follow_leader(context, stream).await?;
        match status.and_then(|status| delivery_problem(&status, config)) {
            None => last_healthy_at = Instant::now(),
            Some(cause) if last_healthy_at.elapsed() > MAX_FAILURE_DURATION => {
                return Err(Error::Unavailable(format!(
                    "the stream has the request, and cannot carry it out yet: {cause}"
                )));
            }
            Some(_) => {}
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Returns the reason why the leader with `status` cannot deliver on one of the routes of `config`.
pub(crate) fn delivery_problem(status: &StreamStatus, config: &StreamConfig) -> Option<String> {
    config.routes.keys().find_map(|name| match status.routes.get(name) {
        Some(route) => route.error.clone().or(status.error.clone()),
        None => Some(format!("its config file has no route {name}")),
    })
}

/// Fails if a route of `config` lacks a setting that a refresh of `scope` needs.
fn check_refresh(config: &StreamConfig, scope: &RefreshScope) -> Result<()> {
    for route in config.routes.values() {
        if matches!(scope, RefreshScope::Tenants(_)) && route.tenant_column.is_none() {
            return Err(Error::Setup("the route has no `tenant`".into()));
        }
        let can_fetch_keys = matches!(scope, RefreshScope::Keys(_)) && route.fetch.is_some();
        let needs_origin = route.target.stores_rows() && !can_fetch_keys;
        if needs_origin && config.source.origin.is_none() {
            let message = "a refresh needs `origin`: a database to read rows from";
            return Err(Error::Setup(message.into()));
        }
    }
    Ok(())
}
