//! Wraps a target to delay and fail its writes, and to check that no key is in flight twice.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use fastrand::Rng;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::with_clock_stopped;
use crate::{
    error::{Error, Result},
    model::Key,
    state::Checkpoint,
    targets::{
        KeyError, ScanContent, StartMode, Target, TargetCapabilities, TargetRow, WriteBatch,
    },
};

/// How badly a target behaves. By default, every write succeeds at once.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Faults {
    /// Every write fails, and changes nothing.
    pub(super) is_down: bool,
    /// The share of the writes that have one of the [`WriteFault`]s.
    pub(super) error_rate: f64,
    /// The longest time that a request travels to the target. Its reply may take as long again.
    pub(super) max_delay: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum WriteFault {
    /// The write fails, and changes nothing.
    RequestLost,
    /// The write succeeds, but reports a failure.
    ReplyLost,
    /// One key is not written, and must be tried again.
    KeyBusy,
}

/// What happens to one write.
struct WritePlan {
    request_delay: Duration,
    fault: Option<WriteFault>,
    reply_delay: Duration,
}

/// Decides what happens to each write to one target, whichever process makes it.
pub(super) struct FaultInjector {
    pub(super) faults: Faults,
    rng: Rng,
}

impl FaultInjector {
    pub(super) fn new(rng: Rng) -> Self {
        Self { faults: Faults::default(), rng }
    }

    fn plan_write(&mut self) -> WritePlan {
        let Faults { is_down, error_rate, max_delay } = self.faults;
        let fault = if is_down {
            Some(WriteFault::RequestLost)
        } else if self.rng.f64() < error_rate {
            self.rng.choice([WriteFault::RequestLost, WriteFault::ReplyLost, WriteFault::KeyBusy])
        } else {
            None
        };
        WritePlan {
            request_delay: max_delay.mul_f64(self.rng.f64()),
            fault,
            reply_delay: max_delay.mul_f64(self.rng.f64()),
        }
    }
}

/// One leader's connection to a target. Each new leader builds its own.
pub(super) struct FaultyTarget {
    inner: Arc<dyn Target>,
    injector: Arc<Mutex<FaultInjector>>,
    keys_in_flight: Mutex<BTreeSet<Key>>,
}

impl FaultyTarget {
    pub(super) fn new(inner: Arc<dyn Target>, injector: Arc<Mutex<FaultInjector>>) -> Self {
        Self { inner, injector, keys_in_flight: Mutex::default() }
    }

    async fn write_with_fault(
        &self,
        mut batch: WriteBatch<'_>,
        fault: Option<WriteFault>,
    ) -> Result<Vec<KeyError>> {
        if fault == Some(WriteFault::RequestLost) {
            return Err(Error::Unavailable("the request was lost".into()));
        }
        let mut key_errors = Vec::new();
        // A target that writes whole batches never asks to retry a single key.
        if fault == Some(WriteFault::KeyBusy)
            && !self.capabilities().atomic_batches
            && let Some(skipped) = batch.mutations.pop()
        {
            key_errors.push(KeyError::retryable(skipped.key, "the key is busy"));
        }
        key_errors.extend(with_clock_stopped(self.inner.write(batch)).await?);
        if fault == Some(WriteFault::ReplyLost) {
            return Err(Error::Unavailable("the reply was lost".into()));
        }
        Ok(key_errors)
    }
}

#[async_trait]
impl Target for FaultyTarget {
    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>> {
        let keys: Vec<Key> = batch.mutations.iter().map(|mutation| mutation.key.clone()).collect();
        for key in &keys {
            let is_new = self.keys_in_flight.lock().insert(key.clone());
            assert!(is_new, "the key {key} is in flight twice");
        }

        let plan = self.injector.lock().plan_write();
        sleep(plan.request_delay).await;
        let result = self.write_with_fault(batch, plan.fault).await;
        sleep(plan.reply_delay).await;

        self.keys_in_flight.lock().retain(|key| !keys.contains(key));
        result
    }

    fn capabilities(&self) -> &TargetCapabilities {
        self.inner.capabilities()
    }

    async fn open(&self, saved: Option<Checkpoint>) -> Result<StartMode> {
        with_clock_stopped(self.inner.open(saved)).await
    }

    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        self.inner.get(keys).await
    }

    fn scan(&self, content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>> {
        self.inner.scan(content)
    }

    async fn check(&self) -> Result<()> {
        self.inner.check().await
    }

    async fn heartbeat(&self, is_caught_up: bool) -> Result<()> {
        with_clock_stopped(self.inner.heartbeat(is_caught_up)).await
    }

    fn state_token(&self) -> Option<String> {
        self.inner.state_token()
    }

    async fn close(&self) {
        self.inner.close().await;
    }
}
