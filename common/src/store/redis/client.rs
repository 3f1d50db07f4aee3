//! A Redis client that detects dead connections and reconnects.
//!
//! The `redis` crate cannot do this for us. Its connection manager does not reconnect after a
//! timeout or after `READONLY`, and asks Sentinel only once. Its `PubSub` never reconnects.

use std::{fmt, io, time::Duration};

use futures_util::{Stream, StreamExt};
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, ScriptInvocation};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    adaptive_timeout::{AdaptiveTimeout, BASE_TIMEOUT},
    connect::Connection,
    url::{Address, RedisUrl, Topology},
};
use crate::{Error, Result, runtime::Backoff};

/// How often a subscription is pinged.
const PING_INTERVAL: Duration = Duration::from_secs(2);
/// How often Sentinel is asked whether the master has moved.
const MASTER_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long Sentinel may take to answer that. It is short, because all calls wait meanwhile.
const MASTER_CHECK_TIMEOUT: Duration = Duration::from_millis(500);
/// The longest wait between attempts to connect.
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// How often a write that a replica has refused is tried on a new connection.
const MASTER_SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// A Redis client. It connects on first use, and reconnects whenever that is necessary.
pub struct RedisClient {
    pub(super) url: RedisUrl,
    pub(super) timeout: AdaptiveTimeout,
    state: Mutex<ClientState>,
    /// The number of connections that have been closed. Subscriptions end when it changes.
    generation: watch::Sender<u64>,
    /// When a refused write was last tried on a new connection. It is locked during that attempt.
    last_master_search: Mutex<Option<Instant>>,
}

struct ClientState {
    session: Option<OpenConnection>,
    last_failure: Option<ConnectFailure>,
    backoff: Backoff,
    /// Whether the start of an outage has been logged, and its end has not.
    is_down: bool,
}

/// An open connection, and what is needed to decide whether to replace it.
#[derive(Clone)]
struct OpenConnection {
    connection: Connection,
    generation: u64,
    /// The master that Sentinel named, or `None` if Sentinel is not used.
    master: Option<Address>,
    master_checked: Instant,
}

/// Until `retry_at`, calls fail with `error` and do not try to connect.
struct ConnectFailure {
    error: Error,
    retry_at: Instant,
}

impl RedisClient {
    /// Creates a client. It does not connect yet.
    pub fn new(url: RedisUrl) -> Self {
        let state = ClientState {
            session: None,
            last_failure: None,
            backoff: Backoff::up_to(MAX_RECONNECT_DELAY),
            is_down: false,
        };
        Self {
            url,
            timeout: AdaptiveTimeout::default(),
            state: Mutex::new(state),
            generation: watch::Sender::new(0),
            last_master_search: Mutex::new(None),
        }
    }

    /// Returns true for a Redis Cluster, in which one script can use the keys of only one slot.
    pub fn is_cluster(&self) -> bool {
        self.url.topology == Topology::Cluster
    }

    /// Runs a command, which must be safe to repeat.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.call(|mut connection| async move { command.query_async(&mut connection).await }).await
    }

    /// Runs a script, which must be safe to repeat.
    pub(super) async fn invoke<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<T> {
        self.call(|mut connection| async move { script.invoke_async(&mut connection).await }).await
    }

    /// Returns the messages on `channel`. The stream ends when the connection is closed, stops
    /// answering, or is replaced.
    pub(super) async fn subscribe(
        &self,
        channel: &str,
    ) -> Result<impl Stream<Item = String> + use<>> {
        let session = self.session().await?;
        let subscribed = with_timeout(BASE_TIMEOUT, async {
            let mut pubsub = self.url.connect_pubsub(session.master.as_ref()).await?;
            pubsub.subscribe(channel).await?;
            Ok(pubsub.split())
        });
        let (mut sink, messages) = subscribed.await.map_err(|error| self.convert_error(&error))?;
        let mut generation = self.generation.subscribe();
        let ended = async move {
            let ping_failed = async {
                while with_timeout(BASE_TIMEOUT, sink.ping::<redis::Value>()).await.is_ok() {
                    sleep(PING_INTERVAL).await;
                }
            };
            tokio::select! {
                () = ping_failed => {}
                _ = generation.wait_for(|generation| *generation != session.generation) => {}
            }
        };
        let to_text =
            |message: redis::Msg| String::from_utf8_lossy(message.get_payload_bytes()).into_owned();
        Ok(messages.map(to_text).take_until(ended))
    }

    /// Runs `request` with a timeout, and closes the connection if it turns out to be unusable.
    ///
    /// Unless it timed out, the request is then tried once more. That is because a connection which
    /// Redis closed while it was idle fails only when it is next used.
    pub(super) async fn call<T, F>(&self, request: impl Fn(Connection) -> F) -> Result<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let mut is_retry = false;
        loop {
            let session = self.session().await?;
            let error =
                match with_timeout(self.timeout.current(), request(session.connection)).await {
                    Ok(reply) => return Ok(reply),
                    Err(error) => error,
                };
            if is_read_only(&error) {
                return self.search_for_master(request, session.generation).await;
            }
            if !needs_new_connection(&error) {
                return Err(self.convert_error(&error));
            }
            let mut state = self.state.lock().await;
            // Another call may have closed this connection already.
            if *self.generation.borrow() == session.generation {
                if error.is_timeout() {
                    self.timeout.record_timeout();
                }
                self.close(&mut state);
            }
            if is_retry || error.is_timeout() {
                return Err(self.record_outage(&mut state, &error));
            }
            is_retry = true;
        }
    }

    /// Repeats a write that a replica has refused on the connection of `generation`.
    ///
    /// After a failover, the same address may lead to the new master, so a new connection is tried.
    /// The old one stays unless that helps, because a replica still serves reads and notices.
    async fn search_for_master<T, F>(
        &self,
        request: impl Fn(Connection) -> F,
        generation: u64,
    ) -> Result<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let mut last_search = self.last_master_search.lock().await;
        let is_replaced = *self.generation.borrow() != generation;
        let mut session = if is_replaced {
            self.session().await?
        } else if last_search.is_some_and(|time| time.elapsed() < MASTER_SEARCH_INTERVAL) {
            return Err(Error::ReadOnly(self.url.to_string()));
        } else {
            *last_search = Some(Instant::now());
            let connected = with_timeout(BASE_TIMEOUT, self.connect()).await;
            connected.map_err(|error| self.convert_error(&error))?
        };

        let reply = with_timeout(self.timeout.current(), request(session.connection.clone())).await;
        if reply.is_ok() && !is_replaced {
            let mut state = self.state.lock().await;
            self.close(&mut state);
            session.generation = *self.generation.borrow();
            state.session = Some(session);
        }
        reply.map_err(|error| self.convert_error(&error))
    }

    /// Returns the current session. It connects first if there is none, or if the master has moved.
    async fn session(&self) -> Result<OpenConnection> {
        let mut state = self.state.lock().await;
        if let Some(session) = &mut state.session {
            if !self.has_master_moved(session).await {
                return Ok(session.clone());
            }
            self.close(&mut state);
        }
        if let Some(failure) = &state.last_failure
            && Instant::now() < failure.retry_at
        {
            return Err(failure.error.clone());
        }
        match with_timeout(BASE_TIMEOUT, self.connect()).await {
            Ok(session) => {
                if state.is_down {
                    state.is_down = false;
                    tracing::info!(target: "snapsync::redis", "Redis at {} is back", self.url);
                }
                state.backoff.reset();
                state.session = Some(session.clone());
                Ok(session)
            }
            Err(error) => Err(self.record_outage(&mut state, &error)),
        }
    }

    async fn connect(&self) -> RedisResult<OpenConnection> {
        let master = self.url.find_master().await?;
        let mut connection = self.url.connect(master.as_ref()).await?;
        // Being connected is not enough. A frozen Redis still accepts connections, and one that is
        // loading its data refuses commands.
        if let Connection::Single(connection) = &mut connection {
            redis::cmd("PING").exec_async(connection).await?;
        }
        let generation = *self.generation.borrow();
        Ok(OpenConnection { connection, generation, master, master_checked: Instant::now() })
    }

    /// Asks Sentinel whether the master has moved, unless it was asked recently.
    ///
    /// A master that is cut off from its Sentinels keeps answering after a failover, so only the
    /// Sentinels can tell.
    async fn has_master_moved(&self, session: &mut OpenConnection) -> bool {
        if session.master.is_none() || session.master_checked.elapsed() < MASTER_CHECK_INTERVAL {
            return false;
        }
        let current = with_timeout(MASTER_CHECK_TIMEOUT, self.url.find_master()).await;
        session.master_checked = Instant::now();
        current.is_ok_and(|current| current != session.master)
    }

    fn close(&self, state: &mut ClientState) {
        state.session = None;
        self.generation.send_modify(|generation| *generation += 1);
    }

    /// Delays the next attempt to connect, and returns the error for the caller.
    ///
    /// An outage is logged only once, however long it lasts.
    fn record_outage(&self, state: &mut ClientState, cause: &RedisError) -> Error {
        let error = self.convert_error(cause);
        if state.session.is_none() {
            let retry_at = Instant::now() + state.backoff.next_wait();
            state.last_failure = Some(ConnectFailure { error: error.clone(), retry_at });
            if !state.is_down {
                state.is_down = true;
                tracing::warn!(target: "snapsync::redis", "{error}");
            }
        }
        error
    }

    fn convert_error(&self, error: &RedisError) -> Error {
        match error.code() {
            Some("OOM") => Error::OutOfMemory,
            _ if is_read_only(error) => Error::ReadOnly(self.url.to_string()),
            _ => Error::Unavailable(format!("Redis at {}: {error}", self.url)),
        }
    }
}

fn is_read_only(error: &RedisError) -> bool {
    error.code() == Some("READONLY")
}

fn needs_new_connection(error: &RedisError) -> bool {
    error.is_io_error()
        || error.is_unrecoverable_error()
        || matches!(error.code(), Some("MASTERDOWN" | "LOADING" | "NOAUTH" | "CLUSTERDOWN"))
}

async fn with_timeout<T>(
    limit: Duration,
    call: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"));
    timeout(limit, call).await.map_err(timed_out)?
}

impl fmt::Debug for RedisClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisClient").field(&self.url).finish()
    }
}
