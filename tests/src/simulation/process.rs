//! The state of one simulated process that faults can change.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use snapsync_collector::Operation;
use tokio::{task, time::Instant};
use tokio_util::sync::CancellationToken;

use super::network::NetworkCondition;

/// A wall clock is ahead or behind by less than one of these limits, which is chosen at random.
const MAX_CLOCK_SKEWS_MS: [i64; 3] = [10, 60_000, 5 * 3_600_000];

/// A handle to a node, a collector or an operator's command. Clones refer to the same process.
#[derive(Clone, Debug)]
pub(super) struct SimulatedProcess {
    pub(super) name: String,
    /// Cancelling this token ends the process at once.
    pub(super) crash: CancellationToken,
    pub(super) state: Arc<Mutex<ProcessState>>,
}

#[derive(Debug)]
pub(super) struct ProcessState {
    pub(super) network: NetworkCondition,
    pub(super) network_changed_at: Instant,
    /// How far the process's wall clock is ahead of the true time.
    pub(super) clock_skew_ms: i64,
    /// When each task of the process last asked for the lease.
    lease_requests: HashMap<task::Id, Instant>,
    /// The operator's command that the process runs, if it runs one.
    pub(super) operation: Option<Operation>,
}

impl SimulatedProcess {
    pub(super) fn new(name: &str) -> Self {
        let now = Instant::now();
        let state = ProcessState {
            network: NetworkCondition::Healthy,
            network_changed_at: now,
            clock_skew_ms: random_clock_skew_ms(),
            lease_requests: HashMap::new(),
            operation: None,
        };
        Self {
            name: name.into(),
            crash: CancellationToken::new(),
            state: Arc::new(Mutex::new(state)),
        }
    }

    pub(super) fn record_lease_request(&self) {
        self.state.lock().lease_requests.insert(task::id(), Instant::now());
    }

    /// Returns when the calling task last asked for the lease.
    pub(super) fn lease_requested_at(&self) -> Instant {
        self.state.lock().lease_requests[&task::id()]
    }

    pub(super) fn has_crashed(&self) -> bool {
        self.crash.is_cancelled()
    }

    pub(super) fn network_condition(&self) -> NetworkCondition {
        self.state.lock().network
    }

    pub(super) fn set_network_condition(&self, condition: NetworkCondition) {
        let mut state = self.state.lock();
        if state.network != condition {
            state.network = condition;
            state.network_changed_at = Instant::now();
        }
    }

    /// Returns true if the process has been running on a healthy network since `time`.
    pub(super) fn is_healthy_since(&self, time: Instant) -> bool {
        let state = self.state.lock();
        state.network == NetworkCondition::Healthy
            && state.network_changed_at <= time
            && !self.has_crashed()
    }

    /// Sets the wall clock to another wrong time.
    pub(super) fn jump_clock(&self) {
        self.state.lock().clock_skew_ms = random_clock_skew_ms();
    }
}

fn random_clock_skew_ms() -> i64 {
    let limit = fastrand::choice(MAX_CLOCK_SKEWS_MS).unwrap();
    fastrand::i64(-limit..limit)
}
