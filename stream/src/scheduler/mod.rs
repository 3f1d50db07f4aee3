//! What is delivered next. All of it is pure: the time is an input.
//!
//! A route's `queue` merges changes by key and lets tenants take turns, `pace` holds a rate,
//! `courtesy` holds hot tenants back, and `priority` shares a stream's deliveries among its routes.

mod courtesy;
mod pace;
mod priority;
mod queue;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    courtesy::Courtesy,
    pace::Pace,
    priority::{Claim, Share, choose},
    queue::{Item, Lane, Queue, Taken},
};
