//! Competes for a stream's lease, and runs the leader's loop whenever this process has it.

use std::time::Duration;

use snapsync_common::{
    runtime::Backoff,
    store::{Lease, LeaseRenewer},
};
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Role, StreamTask, leader::LeaderLoop, shutdown::ExitReason, startup, status};
use crate::{
    Error,
    config::StreamConfig,
    error::Result,
    state::{StreamState, StreamStore},
};

/// The longest wait between two attempts to lead.
const MAX_RETRY_WAIT: Duration = Duration::from_secs(1);
/// How often the lease is renewed during the startup. Afterwards the checkpointer renews it.
const STARTUP_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// Leads one stream whenever no other process does, until `stop` is cancelled or the stream ends.
pub(crate) async fn run_stream(
    task: &StreamTask,
    configs: watch::Receiver<StreamConfig>,
    stop: &CancellationToken,
) -> Result<()> {
    let span = tracing::info_span!("stream", name = %task.name);
    Box::pin(election_loop(task, configs, stop)).instrument(span).await
}

async fn election_loop(
    task: &StreamTask,
    mut configs: watch::Receiver<StreamConfig>,
    stop: &CancellationToken,
) -> Result<()> {
    let stream_store = StreamStore::for_stream(&task.context, &task.name);
    let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
    let mut last_message = String::new();
    while !stop.is_cancelled() {
        let config = configs.borrow_and_update().clone();
        let is_finite = task.is_finite(&config);
        let error = match try_to_lead(task, config, &stream_store, &mut configs, stop).await {
            Ok(Some(ExitReason::Stopped)) => return Ok(()),
            Ok(Some(ExitReason::Interrupted)) => continue,
            Ok(None) => None,
            Err(error) if is_finite || matches!(error, Error::Setup(_)) => {
                status::show_not_leading(task, StreamState::Stopped, Some(error.to_string()));
                return Err(error);
            }
            Err(error) => Some(error.to_string()),
        };
        if task.role == Role::Leader {
            log_if_changed(error.as_deref(), &mut last_message);
        }
        let state = if error.is_some() { StreamState::Stopped } else { StreamState::Standby };
        status::show_not_leading(task, state, error);
        stop.run_until_cancelled(sleep(backoff.next_wait())).await;
    }
    Ok(())
}

/// Acquires the lease, leads the stream, and releases the lease.
///
/// Returns `None` if another process has the lease.
async fn try_to_lead(
    task: &StreamTask,
    config: StreamConfig,
    stream_store: &StreamStore,
    configs: &mut watch::Receiver<StreamConfig>,
    stop: &CancellationToken,
) -> Result<Option<ExitReason>> {
    let lease = stream_store.lease();
    if !stream_store.store.acquire(&lease).await? {
        return Ok(None);
    }
    let start = start_while_renewing(task, config, stream_store, &lease);
    let result = match stop.run_until_cancelled(start).await {
        Some(Ok(leader)) => leader.run(configs, stop).await,
        Some(Err(error)) => {
            status::save_startup_failure(task, &error).await;
            Err(error)
        }
        None => Ok(ExitReason::Stopped),
    };
    // If the release fails, the lease expires by itself.
    let _ = stream_store.store.release(&lease).await;
    result.map(Some)
}

/// Runs the startup, and renews the lease meanwhile.
async fn start_while_renewing(
    task: &StreamTask,
    config: StreamConfig,
    stream_store: &StreamStore,
    lease: &Lease,
) -> Result<LeaderLoop> {
    let store = stream_store.store.clone();
    let renewer = LeaseRenewer::new(store, lease.clone(), STARTUP_RENEWAL_INTERVAL);
    tokio::select! {
        biased;
        leader = startup::start(task, config, stream_store, lease) => leader,
        () = renewer.renew_until_lost() => Err(Error::Unavailable("the lease was lost".into())),
    }
}

/// Logs why this process does not lead, unless the reason is the same as last time.
fn log_if_changed(error: Option<&str>, last_message: &mut String) {
    let message = match error {
        Some(error) => format!("cannot start yet: {error}"),
        None => "standing by, since another process has the lease".to_owned(),
    };
    if message == *last_message {
        return;
    }
    match error {
        Some(_) => tracing::warn!("{message}"),
        None => tracing::info!("{message}"),
    }
    *last_message = message;
}
