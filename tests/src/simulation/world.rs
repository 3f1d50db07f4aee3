//! The plot of one run: a time of faults, and then a calm in which all must come right.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;
use snapsync_collector::{DatasetConfig, Operation, Schedule, Source};
use snapsync_common::store::Dump;
use tokio::time::sleep;

use super::{
    Story,
    cast::{COLLECTORS, Cast, NODES},
    link::{Link, Weather},
    referee::Referee,
    source::{MIN_RECORDS, State},
};

const STRIKES: usize = 50;

pub(super) struct World {
    cast: Cast,
    referee: Arc<Referee>,
    source: Arc<Mutex<State>>,
    revision: u32,
    /// The nodes and the collectors. Without a collector, cron and operators do all the publishing.
    residents: Vec<Link>,
    dumps: Vec<Dump>,
}

impl World {
    pub(super) async fn play() -> Result<Story, String> {
        let mut world = Self::new();
        for name in NODES.iter().chain(&COLLECTORS[..fastrand::usize(..=2)]) {
            let link = world.cast.start(name);
            world.residents.push(link);
        }
        for _ in 0..STRIKES {
            let longest = fastrand::choice([5, 300, 2000, 3000]).unwrap();
            sleep(Duration::from_millis(fastrand::u64(..longest))).await;
            world.strike();
        }
        if !world.referee.has_seen_a_breach()
            && let Err(breach) = world.calm().await
        {
            world.referee.blow_whistle(format!("{breach}: {:?}", world.referee.served()));
        }
        world.cast.dismiss();
        world.referee.verdict()
    }

    fn new() -> Self {
        let (referee, source) = (Arc::new(Referee::new()), Arc::new(Mutex::new(State::Good(0))));
        referee.learn(State::Good(0));
        let shared = source.clone();
        let collect = move || {
            let state = *shared.lock();
            sleep(Duration::from_millis(fastrand::u64(..200)))
                .map(move |()| state.collect())
                .boxed()
        };
        let mut config = DatasetConfig::new(Source::function(collect), "id".parse().unwrap());
        config.schedule = Schedule::every(Duration::from_millis(fastrand::u64(300..4000)));
        config.policy.guard.min_records = MIN_RECORDS;
        config.policy.settings.get_or_insert_default().keep.versions = fastrand::u32(1..4);
        let cast = Cast::new(referee.clone(), config);
        Self {
            cast,
            referee,
            source,
            revision: 0,
            residents: Vec::new(),
            dumps: vec![Dump::default()],
        }
    }

    fn strike(&mut self) {
        let (mut rng, store) = (Rng::new(), self.cast.store.clone());
        let index = rng.usize(..self.residents.len());
        let victim = self.residents[index].clone();
        let what = match rng.u8(..100) {
            0..22 => self.set_source(State::Good(self.revision + 1)),
            22..25 => self.set_source(State::Good(rng.u32(..=self.revision))),
            25..28 => self.set_source(State::Shrunk(self.revision + 1)),
            28..31 => self.set_source(State::Down),
            31..43 => self.cast.visit(None),
            43..53 => {
                use Operation::*;
                self.cast.visit(rng.choice([
                    Rollback(None),
                    Rollback(None),
                    Pause,
                    Resume,
                    Resume,
                    Approve(None),
                    Delete,
                ]))
            }
            53..65 => {
                use Weather::*;
                victim.set_weather(
                    rng.choice([Fair, Fair, Fair, Stormy, Stormy, Slow, Deaf, Cut]).unwrap(),
                );
                format!("{} is {:?}", victim.name, victim.weather())
            }
            65..70 => {
                self.residents[index] = self.cast.restart(&victim);
                format!("{} restarts", victim.name)
            }
            70..73 => {
                victim.state.lock().clock_error = rng.i64(-60_000..60_000);
                format!("the clock of {} jumps", victim.name)
            }
            73..80 => {
                self.dumps.push(store.dump());
                format!("dump {} is saved", self.dumps.len() - 1)
            }
            80..88 => {
                let number = rng.usize(..self.dumps.len());
                store.restart(self.dumps[number].clone());
                format!("the store restarts from dump {number}")
            }
            88..92 => (store.flush(), "the store is flushed".into()).1,
            92..96 => (store.evict(&mut rng), "a key is evicted".into()).1,
            _ => (store.corrupt(&mut rng), "a segment is corrupted".into()).1,
        };
        self.referee.note(what);
    }

    /// Ends the faults. Whatever they left, a collection must then reach old nodes and a new one.
    async fn calm(&mut self) -> Result<(), &'static str> {
        self.referee.note("the faults end");
        self.cast.calm_down();
        for (index, link) in self.residents.clone().into_iter().enumerate() {
            link.set_weather(Weather::Fair);
            if link.crash.is_cancelled() {
                self.residents[index] = self.cast.restart(&link);
            }
        }
        // As often as not the source stays as it was, and may equal a head that was restored.
        if !matches!(*self.source.lock(), State::Good(_)) || fastrand::bool() {
            self.set_source(State::Good(self.revision + 1));
        }
        let (wanted, mut newcomer) = (Some(self.source.lock().digest()), false);
        for round in 0..40 {
            sleep(Duration::from_secs(1)).await;
            let served = self.referee.served();
            if served.iter().all(|stamp| stamp.map(|s| s.digest) == wanted && *stamp == served[0]) {
                if std::mem::replace(&mut newcomer, true) {
                    return Ok(());
                }
                self.cast.start("newcomer");
            }
            // What a person would do about a pause or a hold; and cron, where no collector runs.
            match round % 8 {
                1 => self.cast.visit(Some(Operation::Resume)),
                3 if self.residents.len() == NODES.len() => self.cast.visit(None),
                5 => self.cast.visit(Some(Operation::Approve(wanted))),
                7 if self.referee.needs_force() => self.cast.force(),
                _ => continue,
            };
        }
        Err("the nodes did not converge")
    }

    fn set_source(&mut self, state: State) -> String {
        if let State::Good(revision) | State::Shrunk(revision) = state {
            self.revision = self.revision.max(revision);
        }
        self.referee.learn(state);
        *self.source.lock() = state;
        format!("the source is {state:?}")
    }
}
