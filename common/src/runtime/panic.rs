//! Passes a task's panic on to the code that waits for the task.

use std::panic::resume_unwind;

use tokio::task::JoinError;

/// Returns what a task returned. If the task panicked, the caller panics in the same way.
pub fn propagate_panic<T>(joined: Result<T, JoinError>) -> T {
    joined.unwrap_or_else(|error| resume_unwind(error.into_panic()))
}
