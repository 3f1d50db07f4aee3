//! The parts of the change feed. Its route is in `routes/changes`.
//!
//! - `position`: what a client has, and whether a version is news to it.
//! - `answer`: the stream of one answer.
//! - `chunks`: encodes the key lines in pieces, which clients share.
//! - `gzip`: joins such pieces into one gzip stream.
//! - `clients`: the clients that have given a name.

mod answer;
mod chunks;
mod clients;
mod gzip;
mod position;
#[cfg(test)]
mod tests;

pub(super) use self::{
    answer::Answer,
    chunks::ChunkCache,
    clients::{ClientId, ClientRegistry},
    position::{Position, Staleness},
};
