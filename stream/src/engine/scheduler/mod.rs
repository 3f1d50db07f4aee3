//! Decides what is delivered next. Nothing here does I/O, and the time is an input.
//!
//! - `queue` merges a route's changes by key, and lets tenants take turns. `item` is one key.
//! - `rate_limiter` enforces a rate.
//! - `throttle` slows hot tenants down while other tenants use the same target.
//! - `priority` shares a stream's requests among its routes.

mod item;
mod priority;
mod queue;
mod rate_limiter;
#[cfg(test)]
mod tests;
mod throttle;

pub(crate) use self::{
    item::{Lane, QueueItem},
    priority::{RouteCandidate, RouteUsage, choose_route},
    queue::{Dequeued, KeyQueue},
    rate_limiter::RateLimiter,
    throttle::OverflowThrottle,
};
