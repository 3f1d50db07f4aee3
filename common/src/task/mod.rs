//! Running work: where it computes, how long it waits between tries, and sharing its result.

mod backoff;
mod offload;
mod recent;

pub use self::{backoff::Backoff, offload::offload, recent::Recent};
