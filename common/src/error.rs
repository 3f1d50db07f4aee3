//! The errors of stores and of the stored format.

/// Why a store or a stored version could not be used, grouped by what the caller should do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A server could not be reached or used, so try again later. A write that fails in this way
    /// may still have taken effect.
    #[error("{0}")]
    Unavailable(String),
    /// The Redis at this address refuses writes. Reads work, and writes may after a failover.
    #[error("Redis at {0} is a read-only replica")]
    ReadOnly(String),
    /// Redis is full. Free some memory, then try again.
    #[error("Redis is out of memory: free some, or raise its `maxmemory`")]
    OutOfMemory,
    /// The lease was lost or the head has changed, so start again from the beginning.
    #[error("the lease was lost: another publisher took over, or Redis lost data")]
    Fenced,
    /// Stored bytes are missing or wrong. Publishing the version again repairs them.
    #[error("stored data is damaged: {0}")]
    Corrupt(String),
    /// A newer release wrote the data, so this program must be upgraded.
    #[error("the data needs {0}, which this snapsync does not know: upgrade it")]
    UnsupportedFormat(String),
    /// The data exceeds a limit. Raise the limit that the message names, or shrink the data.
    #[error("{0}")]
    TooLarge(String),
}

/// The result of work on a store or on stored bytes.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn corrupt(cause: impl ToString) -> Self {
        Self::Corrupt(cause.to_string())
    }
}
