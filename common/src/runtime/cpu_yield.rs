//! Keeps reads from waiting for a core behind the threads that load versions.
//!
//! Linux lets a running thread finish its time slice, a few milliseconds, even if it has a lower
//! priority than the one that wakes up. So long loops hand the core over themselves.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// About how long a read may wait. The shorter it is, the slower a load on cores that are never idle.
const TURN: Duration = Duration::from_micros(300);

thread_local! {
    static BEGAN: Cell<Instant> = Cell::new(Instant::now());
}

/// Lets other threads run first, if this is a loading thread and has had its turn.
pub fn yield_cpu() {
    if rayon::current_thread_index().is_some() && BEGAN.get().elapsed() >= TURN {
        std::thread::yield_now();
        BEGAN.set(Instant::now());
    }
}
