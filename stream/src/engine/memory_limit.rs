//! Decides what happens when backlogs grow too large: the source waits, or a backlog is dropped.
//!
//! A backlog is only dropped in exchange for a resync, which restores its changes later.

use std::time::Duration;

use super::route::Route;
use crate::config::StreamConfig;

/// How long one backlog may keep a broker from sending, before a resync replaces it.
const MAX_BROKER_DELAY: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub(super) enum MemoryDecision {
    /// The backlogs are within the limit.
    WithinLimit,
    /// The stream must stop reading until the backlogs have shrunk.
    PauseSource,
    /// The route with this index must replace its backlog with a resync.
    DropBacklog(usize),
}

/// Decides how to keep the backlogs of `routes` within their half of the stream's memory.
pub(super) fn decide(config: &StreamConfig, routes: &[Route]) -> MemoryDecision {
    let limit = config.memory.as_u64() as usize / 2;
    let used: usize = routes.iter().map(Route::backlog_bytes).sum();
    if used <= limit {
        return MemoryDecision::WithinLimit;
    }
    let largest = routes.iter().enumerate().max_by_key(|(_, route)| route.backlog_bytes());
    let Some((index, largest)) = largest else { return MemoryDecision::PauseSource };
    let can_wait = largest.is_draining() && !backlog_can_block_others(config, routes);
    if can_wait || !largest.can_drop_backlog() {
        MemoryDecision::PauseSource
    } else {
        MemoryDecision::DropBacklog(index)
    }
}

/// Returns the index of the route that must drop its backlog, when a broker has stopped sending
/// because too many messages are not acknowledged.
pub(super) fn route_blocking_broker(config: &StreamConfig, routes: &[Route]) -> Option<usize> {
    if !backlog_can_block_others(config, routes) {
        return None;
    }
    let candidates = routes.iter().enumerate().filter(|(_, route)| route.can_drop_backlog());
    let (index, slowest) = candidates.max_by_key(|(_, route)| route.lag())?;
    (slowest.lag() > MAX_BROKER_DELAY).then_some(index)
}

/// Returns true if a pause of the source for one backlog would delay another route or tenant.
/// A delay does not matter in a replay.
fn backlog_can_block_others(config: &StreamConfig, routes: &[Route]) -> bool {
    let has_tenants = |route: &Route| route.config().tenant_column.is_some();
    !config.source.is_replay() && (routes.len() > 1 || routes.iter().any(has_tenants))
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;
    use snapsync_common::Timestamp;
    use tokio::time::Instant;

    use super::{MemoryDecision::*, *};
    use crate::{
        Error,
        config::Transport,
        engine::fixtures::{
            RouteSetup, TENANTS, WALL_TIME, batch, fail_next_write, insert, read_batch,
            stream_config,
        },
        model::EventBatch,
    };

    fn route_with_keys(setup: RouteSetup, count: u64) -> Route {
        let mut route = setup.build();
        read_batch(&mut route, 20, (0..count).map(|id| insert(id, "a")));
        route
    }

    fn route_with_lag(millis: u64) -> Route {
        let mut route = RouteSetup::default().build();
        let time = Some(Timestamp(WALL_TIME.0 - millis));
        let batch = EventBatch { time, ..batch(20, [insert(1, "a")]) };
        route.process_batch(&batch, &mut Default::default(), Instant::now());
        route
    }

    fn with_memory(bytes: usize) -> StreamConfig {
        StreamConfig { memory: ByteSize::b(bytes as u64), ..stream_config("") }
    }

    #[test]
    fn a_single_route_pauses_the_source_above_half_of_the_memory() {
        let routes = [route_with_keys(RouteSetup::default(), 5)];
        let used = routes[0].backlog_bytes();
        assert_eq!(decide(&with_memory(2 * used), &routes), WithinLimit);
        assert_eq!(decide(&with_memory(2 * used - 1), &routes), PauseSource);
    }

    #[test]
    fn the_largest_backlog_is_dropped_if_it_would_delay_another_route_or_tenant() {
        let routes = [2, 5, 3].map(|count| route_with_keys(RouteSetup::default(), count));
        assert_eq!(decide(&with_memory(0), &routes), DropBacklog(1));
        let routes = [route_with_keys(RouteSetup { settings: TENANTS, ..Default::default() }, 5)];
        assert_eq!(decide(&with_memory(0), &routes), DropBacklog(0));
    }

    #[test]
    fn a_replay_pauses_even_if_it_has_several_routes() {
        let routes = [2, 5].map(|count| route_with_keys(RouteSetup::default(), count));
        let mut config = with_memory(0);
        config.source.transport = Transport::File("changes.json".into());
        assert_eq!(decide(&config, &routes), PauseSource);
    }

    #[test]
    fn a_failing_route_drops_its_backlog_only_if_it_can_resync() {
        for (has_origin, expected) in [(true, DropBacklog(0)), (false, PauseSource)] {
            let mut route = route_with_keys(RouteSetup { has_origin, ..Default::default() }, 5);
            fail_next_write(&mut route, Error::Unavailable("down".into()));
            assert_eq!(decide(&with_memory(0), &[route]), expected);
        }
    }

    #[test]
    fn the_slowest_of_several_routes_is_dropped_once_it_has_blocked_a_broker_too_long() {
        let config = stream_config("");
        assert_eq!(route_blocking_broker(&config, &[3000, 2500].map(route_with_lag)), Some(0));
        assert_eq!(route_blocking_broker(&config, &[2000, 100].map(route_with_lag)), None);
        assert_eq!(route_blocking_broker(&config, &[route_with_lag(3000)]), None);
    }
}
