//! The problems that `check` reports.

use serde::Serialize;

/// A problem that `check` has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// True if the stream cannot run until the problem is fixed.
    pub is_fatal: bool,
    /// A description of the problem, and of how to fix it.
    pub message: String,
}

impl Finding {
    pub(crate) fn fatal(message: String) -> Self {
        Self { is_fatal: true, message }
    }

    pub(crate) fn warning(message: String) -> Self {
        Self { is_fatal: false, message }
    }
}
