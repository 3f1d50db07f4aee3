//! Shares a stream's requests among its routes, by their priorities.

use std::time::Duration;

use tokio::time::Instant;

use crate::config::Priority;

/// The longest time that a route waits for routes of a higher priority.
const MAX_PRIORITY_WAIT: Duration = Duration::from_secs(1);
/// How far a route's total cost may stay behind the highest one. It equals the cost of one request
/// of low priority, so a route that was idle is ahead of the others for one round at most.
const MAX_CREDIT: u64 = 4;

/// How much of its stream's capacity a route has used.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RouteUsage {
    /// The sum of [`request_cost`] over the route's requests.
    total_cost: u64,
    last_chosen: Option<Instant>,
}

/// A route that competes for the stream's next request.
#[derive(Debug)]
pub(crate) struct RouteCandidate<'a> {
    pub(crate) route_index: usize,
    pub(crate) priority: Priority,
    /// Whether its backlog is so large that routes of a lower priority must wait.
    pub(crate) is_past_high_water_mark: bool,
    /// Whether it could start a request now.
    pub(crate) is_ready: bool,
    pub(crate) usage: &'a mut RouteUsage,
}

/// Returns the index of the route that gets the next request, and adds that to the route's usage.
///
/// Routes of high, normal and low priority get requests in the ratio 4 : 2 : 1.
pub(crate) fn choose_route(candidates: &mut [RouteCandidate<'_>], now: Instant) -> Option<usize> {
    let min_priority = candidates
        .iter()
        .filter(|candidate| candidate.is_past_high_water_mark)
        .map(|candidate| candidate.priority)
        .max();
    let is_eligible = |candidate: &&mut RouteCandidate<'_>| {
        let last_chosen = candidate.usage.last_chosen;
        let is_starved = last_chosen.is_none_or(|time| now - time >= MAX_PRIORITY_WAIT);
        let has_priority = min_priority.is_none_or(|min| candidate.priority >= min);
        candidate.is_ready && (has_priority || is_starved)
    };
    let highest_cost = candidates.iter().map(|candidate| candidate.usage.total_cost).max()?;
    let eligible = candidates.iter_mut().filter(is_eligible);
    let chosen = eligible.min_by_key(|candidate| candidate.usage.total_cost)?;

    let cost_so_far = chosen.usage.total_cost.max(highest_cost.saturating_sub(MAX_CREDIT));
    chosen.usage.total_cost = cost_so_far + request_cost(chosen.priority);
    chosen.usage.last_chosen = Some(now);
    Some(chosen.route_index)
}

fn request_cost(priority: Priority) -> u64 {
    match priority {
        Priority::High => 1,
        Priority::Normal => 2,
        Priority::Low => 4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ready(route_index: usize, priority: Priority, usage: &mut RouteUsage) -> RouteCandidate<'_> {
        RouteCandidate {
            route_index,
            priority,
            is_past_high_water_mark: false,
            is_ready: true,
            usage,
        }
    }

    #[test]
    fn priorities_share_by_weight_and_are_strict_past_the_high_water_mark() {
        let count_requests = |is_past_high_water_mark: bool| {
            let priorities = [Priority::High, Priority::Normal, Priority::Low];
            let mut usages = [RouteUsage::default(); 3];
            let mut counts = [0; 3];
            let start = Instant::now();
            for millis in 0..2800 {
                let candidate = |(index, usage)| RouteCandidate {
                    is_past_high_water_mark,
                    ..ready(index, priorities[index], usage)
                };
                let mut candidates: Vec<_> = usages.iter_mut().enumerate().map(candidate).collect();
                let now = start + Duration::from_millis(millis);
                counts[choose_route(&mut candidates, now).unwrap()] += 1;
            }
            counts
        };
        assert_eq!(count_requests(false), [1600, 800, 400]);
        assert_eq!(count_requests(true), [2794, 3, 3]);
    }

    #[test]
    fn a_route_that_was_idle_is_ahead_for_one_round_only() {
        let now = Instant::now();
        let mut busy = RouteUsage { total_cost: 1000, last_chosen: Some(now) };
        let mut idle = RouteUsage::default();
        let mut candidates =
            [ready(0, Priority::Normal, &mut busy), ready(1, Priority::Normal, &mut idle)];
        let chosen = [(); 5].map(|()| choose_route(&mut candidates, now).unwrap());
        assert_eq!(chosen, [1, 1, 0, 1, 0]);
    }

    #[test]
    fn a_busy_route_past_its_mark_blocks_lower_priorities_for_a_limited_time() {
        let now = Instant::now();
        let mut high = RouteUsage::default();
        let mut low = RouteUsage { total_cost: 0, last_chosen: Some(now) };
        let busy = RouteCandidate {
            is_past_high_water_mark: true,
            is_ready: false,
            ..ready(0, Priority::High, &mut high)
        };
        let mut candidates = [busy, ready(1, Priority::Low, &mut low)];
        assert_eq!(choose_route(&mut candidates, now), None);
        assert_eq!(choose_route(&mut candidates, now + MAX_PRIORITY_WAIT), Some(1));
    }
}
