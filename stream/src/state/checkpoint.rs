//! How far a route has delivered, and which rows it must still resync.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use snapsync_common::format::Document;

use super::StateEntry;
use crate::{config::TenantFilter, model::Position};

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

/// The rows that a resync must read: all of them, or those of some tenants.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ResyncScope {
    pub(crate) all: bool,
    pub(crate) tenants: BTreeSet<String>,
}

impl ResyncScope {
    pub(crate) fn all() -> Self {
        Self { all: true, tenants: BTreeSet::new() }
    }

    pub(crate) fn for_tenants(tenants: impl IntoIterator<Item = String>) -> Self {
        Self { all: false, tenants: tenants.into_iter().collect() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.all && self.tenants.is_empty()
    }

    /// Extends this scope so that it also covers `other`.
    pub(crate) fn merge(&mut self, other: Self) {
        self.all |= other.all;
        self.tenants.extend(other.tenants);
        if self.all {
            self.tenants.clear();
        }
    }
}
