//! A Redis client that detects dead connections and reconnects.
//!
//! The `redis` crate cannot do this for us. Its connection manager does not reconnect after a
//! timeout or after `READONLY`, and asks Sentinel only once. Its `PubSub` never reconnects.

use std::{fmt, io, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, ScriptInvocation};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    adaptive_timeout::{AdaptiveTimeout, BASE_TIMEOUT},
    connect::Connection,
    url::{Address, RedisUrl},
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
/// The `COUNT` argument of `SCAN`.
const SCAN_COUNT: usize = 1000;

/// A Redis client. It connects on first use, and reconnects whenever that is necessary.
pub struct RedisClient {
    url: RedisUrl,
    pub(super) timeout: AdaptiveTimeout,
    state: Mutex<ClientState>,
    /// The number of connections that have been closed. Subscriptions end when it changes.
    generation: watch::Sender<u64>,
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

/// A scan in progress.
struct KeyScan {
    pattern: String,
    /// One cursor for each master that is not finished yet.
    cursors: Vec<ScanCursor>,
}

struct ScanCursor {
    master: Option<Address>,
    position: u64,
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
        }
    }

    /// Runs a command, which must be safe to repeat.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.call(|mut connection| async move { command.query_async(&mut connection).await }).await
    }

    /// Returns the keys that match `pattern` on all masters, in small batches.
    pub fn scan(&self, pattern: String) -> impl Stream<Item = Result<Vec<Vec<u8>>>> + '_ {
        let scan_masters = move |masters: Vec<Option<Address>>| {
            let cursors = masters.into_iter().map(|master| ScanCursor { master, position: 0 });
            let scan = KeyScan { pattern: pattern.clone(), cursors: cursors.collect() };
            stream::try_unfold(scan, move |scan| self.continue_scan(scan))
        };
        stream::once(self.call(Connection::masters)).map_ok(scan_masters).try_flatten()
    }

    /// Returns the next batch of keys and the rest of the scan, or `None` if the scan is finished.
    async fn continue_scan(&self, mut scan: KeyScan) -> Result<Option<(Vec<Vec<u8>>, KeyScan)>> {
        let Some(ScanCursor { master, position }) = scan.cursors.pop() else { return Ok(None) };
        let mut command = redis::cmd("SCAN");
        command.arg((position, "MATCH", &scan.pattern, "COUNT", SCAN_COUNT));
        let (position, keys) =
            self.call(|connection| connection.query_at(master.clone(), command.clone())).await?;
        if position != 0 {
            scan.cursors.push(ScanCursor { master, position });
        }
        Ok(Some((keys, scan)))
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
    async fn call<T, F>(&self, request: impl Fn(Connection) -> F) -> Result<T>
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
            _ => Error::Unavailable(format!("Redis at {}: {error}", self.url)),
        }
    }
}

fn needs_new_connection(error: &RedisError) -> bool {
    error.is_io_error()
        || error.is_unrecoverable_error()
        || matches!(
            error.code(),
            Some("READONLY" | "MASTERDOWN" | "LOADING" | "NOAUTH" | "CLUSTERDOWN")
        )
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
