//! What a stream keeps in the store.
//!
//! - `checkpoint`: how far each route has delivered.
//! - `dead_letter`: changes that a person must fix.
//! - `request`: what operators ask the leader to do, and its receipts.
//! - `status`: what the leader reports about itself.
//! - `store`: reads and writes all of these.

mod checkpoint;
mod dead_letter;
mod request;
mod status;
mod store;

pub(crate) use snapsync_common::store::StateEntry;

pub(crate) use self::{
    checkpoint::{Checkpoint, ResyncScope},
    dead_letter::{DeadLetterPayload, dead_letter_id},
    request::Receipt,
    status::status_store,
    store::{LastLeader, StreamStore},
};
pub use self::{
    dead_letter::DeadLetter,
    request::{AdminRequest, RefreshScope},
    status::{RouteCounts, RouteStatus, StreamState, StreamStatus, StreamStatuses, TenantStatus},
};
