//! What a migration and its applications tell each other.
//!
//! The migration publishes its [`Switch`] in a dataset. Each application confirms the switch by
//! writing an [`ApplicationStatus`] to the [`ApplicationRegistry`].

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

/// How long an application may use a switch that does not list it yet, counted from its request.
///
/// Every phase lasts longer than this. So an application is never two phases behind, even if it
/// loses its connection and the store then loses its registration.
pub const SWITCH_TTL: Duration = Duration::from_secs(2);

/// Ids are divided into this many buckets, so that reads move in steps of 0.01 percent.
const READ_BUCKETS: u64 = 10_000;

/// The phase of a migration. Applications are at most one phase apart.
///
/// No release will add a phase, because an application could not safely ignore an unknown one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Applications write only the old table. The migration copies it to the new tables.
    #[default]
    Copy,
    /// Applications write both sides. The old table is the source of truth.
    Dual,
    /// Applications write both sides. The new tables are the source of truth.
    Flipped,
    /// Applications write only the new tables. The migration copies them to the old table.
    New,
    /// Applications write only the new tables. The migration can no longer be reversed.
    Done,
}

/// One side of a migration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// The table that the migration moves away from.
    Old,
    /// The tables that replace it.
    New,
}

impl Phase {
    /// Returns the sides that a transaction writes, in the order in which it must lock their rows.
    pub fn writes(self) -> &'static [Side] {
        match self {
            Self::Copy => &[Side::Old],
            Self::Dual | Self::Flipped => &[Side::Old, Side::New],
            Self::New | Self::Done => &[Side::New],
        }
    }

    /// Returns the source of truth: the side that a write reads the row from, and commits first.
    pub fn truth(self) -> Side {
        if self < Self::Flipped { Side::Old } else { Side::New }
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The state of a migration that applications follow. It is stored as the record `switch` in the
/// dataset `migration.NAME`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Switch {
    /// A number that starts at 1 and rises with each change of phase. Applications confirm it.
    pub epoch: u64,
    /// The current phase.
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
    /// The share of ids that have moved: those for which `id % 10000 < round(percent * 100)`.
    pub percent: f64,
    /// Ids that have moved whatever `percent` is.
    pub allow: BTreeSet<u64>,
}

impl Document for Switch {
    const NAME: &str = "switch";
}

impl Switch {
    /// The key of the switch's record in its dataset.
    #[doc(hidden)]
    pub const KEY: &str = "switch";

    /// Returns the name of the dataset that contains the switch of `migration`.
    #[doc(hidden)]
    pub fn dataset(migration: &DatasetName) -> Result<DatasetName, InvalidName> {
        format!("migration.{migration}").parse()
    }

    /// Reads the current switch and its version, if that version is at least `since`.
    ///
    /// The switch is read from the head's manifest, which contains a copy of it. If someone other
    /// than the migration published the head, there is no such copy and the result is `None`.
    #[doc(hidden)]
    pub async fn read(
        store: &dyn VersionSource,
        dataset: &DatasetName,
        since: Version,
    ) -> Result<Option<(Self, Version)>> {
        let history = History::read(store, dataset, since).await?;
        let Some(head) = history.head()? else { return Ok(None) };
        let Some(json) = &head.checkpoint else { return Ok(None) };
        let switch = Self::decode(json.as_bytes())?;
        Ok(Some((switch, head.version)))
    }

    /// Returns the side to read the row with `id` from, for a read that is not part of a write.
    pub fn read_side(&self, id: u64) -> Side {
        let bucket = (id % READ_BUCKETS) as f64;
        let moved_buckets = (self.reads.percent * 100.0).round();
        let has_moved = self.reads.allow.contains(&id) || bucket < moved_buckets;
        match self.phase.writes() {
            [only_side] => *only_side,
            _ if has_moved => Side::New,
            _ => Side::Old,
        }
    }
}

/// The last status that an application wrote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApplicationStatus {
    /// The epoch that the application has confirmed: it has no transaction from an earlier epoch,
    /// and will begin none. `None` if the application has left the migration.
    pub confirmed: Option<u64>,
    /// When the application wrote this status.
    pub time: Timestamp,
}

impl Document for ApplicationStatus {
    const NAME: &str = "application";
}

impl StateEntry for ApplicationStatus {
    const TABLE: &str = "applications";
}

/// The stored statuses of one migration's applications.
#[derive(Clone, Copy, Debug)]
pub struct ApplicationRegistry<'a> {
    /// The store that contains the statuses.
    pub store: &'a dyn StateStore,
    /// The migration's name.
    pub migration: &'a DatasetName,
}

impl ApplicationRegistry<'_> {
    fn table(&self) -> StateTable<'_, ApplicationStatus> {
        let owner = DatasetName::reserved(&format!("migration.{}", self.migration));
        StateTable::new(self.store, owner)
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
    fn reads_move_by_percent_and_by_allow_list_only_while_both_sides_are_written() {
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
