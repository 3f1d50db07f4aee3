//! How far a route has come, and what it still owes its target.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use snapsync_common::format::Document;

use crate::{config::Gate, position::Position};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// Every change up to here is delivered, parked, or made up for by `debts`. A broker keeps its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) position: Option<Position>,
    #[serde(default, skip_serializing_if = "Debts::is_empty")]
    pub(crate) debts: Debts,
    /// The tenants whose changes were let through.
    #[serde(flatten)]
    pub(crate) gate: Gate,
    /// The hash of the route's config. With another, the target holds something else.
    pub(crate) identity: String,
    /// The hash of the tables' columns at `position`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) schema: Option<String>,
    /// What the target then showed of its state, if it can tell that it has lost data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) anchor: Option<String>,
}

impl Document for Checkpoint {
    const NAME: &str = "checkpoint";
}

/// What must be read afresh from the source.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Debts {
    pub(crate) all: bool,
    pub(crate) tenants: BTreeSet<String>,
}

impl Debts {
    pub(crate) fn all() -> Self {
        Self { all: true, tenants: BTreeSet::new() }
    }

    pub(crate) fn of(tenants: impl IntoIterator<Item = String>) -> Self {
        Self { all: false, tenants: tenants.into_iter().collect() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.all && self.tenants.is_empty()
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.all |= other.all;
        self.tenants.extend(other.tenants);
        if self.all {
            self.tenants.clear();
        }
    }
}
