//! Time and tasks: the clock, retry delays, and running heavy work without delaying reads.

mod backoff;
mod clock;
mod cpu_yield;
mod offload;
mod panic;
mod services;
mod single_flight;

pub use self::{
    backoff::Backoff,
    clock::{Clock, Timestamp},
    cpu_yield::yield_cpu,
    offload::offload,
    panic::propagate_panic,
    services::Services,
    single_flight::SingleFlight,
};
