//! Time and tasks: the clock, retry delays, and running heavy work without delaying reads.

mod backoff;
mod clock;
mod cpu_yield;
mod offload;
mod services;
mod single_flight;

pub use self::{
    backoff::Backoff,
    clock::{Clock, Timestamp},
    cpu_yield::give_way,
    offload::offload,
    services::Services,
    single_flight::Recent,
};
