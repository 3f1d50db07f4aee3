//! Time and tasks.
//!
//! - `clock`: the wall clock, which tests can replace.
//! - `backoff`: delays between retries.
//! - `offload`: runs heavy work away from the threads that serve reads.
//! - `cpu_yield`: lets reads run during that work.
//! - `panic`: passes on a task's panic.
//! - `single_flight`: shares the result of one call among many tasks.

mod backoff;
mod clock;
mod cpu_yield;
mod offload;
mod panic;
mod single_flight;

#[cfg(feature = "testing")]
pub use self::offload::never_offload_from_this_thread;
pub use self::{
    backoff::Backoff,
    clock::{Clock, Timestamp},
    cpu_yield::yield_cpu,
    offload::offload,
    panic::propagate_panic,
    single_flight::SingleFlightCache,
};
