use snapsync_collector::{CollectError, PublishError};
use snapsync_common::Error;

/// The exit statuses other than 0. Scripts depend on the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Status {
    /// A service or a source failed, or a wait timed out.
    Service = 1,
    /// Bad arguments, config or input.
    Input = 2,
    /// A person is needed: data is held, paused or too old.
    Attention = 3,
}

/// Why a command did not succeed.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn service(cause: impl ToString) -> Self {
        Self { status: Status::Service, message: cause.to_string() }
    }

    pub(crate) fn input(cause: impl ToString) -> Self {
        Self { status: Status::Input, message: cause.to_string() }
    }

    pub(crate) fn attention(cause: impl ToString) -> Self {
        Self { status: Status::Attention, message: cause.to_string() }
    }

    /// Says which of several things it is about.
    pub(crate) fn about(self, name: impl std::fmt::Display) -> Self {
        Self { message: format!("{name}: {}", self.message), ..self }
    }

    pub(crate) fn interrupted() -> Self {
        PublishError::Interrupted.into()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::service(error)
    }
}

impl From<PublishError> for Failure {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::Collect(CollectError::Input(_))
            | PublishError::Refused(_)
            | PublishError::Store(Error::TooLarge(_)) => Self::input(error),
            _ => Self::service(error),
        }
    }
}
