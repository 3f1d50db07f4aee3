//! What a migration and its applications tell each other.
//!
//! The migration publishes its [`Switch`] in a dataset, and each application answers with a [`Presence`].

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    DatasetName, History, InvalidName, Result, Timestamp, Version,
    format::Document,
    store::{StateEntry, StateStore, StateTable, VersionSource},
};

/// How long an application that the switch does not list yet may use it, from when it asked for it.
///
/// Every phase lasts longer, so one that is cut off and then forgotten is never two phases behind.
pub const SWITCH_TTL: Duration = Duration::from_secs(2);

/// Where a migration stands. Applications are at most one phase apart.
///
/// There will be no further phase, since no application could safely ignore one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Only the old table is written, and copied to the new ones.
    #[default]
    Copy,
    /// Both are written, and the old table is the truth.
    Dual,
    /// Both are written, and the new tables are the truth.
    Flipped,
    /// Only the new tables are written, and copied to the old one.
    New,
    /// Only the new tables are written. There is no way back.
    Done,
}

/// The table that is left, or those that take its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// The table that is left.
    Old,
    /// Those that take its place.
    New,
}

impl Phase {
    /// The sides that a transaction writes, in the order in which it must lock their rows.
    pub fn writes(self) -> &'static [Side] {
        match self {
            Self::Copy => &[Side::Old],
            Self::Dual | Self::Flipped => &[Side::Old, Side::New],
            Self::New | Self::Done => &[Side::New],
        }
    }

    /// The side from which a write takes the row's values, and which it commits first.
    pub fn truth(self) -> Side {
        if self < Self::Flipped { Side::Old } else { Side::New }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The record `switch` in the dataset `migration.NAME`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Switch {
    /// Counts the changes of phase, from 1. It is what applications confirm.
    pub epoch: u64,
    /// Where the migration stands.
    pub phase: Phase,
    /// Which reads go to the new tables while both sides are written.
    pub reads: Reads,
    /// The applications that the migration waits for, even if Redis forgets them.
    pub applications: BTreeSet<DatasetName>,
}

/// The ids that are read from the new tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reads {
    /// Those for which `id % 10000 < round(percent * 100)`.
    pub percent: f64,
    /// And these.
    pub allow: BTreeSet<u64>,
}

impl Document for Switch {
    const NAME: &str = "switch";
}

impl Switch {
    /// Its key in its dataset.
    #[doc(hidden)]
    pub const KEY: &str = "switch";

    /// The dataset that holds the switch of `migration`.
    #[doc(hidden)]
    pub fn dataset(migration: &DatasetName) -> Result<DatasetName, InvalidName> {
        format!("migration.{migration}").parse()
    }

    /// The switch that the store has now, if its version is at least `since`, with that version.
    ///
    /// The head's manifest repeats it, unless someone other than the migration made that version.
    #[doc(hidden)]
    pub async fn read(
        store: &dyn VersionSource,
        dataset: &DatasetName,
        since: Version,
    ) -> Result<Option<(Self, Version)>> {
        let history = History::read(store, dataset, since).await?;
        let found =
            history.head()?.and_then(|head| head.checkpoint.as_ref().zip(Some(head.version)));
        found.map(|(json, version)| Ok((Self::decode(json.as_bytes())?, version))).transpose()
    }

    /// The side to read the row with `id` from, outside a write.
    pub fn read_side(&self, id: u64) -> Side {
        let has_moved = self.reads.allow.contains(&id)
            || ((id % 10_000) as f64) < (self.reads.percent * 100.0).round();
        match self.phase.writes() {
            [only] => *only,
            _ if has_moved => Side::New,
            _ => Side::Old,
        }
    }
}

/// What an application last said.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApplicationStatus {
    /// It has no transaction from an earlier epoch than this, and will begin none. `None` if it has left.
    pub confirmed: Option<u64>,
    /// When it said so.
    pub time: Timestamp,
}

impl Document for ApplicationStatus {
    const NAME: &str = "application";
}

impl StateEntry for ApplicationStatus {
    const TABLE: &str = "applications";
}

/// The applications of one migration, as the store knows them.
#[derive(Clone, Copy, Debug)]
pub struct ApplicationRegistry<'a> {
    /// Where it is kept.
    pub store: &'a dyn StateStore,
    /// The migration's name.
    pub migration: &'a DatasetName,
}

impl ApplicationRegistry<'_> {
    fn table(&self) -> StateTable<'_, ApplicationStatus> {
        StateTable::new(self.store, DatasetName::reserved(&format!("migration.{}", self.migration)))
    }

    /// Reads every application's status. An entry that cannot be decoded is an error.
    pub async fn read(&self) -> Result<BTreeMap<DatasetName, ApplicationStatus>> {
        let mut statuses = BTreeMap::new();
        for (name, status) in self.table().read().await? {
            if let Ok(application) = name.parse() {
                statuses.insert(application, status?);
            }
        }
        Ok(statuses)
    }

    /// Sets an application's status, or removes it.
    pub async fn write(
        &self,
        application: &DatasetName,
        status: Option<ApplicationStatus>,
    ) -> Result<()> {
        self.table().write(None, [(application.to_string(), status)]).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_move_by_share_and_by_list_only_while_both_sides_are_written() {
        let reads = Reads { percent: 0.07, allow: [5000].into() };
        let moved = |phase| {
            let switch = Switch { phase, reads: reads.clone(), ..Switch::default() };
            [10_006, 7, 5000].map(|id| switch.read_side(id) == Side::New)
        };
        assert_eq!(
            [Phase::Copy, Phase::Dual, Phase::New].map(moved),
            [[false; 3], [true, false, true], [true; 3]]
        );
    }
}
