//! The requests that operators send to a stream through the store.
//!
//! The stream's leader executes them, so that no key is ever in flight twice.

use serde::{Deserialize, Serialize};
use snapsync_common::{Timestamp, format::Document};

use super::StateEntry;
use crate::config::Name;

/// An operator's request to a stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "do", content = "with")]
#[non_exhaustive]
pub enum AdminRequest {
    /// Read some of a route's rows from the origin again, and deliver them.
    Refresh {
        /// The route to refresh.
        route: Name,
        /// The rows to refresh.
        scope: RefreshScope,
    },
    /// Retry the dead letters with these ids.
    Retry(Vec<String>),
    /// Delete the dead letters with these ids.
    Drop(Vec<String>),
}

/// The rows of a route that a refresh covers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RefreshScope {
    /// The rows with these keys.
    Keys(Vec<String>),
    /// The rows of these tenants.
    Tenants(Vec<String>),
    /// All rows.
    All,
}

impl Document for AdminRequest {
    const NAME: &str = "request";
}

impl StateEntry for AdminRequest {
    const TABLE: &str = "requests";
}

/// The leader's confirmation that it has completed the request with the same id.
///
/// That a request is gone proves nothing, because the store may have lost it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// When the request was completed.
    pub(crate) time: Timestamp,
}

impl Document for Receipt {
    const NAME: &str = "receipt";
}

impl StateEntry for Receipt {
    const TABLE: &str = "receipts";
}
