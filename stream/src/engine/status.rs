//! Builds a stream's status, for this process's probes and for the `status` command.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::{Role, StreamTask, dead_letters::DeadLetterQueue, route::Route};
use crate::{
    Error,
    config::Name,
    state::{RouteStatus, StreamState, StreamStatus, status_store},
};

/// Builds a leader's status. It keeps the facts that only the status needs.
pub(super) struct StatusReporter {
    task: StreamTask,
    /// The routes that cannot run, each with the cause.
    excluded_routes: BTreeMap<Name, String>,
    /// How many differences the last scheduled verification of each route left.
    differences: BTreeMap<Name, u64>,
    pub(super) retained_log_bytes: Option<u64>,
}

/// What is wrong with a stream as a whole. The status shows the first problem that applies.
#[derive(Default)]
pub(super) struct StreamProblems<'a> {
    pub(super) exit_error: Option<&'a Error>,
    pub(super) has_too_many_dead_letters: bool,
    pub(super) is_lease_unconfirmed: bool,
    pub(super) source_error: Option<String>,
}

impl StatusReporter {
    pub(super) fn new(task: StreamTask, excluded_routes: BTreeMap<Name, String>) -> Self {
        Self { task, excluded_routes, differences: BTreeMap::new(), retained_log_bytes: None }
    }

    pub(super) fn record_differences(&mut self, route: Name, differences: u64) {
        self.differences.insert(route, differences);
    }

    /// Builds the status, shows it in this process's probes, and returns it.
    pub(super) fn report(
        &self,
        state: StreamState,
        problems: StreamProblems<'_>,
        routes: &mut [Route],
        dead_letters: &DeadLetterQueue,
        now: Instant,
    ) -> StreamStatus {
        let route_statuses = self.route_statuses(routes, dead_letters, now);
        let status = StreamStatus {
            state,
            error: problems.into_message(),
            position: routes.iter().find_map(Route::newest_position).map(ToString::to_string),
            retained_log_bytes: self.retained_log_bytes,
            parked: dead_letters.entries().len(),
            time: self.task.context.clock.now(),
            routes: route_statuses,
        };
        self.task.statuses.lock().insert(self.task.name.clone(), status.clone());
        status
    }

    fn route_statuses(
        &self,
        routes: &mut [Route],
        dead_letters: &DeadLetterQueue,
        now: Instant,
    ) -> BTreeMap<Name, RouteStatus> {
        let mut statuses = BTreeMap::new();
        for route in routes {
            let differences = self.differences.get(route.name()).copied();
            statuses.insert(route.name().clone(), RouteStatus { differences, ..route.status(now) });
        }
        for dead_letter in dead_letters.entries().values() {
            if let Some(route) = &dead_letter.route
                && let Some(status) = statuses.get_mut(route)
            {
                status.parked += 1;
            }
        }
        for (name, cause) in &self.excluded_routes {
            let status = RouteStatus { error: Some(cause.clone()), ..RouteStatus::default() };
            statuses.insert(name.clone(), status);
        }
        statuses
    }
}

impl StreamProblems<'_> {
    fn into_message(self) -> Option<String> {
        if let Some(error) = self.exit_error {
            Some(error.to_string())
        } else if self.has_too_many_dead_letters {
            Some("too many changes are parked: retry or drop them".into())
        } else if self.is_lease_unconfirmed {
            Some("deliveries wait until Redis confirms the lease".into())
        } else {
            self.source_error
        }
    }
}

/// Logs what each route has delivered from a file that was read to its end.
pub(super) fn log_replay_summary(status: &StreamStatus) {
    for (name, RouteStatus { counts, .. }) in &status.routes {
        let received = counts.received;
        if received == 0 {
            tracing::warn!(route = %name, "the file has no change to the route's tables");
        } else {
            tracing::info!(route = %name, received, delivered = counts.delivered, "replayed");
        }
    }
}

/// Shows in this process's probes that it does not lead the stream.
pub(super) fn show_not_leading(task: &StreamTask, state: StreamState, error: Option<String>) {
    let time = task.context.clock.now();
    let status = StreamStatus { state, error, time, ..StreamStatus::default() };
    task.statuses.lock().insert(task.name.clone(), status);
}

/// Adds `error` to the stored status, so that the `status` command shows why no leader starts.
pub(super) async fn save_startup_failure(task: &StreamTask, error: &Error) {
    if task.role != Role::Leader {
        return;
    }
    let store = status_store(&task.context);
    let name = task.name.to_string();
    let mut statuses = store.read::<StreamStatus>().await.unwrap_or_default();
    let Some(last) = statuses.remove(&name) else { return };
    let status =
        StreamStatus { state: StreamState::Stopped, error: Some(error.to_string()), ..last };
    // A failure to write is ignored, because the error is also logged.
    let _ = store.write(None, [(name, Some(status))]).await;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        engine::fixtures::{RouteSetup, dead_letter, name, stream_task},
        state::DeadLetter,
    };

    #[test]
    fn the_status_has_dead_letters_differences_and_excluded_routes() {
        let task = stream_task();
        let excluded = BTreeMap::from([(name("orders"), "no such table".to_owned())]);
        let mut reporter = StatusReporter::new(task.clone(), excluded);
        reporter.record_differences(name("items"), 3);
        let mut dead_letters = DeadLetterQueue::default();
        dead_letters.park(dead_letter("1"));
        dead_letters.park(DeadLetter { route: None, ..dead_letter("2") });

        let routes = &mut [RouteSetup::default().build()];
        let problems = StreamProblems::default();
        let status =
            reporter.report(StreamState::Running, problems, routes, &dead_letters, Instant::now());
        let items = &status.routes[&name("items")];
        assert_eq!((status.parked, items.parked, items.differences), (2, 1, Some(3)));
        assert_eq!(status.routes[&name("orders")].error.as_deref(), Some("no such table"));
        assert_eq!(task.statuses.lock()[&task.name], status);
    }

    #[test]
    fn the_status_shows_the_most_serious_problem() {
        let exit_error = Error::Setup("bad config".into());
        let message = |count: usize| {
            let problems = StreamProblems {
                source_error: Some("source down".into()),
                is_lease_unconfirmed: count > 1,
                has_too_many_dead_letters: count > 2,
                exit_error: (count > 3).then_some(&exit_error),
            };
            problems.into_message().unwrap()
        };
        assert_eq!(message(1), "source down");
        assert!(message(2).contains("lease"));
        assert!(message(3).contains("parked"));
        assert_eq!(message(4), "bad config");
    }
}
