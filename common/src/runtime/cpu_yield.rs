//! Keeps reads from waiting for a CPU core while other threads load a version.
//!
//! Linux lets a running thread finish its time slice of a few milliseconds, even if a thread with a
//! higher priority wakes up. So long loops give up the core themselves.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// How long a loading thread runs before it yields, which is about how long a read may wait.
///
/// A shorter interval makes loads slower when the cores are never idle.
const YIELD_INTERVAL: Duration = Duration::from_micros(300);

thread_local! {
    static LAST_YIELD: Cell<Instant> = Cell::new(Instant::now());
}

/// Lets other threads run, if this is one of rayon's threads and it has not yielded recently.
pub fn yield_cpu() {
    let is_rayon_thread = rayon::current_thread_index().is_some();
    if is_rayon_thread && LAST_YIELD.get().elapsed() >= YIELD_INTERVAL {
        std::thread::yield_now();
        LAST_YIELD.set(Instant::now());
    }
}
