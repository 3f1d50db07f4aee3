//! Drives the applications that write during a migration, and records what they have written.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    process::{Command, Stdio},
    time::Duration,
};

use fastrand::Rng;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    time::{Instant, sleep, timeout_at},
};

/// All applications write these rows at once. They only add to them, so the order does not matter.
const SHARED_IDS: Range<i64> = 0..3;
/// Only one application at a time writes each of these rows.
const EXCLUSIVE_IDS: Range<i64> = SHARED_IDS.end..400;
const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(5);

/// A row's balance, or `None` if the row does not exist.
type Balance = Option<i64>;

#[derive(Clone, Copy)]
enum Write {
    Add(i64),
    Delete,
}

impl Write {
    fn apply(self, balance: Balance) -> Balance {
        match self {
            Self::Add(amount) => Some(balance.unwrap_or(0) + amount),
            Self::Delete => None,
        }
    }

    /// Returns the line that tells an application to make this write.
    fn to_line(self, id: i64) -> String {
        match self {
            Self::Add(amount) => format!("add {id} {amount}\n"),
            Self::Delete => format!("delete {id}\n"),
        }
    }
}

/// The random writes of several applications.
#[derive(Default)]
pub(super) struct Workload {
    /// The balances that each row may have. A write that a kill interrupted may or may not count.
    possible_balances: RefCell<BTreeMap<i64, BTreeSet<Balance>>>,
    /// The exclusive rows that an application is writing.
    ids_in_use: RefCell<BTreeSet<i64>>,
    pub(super) acknowledged_writes: Cell<u32>,
    pub(super) kills: Cell<u32>,
    is_stopped: Cell<bool>,
}

impl Workload {
    /// Records a row that existed before the applications started.
    pub(super) fn record_initial_row(&self, id: i64, balance: i64) {
        self.record(id, Write::Add(balance), true);
    }

    /// Keeps one application writing until [`stop`](Self::stop). The application is killed and
    /// started again each time that it has run for a random time in `lifetime_millis`.
    pub(super) async fn run_application(
        &self,
        seed: u64,
        lifetime_millis: Range<u64>,
        command: impl Fn() -> Command,
    ) {
        let mut random = Rng::with_seed(seed);
        while !self.is_stopped.get() {
            let lifetime = Duration::from_millis(random.u64(lifetime_millis.clone()));
            self.run_process(command(), lifetime, &mut random).await;
        }
    }

    pub(super) fn stop(&self) {
        self.is_stopped.set(true);
    }

    /// Asserts that the writes can have led to exactly these balances.
    pub(super) fn assert_explains(&self, mut balances: BTreeMap<i64, i64>) {
        for (id, possible) in self.possible_balances.borrow().iter() {
            let balance = balances.remove(id);
            assert!(
                possible.contains(&balance),
                "{id} is {balance:?}, which is none of its {} possible balances",
                possible.len()
            );
        }
        assert!(balances.is_empty(), "no one wrote these rows: {balances:?}");
    }

    /// Starts an application and sends it writes. After `lifetime`, kills it during a write.
    async fn run_process(&self, command: Command, lifetime: Duration, random: &mut Rng) {
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().unwrap();
        let mut input = child.stdin.take().unwrap();
        let mut replies = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(replies.next_line().await.unwrap().unwrap(), "ready");

        let kill_at = Instant::now() + lifetime;
        while !self.is_stopped.get() {
            let id = self.claim_id(random);
            let is_delete = EXCLUSIVE_IDS.contains(&id) && random.u8(..4) == 0;
            let write = if is_delete { Write::Delete } else { Write::Add(random.i64(1..1 << 40)) };
            input.write_all(write.to_line(id).as_bytes()).await.unwrap();

            let Ok(reply) = timeout_at(kill_at, replies.next_line()).await else {
                child.kill().await.unwrap();
                self.kills.update(|count| count + 1);
                self.record(id, write, false);
                return;
            };
            let reply = reply.unwrap().unwrap();
            assert_eq!(reply, "ok", "a healthy application was stopped from writing");
            self.acknowledged_writes.update(|count| count + 1);
            self.record(id, write, true);
            sleep(PAUSE_BETWEEN_WRITES).await;
        }
    }

    /// Chooses a row to write. An exclusive row stays claimed until the write is recorded.
    fn claim_id(&self, random: &mut Rng) -> i64 {
        loop {
            if random.u8(..8) == 0 {
                return random.i64(SHARED_IDS);
            }
            let id = random.i64(EXCLUSIVE_IDS);
            if self.ids_in_use.borrow_mut().insert(id) {
                return id;
            }
        }
    }

    fn record(&self, id: i64, write: Write, is_acknowledged: bool) {
        let mut possible_balances = self.possible_balances.borrow_mut();
        let before = possible_balances.remove(&id).unwrap_or([None].into());
        let mut after: BTreeSet<_> = before.iter().map(|&balance| write.apply(balance)).collect();
        if !is_acknowledged {
            after.extend(before);
        }
        possible_balances.insert(id, after);
        self.ids_in_use.borrow_mut().remove(&id);
    }
}
