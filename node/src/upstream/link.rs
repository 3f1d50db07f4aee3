//! The requests to one upstream.

use std::{mem, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use snapsync_common::{Error, Result, load::peers::Peers, net::http::redacted};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::protocol::{Request, State};

/// How long an upstream may take to answer a poll.
const POLL_TIMEOUT: Duration = Duration::from_secs(3);
/// How long it may take for other small answers, one of which it may hold back for 2 s.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(6);
/// How long a silent upstream is left out of the polls, so that it does not delay each of them.
const SILENT_RETRY_DELAY: Duration = Duration::from_secs(5);

/// One upstream. Every error of a request is [`Error::Unavailable`].
#[derive(Debug)]
pub(super) struct Link {
    pub(super) url: Url,
    client: Arc<dyn Peers>,
    /// Ends the requests that are in flight.
    abandon: Mutex<CancellationToken>,
    last_silence: Mutex<Option<Instant>>,
}

impl Link {
    pub(super) fn new(url: Url, client: Arc<dyn Peers>) -> Self {
        Self { url, client, abandon: Mutex::default(), last_silence: Mutex::default() }
    }

    /// Asks for the upstream's state. With `may_skip`, it fails at once if that has just timed out.
    pub(super) async fn poll(&self, request: &Request, may_skip: bool) -> Result<State> {
        let last_silence = *self.last_silence.lock();
        if may_skip && last_silence.is_some_and(|time| time.elapsed() < SILENT_RETRY_DELAY) {
            return Err(self.no_answer());
        }
        let answer = timeout(POLL_TIMEOUT, self.ask(request)).await;
        *self.last_silence.lock() = answer.is_err().then(Instant::now);
        answer.map_err(|_| self.no_answer())?
    }

    /// Sends a request whose answer is JSON.
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let answer = timeout(ANSWER_TIMEOUT, self.download(request)).await;
        let json = answer.map_err(|_| self.no_answer())??;
        serde_json::from_slice(&json)
            .map_err(|error| self.error(&format!("the answer is not that of a node: {error}")))
    }

    /// Sends a request whose answer may take any time, as long as it makes progress.
    pub(super) async fn download(&self, request: &Request) -> Result<Bytes> {
        let body = serde_json::to_vec(request).expect("requests have only text keys");
        let abandon = self.abandon.lock().clone();
        let answer = abandon.run_until_cancelled(self.client.ask_upstream(&self.url, body)).await;
        answer.unwrap_or_else(|| Err(self.error("another upstream has taken its place")))
    }

    /// Makes the requests in flight fail, so that their callers turn to another upstream at once.
    pub(super) fn abandon_requests(&self) {
        mem::take(&mut *self.abandon.lock()).cancel();
    }

    fn no_answer(&self) -> Error {
        self.error("no answer in time")
    }

    pub(super) fn error(&self, cause: &str) -> Error {
        Error::Unavailable(format!("node {}: {cause}", redacted(&self.url)))
    }
}
