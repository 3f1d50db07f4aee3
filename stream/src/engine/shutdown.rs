//! Decides when a leader that reads no more changes may exit, and with which result.

use std::time::Duration;

use tokio::time::Instant;

use super::route::Route;
use crate::{Error, error::Result};

/// How long a leader that must stop goes on delivering what it has read.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a leader's loop has ended without an error.
#[derive(Debug, PartialEq)]
pub(super) enum ExitReason {
    /// The process must stop, or the source has ended.
    Stopped,
    /// The lease was lost or the config has changed. The process may lead again.
    Interrupted,
}

/// The state of a leader that has stopped reading changes.
pub(super) struct Shutdown {
    result: Result<ExitReason>,
    /// When the leader exits at the latest. At the end of the source there is no deadline.
    deadline: Option<Instant>,
}

impl Shutdown {
    /// Starts a shutdown that delivers every change that was read, however long that takes.
    pub(super) fn at_end_of_source() -> Self {
        Self { result: Ok(ExitReason::Stopped), deadline: None }
    }

    /// Starts a shutdown that goes on delivering for a limited time.
    pub(super) fn graceful(result: Result<ExitReason>, now: Instant) -> Self {
        Self { result, deadline: Some(now + SHUTDOWN_TIMEOUT) }
    }

    /// Starts a shutdown that delivers nothing more.
    pub(super) fn immediate(error: Error, now: Instant) -> Self {
        Self { result: Err(error), deadline: Some(now) }
    }

    pub(super) fn is_at_end_of_source(&self) -> bool {
        self.deadline.is_none()
    }

    pub(super) fn error(&self) -> Option<&Error> {
        self.result.as_ref().err()
    }

    /// Returns true if the leader can exit. `is_saving` says that a state update is running.
    pub(super) fn is_complete(&self, routes: &[Route], is_saving: bool, now: Instant) -> bool {
        match self.deadline {
            Some(deadline) => now >= deadline || (!is_saving && routes.iter().all(Route::is_idle)),
            None => !is_saving && routes.iter().all(Route::has_delivered_all),
        }
    }

    /// Returns the result of the leader's loop. A replay that leaves `parked` changes has failed.
    pub(super) fn into_result(self, parked: usize) -> Result<ExitReason> {
        if self.is_at_end_of_source() && parked > 0 {
            return Err(Error::Blocked(format!("{parked} parked: see `snapsync parked list`")));
        }
        self.result
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::fixtures::{RouteSetup, fail_next_write, insert, read_batch, write_next};

    #[test]
    fn a_graceful_shutdown_waits_for_deliveries_and_updates_until_its_deadline() {
        let now = Instant::now();
        let shutdown = Shutdown::graceful(Ok(ExitReason::Stopped), now);
        let mut routes = [RouteSetup::default().build()];
        read_batch(&mut routes[0], 20, [insert(1, "a")]);
        assert!(!shutdown.is_complete(&routes, false, now));
        assert!(shutdown.is_complete(&routes, true, now + SHUTDOWN_TIMEOUT));

        write_next(&mut routes[0]);
        assert!(!shutdown.is_complete(&routes, true, now));
        assert!(shutdown.is_complete(&routes, false, now));
    }

    #[test]
    fn only_the_end_of_the_source_waits_for_a_failing_target() {
        let now = Instant::now();
        let mut routes = [RouteSetup::default().build()];
        read_batch(&mut routes[0], 20, [insert(1, "a")]);
        fail_next_write(&mut routes[0], Error::Unavailable("down".into()));
        assert!(Shutdown::graceful(Ok(ExitReason::Stopped), now).is_complete(&routes, false, now));
        assert!(!Shutdown::at_end_of_source().is_complete(&routes, false, now));
    }

    #[test]
    fn dead_letters_are_an_error_only_at_the_end_of_the_source() {
        assert_eq!(Shutdown::at_end_of_source().into_result(0), Ok(ExitReason::Stopped));
        assert!(matches!(Shutdown::at_end_of_source().into_result(1), Err(Error::Blocked(_))));
        let interrupted = Shutdown::graceful(Ok(ExitReason::Interrupted), Instant::now());
        assert_eq!(interrupted.into_result(1), Ok(ExitReason::Interrupted));
    }
}
