use std::time::Duration;

use tokio::time::Instant;

use crate::config::Priority;

/// The longest that a route waits for those of a higher priority.
const STARVED: Duration = Duration::from_secs(1);

/// What a route has had of its stream's deliveries.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Share {
    /// Grows with each delivery, the more the lower the priority.
    used: u64,
    served: Option<Instant>,
}

/// A route that has a backlog, and a target that works.
#[derive(Debug)]
pub(crate) struct Claim<'a> {
    pub(crate) route: usize,
    pub(crate) priority: Priority,
    pub(crate) is_past_mark: bool,
    /// Whether it could start a delivery now.
    pub(crate) is_ready: bool,
    pub(crate) share: &'a mut Share,
}

/// The route that gets the next delivery. Priorities weigh 4, 2 and 1.
pub(crate) fn choose(claims: &mut [Claim<'_>], now: Instant) -> Option<usize> {
    let urgent = claims.iter().filter(|claim| claim.is_past_mark).map(|claim| claim.priority).max();
    let may_go = |claim: &&mut Claim<'_>| {
        let is_starved = claim.share.served.is_none_or(|served| now - served >= STARVED);
        claim.is_ready && (Some(claim.priority) >= urgent || is_starved)
    };
    // A route that was idle has saved up for one round at most.
    let floor = claims.iter().map(|claim| claim.share.used).max()?.saturating_sub(4);
    let chosen = claims.iter_mut().filter(may_go).min_by_key(|claim| claim.share.used)?;
    let cost = match chosen.priority {
        Priority::High => 1,
        Priority::Normal => 2,
        Priority::Low => 4,
    };
    *chosen.share = Share { used: chosen.share.used.max(floor) + cost, served: Some(now) };
    Some(chosen.route)
}
