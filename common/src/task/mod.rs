//! Running work: where it computes, when it gives way, how long it waits between tries, and sharing its result.

mod backoff;
mod courtesy;
mod offload;
mod recent;

pub use self::{backoff::Backoff, courtesy::give_way, offload::offload, recent::Recent};
