//! A connection that notices silence and mends itself.
//!
//! The `redis` crate's own manager reconnects neither on a timeout nor on READONLY, its `PubSub`
//! never does, and it asks Sentinel only once.

use std::{fmt, io, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use redis::{Cmd, FromRedisValue, RedisError, RedisResult, ScriptInvocation};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    adaptive_timeout::{AdaptiveTimeout, DEADLINE},
    connect::Connection,
    url::{Address, RedisUrl},
};
use crate::{Error, Result, runtime::Backoff};

/// How often a subscription is pinged, and Sentinel is asked whether the master has moved.
const HEARTBEAT: Duration = Duration::from_secs(2);
/// The longest wait between attempts to connect.
const RECONNECT: Duration = Duration::from_secs(1);

/// A connection to Redis, which is made when first needed and again whenever it must be.
pub struct RedisClient {
    url: RedisUrl,
    pub(super) patience: AdaptiveTimeout,
    state: Mutex<State>,
    /// Counts the connections that were given up. Subscriptions end with them.
    generation: watch::Sender<u64>,
}

struct State {
    open: Option<Open>,
    /// Why the last attempt to connect failed, and when to try again.
    refusal: Option<(Error, Instant)>,
    backoff: Backoff,
    /// Whether an outage has been logged, and its end has not.
    down: bool,
}

#[derive(Clone)]
struct Open {
    connection: Connection,
    generation: u64,
    master: Option<Address>,
    master_checked: Instant,
}

impl RedisClient {
    /// Prepares to connect.
    pub fn new(url: RedisUrl) -> Self {
        let state =
            State { open: None, refusal: None, backoff: Backoff::up_to(RECONNECT), down: false };
        Self {
            url,
            patience: AdaptiveTimeout::default(),
            state: Mutex::new(state),
            generation: watch::Sender::new(0),
        }
    }

    /// Runs a command, which must be safe to repeat.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        self.call(|mut connection| async move { command.query_async(&mut connection).await }).await
    }

    /// The keys that match `pattern`, a few at a time, on every master.
    pub fn scan(&self, pattern: String) -> impl Stream<Item = Result<Vec<Vec<u8>>>> + '_ {
        let step = move |(mut cursors, pattern): (Vec<(Option<Address>, u64)>, String)| async move {
            let Some((master, cursor)) = cursors.pop() else { return Ok(None) };
            let mut scan = redis::cmd("SCAN");
            scan.arg((cursor, "MATCH", &pattern, "COUNT", 1000));
            let (cursor, keys) = self.call(|on| on.query_at(master.clone(), scan.clone())).await?;
            cursors.extend((cursor != 0).then_some((master, cursor)));
            Ok(Some((keys, (cursors, pattern))))
        };
        let from_the_start = move |masters: Vec<_>| {
            let cursors = masters.into_iter().map(|master| (master, 0)).collect();
            stream::try_unfold((cursors, pattern.clone()), step)
        };
        stream::once(self.call(Connection::masters)).map_ok(from_the_start).try_flatten()
    }

    pub(super) async fn invoke<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<T> {
        self.call(|mut connection| async move { script.invoke_async(&mut connection).await }).await
    }

    /// The messages on `channel`, until the connection closes, goes silent or is replaced.
    pub(super) async fn subscribe(
        &self,
        channel: &str,
    ) -> Result<impl Stream<Item = String> + use<>> {
        let open = self.open().await?;
        let subscribed = within(DEADLINE, async {
            let mut pubsub = self.url.connect_pubsub(open.master.as_ref()).await?;
            pubsub.subscribe(channel).await?;
            Ok(pubsub.split())
        });
        let (mut sink, messages) = subscribed.await.map_err(|error| self.explain(&error))?;
        let mut generation = self.generation.subscribe();
        let ended = async move {
            let silent = async {
                while within(DEADLINE, sink.ping::<redis::Value>()).await.is_ok() {
                    sleep(HEARTBEAT).await;
                }
            };
            tokio::select! {
                () = silent => {}
                _ = generation.wait_for(|generation| *generation != open.generation) => {}
            }
        };
        let text =
            |message: redis::Msg| String::from_utf8_lossy(message.get_payload_bytes()).into_owned();
        Ok(messages.map(text).take_until(ended))
    }

    async fn call<T, F>(&self, call: impl Fn(Connection) -> F) -> Result<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        // A connection that Redis closed while it was idle shows only when used, so try twice.
        let mut may_repeat = true;
        loop {
            let open = self.open().await?;
            match within(self.patience.deadline(), call(open.connection)).await {
                Err(error) if needs_new_connection(&error) => {
                    let repeat = std::mem::take(&mut may_repeat) && !error.is_timeout();
                    let mut state = self.state.lock().await;
                    if *self.generation.borrow() == open.generation {
                        if error.is_timeout() {
                            self.patience.ran_out();
                        }
                        self.close(&mut state);
                    }
                    if !repeat {
                        return Err(self.note_outage(&mut state, &error));
                    }
                }
                result => return result.map_err(|error| self.explain(&error)),
            }
        }
    }

    /// The current connection, made anew if there is none or the master has moved.
    async fn open(&self) -> Result<Open> {
        let mut state = self.state.lock().await;
        if let Some(open) = &mut state.open {
            if !self.master_moved(open).await {
                return Ok(open.clone());
            }
            self.close(&mut state);
        }
        if let Some((error, _)) =
            state.refusal.as_ref().filter(|(_, until)| Instant::now() < *until)
        {
            return Err(error.clone());
        }
        match within(DEADLINE, self.connect()).await {
            Ok(open) => {
                if std::mem::take(&mut state.down) {
                    tracing::info!(target: "snapsync::redis", "Redis at {} is back", self.url);
                }
                state.backoff.reset();
                Ok(state.open.insert(open).clone())
            }
            Err(error) => Err(self.note_outage(&mut state, &error)),
        }
    }

    async fn connect(&self) -> RedisResult<Open> {
        let master = self.url.master().await?;
        let mut connection = self.url.connect(master.as_ref()).await?;
        // A frozen Redis still accepts connections, and one that is loading refuses commands.
        if let Connection::Single(connection) = &mut connection {
            redis::cmd("PING").exec_async(connection).await?;
        }
        let generation = *self.generation.borrow();
        Ok(Open { connection, generation, master, master_checked: Instant::now() })
    }

    /// A master that is cut off from its Sentinels goes on answering, so only they can tell.
    async fn master_moved(&self, open: &mut Open) -> bool {
        if open.master.is_none() || open.master_checked.elapsed() < HEARTBEAT {
            return false;
        }
        let current = within(HEARTBEAT / 4, self.url.master()).await;
        open.master_checked = Instant::now();
        current.is_ok_and(|current| current != open.master)
    }

    fn close(&self, state: &mut State) {
        state.open = None;
        self.generation.send_modify(|generation| *generation += 1);
    }

    /// Backs off, and logs the outage once however long it lasts.
    fn note_outage(&self, state: &mut State, cause: &RedisError) -> Error {
        let error = self.explain(cause);
        if state.open.is_none() {
            state.refusal = Some((error.clone(), Instant::now() + state.backoff.next_wait()));
            if !std::mem::replace(&mut state.down, true) {
                tracing::warn!(target: "snapsync::redis", "{error}");
            }
        }
        error
    }

    fn explain(&self, error: &RedisError) -> Error {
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

async fn within<T>(limit: Duration, call: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    let silence = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"));
    timeout(limit, call).await.map_err(silence)?
}

impl fmt::Debug for RedisClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Link").field(&self.url).finish()
    }
}
