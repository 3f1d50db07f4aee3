//! The errors that collecting and publishing return.

use snapsync_common::DatasetName;

/// The reason why a source produced no collection, or why its collection is not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CollectError {
    /// The data or the settings are wrong, and a person must fix them.
    #[error("{0}")]
    Input(String),
    /// The source failed. Another attempt may succeed.
    #[error("{0}")]
    Source(String),
}

/// The reason why a publish failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The source produced no collection.
    #[error(transparent)]
    Collect(#[from] CollectError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] snapsync_common::Error),
    /// The head is published, but its mirror (a plain copy in Redis) is out of date.
    #[error("the head is published, but its mirror is not: {0}")]
    Mirror(snapsync_common::Error),
    /// Another publisher holds the lease.
    #[error("another publisher is working on this dataset")]
    Busy,
    /// The dataset's state does not allow the operation.
    #[error("{0}")]
    Refused(String),
    /// The operation needs the records of the newest version, but neither the store nor any node
    /// can supply them.
    #[error(
        "Redis has lost the newest version, and no node could supply it: publish it again, with --force if it is paused"
    )]
    VersionLost,
    /// A guard has held the changes of a route. The text says why, and what to do.
    #[error("{0}")]
    Held(String),
    /// The source was read with other types than those that the dataset turned out to have.
    #[error("the dataset's rules changed while the input was read: publish it again")]
    RulesChanged,
    /// The process was asked to stop.
    #[error("interrupted")]
    Interrupted,
}

impl PublishError {
    /// Returns the error for one file that would replace all tables of a dataset.
    pub fn has_tables(dataset: &DatasetName) -> Self {
        Self::Refused(format!(
            "{dataset} has tables, which one file cannot replace: \
             run `snapsync collector --once` with its config file"
        ))
    }

    /// Returns the error for a dataset that only `owner`, a route or a migration, may publish.
    pub(super) fn owned_by(dataset: &DatasetName, owner: &str) -> Self {
        Self::Refused(format!(
            "{dataset} is fed by {owner}: `publish --force` pauses that, and `delete` ends its claim"
        ))
    }
}
