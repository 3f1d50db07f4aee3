//! How a command fails, and which exit status each error of the other crates leads to.

use std::fmt::Display;

use snapsync_collector::{CollectError, PublishError};

/// The exit statuses other than 0. Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FailureStatus {
    /// A service or a source failed, or a wait timed out.
    Service = 1,
    /// The arguments, the config or the input are wrong.
    Input = 2,
    /// A person must act, for example because data is held, paused or too old.
    Attention = 3,
}

/// Why a command did not succeed.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: FailureStatus,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn service(cause: impl ToString) -> Self {
        Self { status: FailureStatus::Service, message: cause.to_string() }
    }

    pub(crate) fn input(cause: impl ToString) -> Self {
        Self { status: FailureStatus::Input, message: cause.to_string() }
    }

    pub(crate) fn attention(cause: impl ToString) -> Self {
        Self { status: FailureStatus::Attention, message: cause.to_string() }
    }

    pub(crate) fn interrupted() -> Self {
        PublishError::Interrupted.into()
    }

    /// Starts the message with the name of what failed, such as a dataset or a file.
    pub(crate) fn context(self, name: impl Display) -> Self {
        Self { message: format!("{name}: {}", self.message), ..self }
    }
}

/// Returns `Ok` if there are no failures. Otherwise, joins them into one with their lowest status.
pub(crate) fn combine_failures(failures: Vec<Failure>) -> Result<(), Failure> {
    let Some(status) = failures.iter().map(|failure| failure.status).min() else {
        return Ok(());
    };
    let messages: Vec<_> = failures.into_iter().map(|failure| failure.message).collect();
    // The first message gets its `error: ` prefix when it is printed.
    Err(Failure { status, message: messages.join("\nerror: ") })
}

impl From<snapsync_common::Error> for Failure {
    fn from(error: snapsync_common::Error) -> Self {
        Self::service(error)
    }
}

impl From<PublishError> for Failure {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::Collect(CollectError::Input(_))
            | PublishError::Refused(_)
            | PublishError::Store(snapsync_common::Error::TooLarge(_)) => Self::input(error),
            _ => Self::service(error),
        }
    }
}

impl From<snapsync_stream::Error> for Failure {
    fn from(error: snapsync_stream::Error) -> Self {
        match error {
            snapsync_stream::Error::Setup(_) => Self::input(error),
            snapsync_stream::Error::Blocked(_) => Self::attention(error),
            _ => Self::service(error),
        }
    }
}
