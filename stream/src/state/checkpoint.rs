//! How far a route has delivered, and which rows it must still resync.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use snapsync_common::{Timestamp, format::Document};

use super::StateEntry;
use crate::{
    config::TenantFilter,
    model::{ColumnsSnapshot, LookupKey, Position, TableCursor},
};

/// All that a route needs to resume after a restart.
///
/// The names in `serde(rename)` are those in stored checkpoints, so they must not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// Every change up to this position is delivered, is a dead letter, or is covered by
    /// `pending_resync`. It is `None` for a broker, which keeps track of the position itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) position: Option<Position>,
    /// The rows that must still be read again from the origin.
    #[serde(default, skip_serializing_if = "ResyncScope::is_empty")]
    #[serde(rename = "debts")]
    pub(crate) pending_resync: ResyncScope,
    /// How far the running resync has come. An earlier release ignores this, and starts again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resync: Option<ResyncProgress>,
    /// The changes to lookup tables whose documents are not all delivered yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) fan_outs: Vec<FanOutProgress>,
    /// The filter that decided which tenants had their changes delivered.
    #[serde(flatten)]
    pub(crate) tenant_filter: TenantFilter,
    /// The hash of the route's config. If the hash changes, the target's data was written for a
    /// different config.
    pub(crate) identity: String,
    /// The hash of the tables' columns at `position`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) schema: Option<String>,
    /// The target's state token at the time of the checkpoint. Only a target that can detect a loss
    /// of data has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "anchor")]
    pub(crate) state_token: Option<String>,
}

impl Document for Checkpoint {
    const NAME: &str = "checkpoint";
}

impl StateEntry for Checkpoint {
    const TABLE: &str = "checkpoints";
}

impl Checkpoint {
    /// Returns true if the running resync can go on from where it was.
    pub(crate) fn can_continue_resync(&self) -> bool {
        self.resync.as_ref().is_some_and(|resync| resync.scan.is_some())
    }
}

impl Document for ColumnsSnapshot {
    const NAME: &str = "columns";
}

impl StateEntry for ColumnsSnapshot {
    const TABLE: &str = "columns";
}

/// A resync that has started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ResyncProgress {
    /// When it started. The time identifies it, also after a restart.
    pub(crate) started: Timestamp,
    pub(crate) scope: ResyncScope,
    /// What must be resynced after it.
    pub(crate) next_scope: ResyncScope,
    /// This is `None` until the target's surplus rows are removed, which cannot be resumed.
    pub(crate) scan: Option<ScanProgress>,
}

/// How far a resync has read the origin.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ScanProgress {
    /// The last row so far, or `None` before the first.
    pub(crate) after: Option<TableCursor>,
    /// The number of rows so far.
    pub(crate) rows: u64,
    /// True if the target has no row that the resync has not seen, so that none can be misplaced.
    pub(crate) is_first_fill: bool,
}

/// A change to a lookup table that affects many documents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FanOutProgress {
    #[serde(flatten)]
    pub(crate) row: LookupKey,
    /// The cursor of the last document that is delivered, or `None` before the first.
    pub(crate) after: Option<String>,
    /// True if the row has changed again, so that all its documents are needed once more.
    pub(crate) must_repeat: bool,
}

/// The rows that a resync must read: all of them, or those of some tenants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ResyncScope {
    pub(crate) all: bool,
    pub(crate) tenants: BTreeSet<String>,
    /// True if none of the missed changes has removed a row, so that the target need not be read.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) skips_sweep: bool,
}

impl ResyncScope {
    pub(crate) fn all() -> Self {
        Self { all: true, ..Self::default() }
    }

    pub(crate) fn for_tenants(tenants: impl IntoIterator<Item = String>) -> Self {
        Self { tenants: tenants.into_iter().collect(), ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.all && self.tenants.is_empty()
    }

    /// Extends this scope so that it also covers `other`.
    pub(crate) fn merge(&mut self, other: Self) {
        if !other.is_empty() {
            self.skips_sweep = other.skips_sweep && (self.skips_sweep || self.is_empty());
        }
        self.all |= other.all;
        self.tenants.extend(other.tenants);
        if self.all {
            self.tenants.clear();
        }
    }
}
