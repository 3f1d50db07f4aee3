/// Why a store or a stored version could not be used, grouped by what the caller should do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Try again later. A write that ends this way may still have run.
    #[error("{0}")]
    Unavailable(String),
    /// Make room in Redis, then try again.
    #[error("Redis is out of memory: free some, or raise its `maxmemory`")]
    OutOfMemory,
    /// Start over: the lease is gone, or the head moved.
    #[error("the lease was lost: another publisher took over, or Redis lost data")]
    Fenced,
    /// Publish again: stored bytes are missing or wrong.
    #[error("stored data is damaged: {0}")]
    Corrupt(String),
    /// Upgrade this program.
    #[error("the data needs {0}, which this snapsync does not know: upgrade it")]
    UnsupportedFormat(String),
    /// Raise the limit that the message names, or shrink the data.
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
