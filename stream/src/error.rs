//! The error type of this crate.

use snapsync_collector::PublishError;

/// The reason why an operation failed. Each variant calls for a different reaction.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A server failed. The operation may succeed if it is tried again.
    #[error("{0}")]
    Unavailable(String),
    /// A person must change the config, or the setting that the message names.
    #[error("{0}")]
    Setup(String),
    /// The target no longer has the data that was delivered to it, so it must be filled again.
    #[error("{0}")]
    Diverged(String),
    /// The operation is not allowed yet. The message says what must happen first.
    #[error("{0}")]
    Blocked(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Prefixes the message with `subject`, such as the name of a server or of a route.
    pub(crate) fn context(self, subject: impl std::fmt::Display) -> Self {
        match self {
            Self::Unavailable(cause) => Self::Unavailable(format!("{subject}: {cause}")),
            Self::Setup(cause) => Self::Setup(format!("{subject}: {cause}")),
            Self::Diverged(cause) => Self::Diverged(format!("{subject}: {cause}")),
            Self::Blocked(cause) => Self::Blocked(format!("{subject}: {cause}")),
        }
    }
}

impl From<snapsync_common::Error> for Error {
    fn from(error: snapsync_common::Error) -> Self {
        match error {
            snapsync_common::Error::UnsupportedFormat(_) => Self::Setup(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<PublishError> for Error {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::Refused(cause) | PublishError::Held(cause) => Self::Blocked(cause),
            PublishError::Store(error) => error.into(),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}
