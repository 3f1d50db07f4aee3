//! Remembers which index a route has filled, and decides what a change of that index means.

use serde::{Deserialize, Serialize};

/// What a route knows about its index. Checkpoints store it, so its names must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum IndexHistory {
    /// The route has a checkpoint from a release that did not record the index.
    Unrecorded,
    /// The route has written nothing that it could lose.
    Absent,
    /// The route has sent a write that makes the server create the index.
    Creating,
    /// The route writes this instance of the index.
    Known { instance: String, is_created_by_route: bool },
}

#[derive(Debug, PartialEq)]
pub(super) enum IndexChange {
    None,
    /// The documents are gone, and the route can write them again.
    Lost,
    /// The index is gone. The route must not create it, because it would lack the user's mapping.
    MustBeCreatedByUser,
}

impl IndexHistory {
    pub(super) fn record_creating_write(&mut self) {
        if *self == Self::Absent {
            *self = Self::Creating;
        }
    }

    /// Records which instance of the index the server has, if any.
    pub(super) fn record(&mut self, found: Option<String>) -> IndexChange {
        let Some(found) = found else {
            return match self {
                Self::Absent | Self::Creating => IndexChange::None,
                Self::Known { is_created_by_route: false, .. } => IndexChange::MustBeCreatedByUser,
                Self::Known { .. } | Self::Unrecorded => {
                    *self = Self::Absent;
                    IndexChange::Lost
                }
            };
        };
        let change = match self {
            Self::Known { instance, .. } if *instance == found => return IndexChange::None,
            Self::Known { .. } => IndexChange::Lost,
            Self::Unrecorded | Self::Absent | Self::Creating => IndexChange::None,
        };
        *self = Self::Known { instance: found, is_created_by_route: *self == Self::Creating };
        change
    }
}

#[cfg(test)]
mod tests {
    use super::{IndexChange::*, *};

    /// Records each instance in turn. An empty text stands for a missing index.
    fn changes<const N: usize>(mut history: IndexHistory, found: [&str; N]) -> [IndexChange; N] {
        found.map(|instance| history.record((!instance.is_empty()).then(|| instance.into())))
    }

    #[test]
    fn a_route_creates_again_only_an_index_that_it_has_created() {
        assert_eq!(changes(IndexHistory::Creating, ["a", "a", "", ""]), [None, None, Lost, None]);
        assert_eq!(
            changes(IndexHistory::Absent, ["a", "", "b", "b"]),
            [None, MustBeCreatedByUser, Lost, None]
        );
        assert_eq!(
            changes(IndexHistory::Creating, ["a", "b", ""]),
            [None, Lost, MustBeCreatedByUser]
        );
    }

    #[test]
    fn the_index_of_an_earlier_release_is_adopted_without_a_resync_unless_it_is_gone() {
        assert_eq!(changes(IndexHistory::Unrecorded, ["a", ""]), [None, MustBeCreatedByUser]);
        assert_eq!(changes(IndexHistory::Unrecorded, ["", ""]), [Lost, None]);
    }
}
