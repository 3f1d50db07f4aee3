use snapsync_collector::{PublishError, sql::root_cause};

/// Why a stream's work did not succeed, grouped by what must happen next.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Try again: a server failed.
    #[error("{0}")]
    Unavailable(String),
    /// Change the config, or the setting that the message names.
    #[error("{0}")]
    Setup(String),
    /// Fill the target afresh: it no longer holds what was delivered.
    #[error("{0}")]
    Diverged(String),
    /// Wait or act first: the message says what stands in the way.
    #[error("{0}")]
    Blocked(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Says which server or route it is about.
    pub(crate) fn about(self, what: impl std::fmt::Display) -> Self {
        match self {
            Self::Unavailable(cause) => Self::Unavailable(format!("{what}: {cause}")),
            Self::Setup(cause) => Self::Setup(format!("{what}: {cause}")),
            Self::Diverged(cause) => Self::Diverged(format!("{what}: {cause}")),
            Self::Blocked(cause) => Self::Blocked(format!("{what}: {cause}")),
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
            PublishError::Refused(cause) => Self::Blocked(cause),
            PublishError::Store(error) => error.into(),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<mysql_async::Error> for Error {
    fn from(error: mysql_async::Error) -> Self {
        /// A login or a privilege is refused, or the database does not exist.
        const SETUP: [u16; 6] = [1044, 1045, 1049, 1142, 1143, 1227];
        match error {
            mysql_async::Error::Server(error) if SETUP.contains(&error.code) => {
                Self::Setup(error.message)
            }
            mysql_async::Error::Url(error) => Self::Setup(error.to_string()),
            _ => Self::Unavailable(root_cause(&error)),
        }
    }
}

/// What a task returned. If it panicked, so does the caller.
pub(crate) fn joined<T>(result: Result<T, tokio::task::JoinError>) -> T {
    result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
