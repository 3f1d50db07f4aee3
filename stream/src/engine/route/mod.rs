//! The state of one route. A route does no I/O: the leader runs its requests as tasks.
//!
//! A [`Route`] consists of these parts, and of its [`OffsetTracker`]:
//! - `backlog` has the changes that are not delivered yet.
//! - `throttle` limits the requests to the target.
//! - `retries` decides when and how a failed request is repeated.
//! - `resync_state` tracks the resyncs that are pending or running.
//!
//! These files move changes between the parts:
//! - `changes` adds the source's changes to the backlog, after `transform` has turned them into
//!   operations on keys.
//! - `dispatch` starts requests, and `results` handles their results.
//! - `resync` restores missed changes, in the steps that `resync_plan` yields.
//! - `status` reports how the route is doing.

mod backlog;
mod changes;
mod dispatch;
mod results;
mod resync;
mod resync_plan;
mod resync_state;
mod retries;
mod status;
#[cfg(test)]
mod tests;
mod throttle;
mod transform;

use std::sync::Arc;

use snapsync_common::Clock;
use tokio::time::Instant;

use self::{backlog::Backlog, resync_state::ResyncState, retries::RetryState, throttle::Throttle};
pub(super) use self::{results::WriteResult, resync_state::StepResult};
use super::{Role, batch_writer::BatchWriter, offsets::OffsetTracker, scheduler::Lane};
use crate::{
    config::{FlowControl, Name, RouteConfig},
    model::{Offset, TableSchema, schema_fingerprint},
    state::{Checkpoint, ResyncScope, RouteCounts},
    targets::TargetCapabilities,
};

pub(super) struct Route {
    name: Name,
    writer: Arc<BatchWriter>,
    /// The current flow control. The copy in [`Self::config`] is not updated by a reload.
    flow: FlowControl,
    role: Role,
    clock: Clock,
    /// The route's checkpoint, without the position and the pending resync.
    base_checkpoint: Checkpoint,
    offsets: OffsetTracker,
    backlog: Backlog,
    resync: ResyncState,
    throttle: Throttle,
    retries: RetryState,
    counts: RouteCounts,
}

impl Route {
    /// Creates a route that resumes from `checkpoint`.
    pub(super) fn new(
        name: Name,
        writer: BatchWriter,
        mut checkpoint: Checkpoint,
        role: Role,
        clock: Clock,
        now: Instant,
    ) -> Self {
        checkpoint.state_token = writer.target.state_token();
        let offsets = OffsetTracker::new(checkpoint.position.take());
        let resync = ResyncState::new(std::mem::take(&mut checkpoint.pending_resync));
        // The route starts with the checkpoint's tenant filter and then changes to the configured
        // one. This resyncs the tenants that the checkpoint excludes and the config now allows.
        let tenant_filter = checkpoint.tenant_filter.clone();
        let mut route = Self {
            name,
            writer: Arc::new(writer),
            flow: FlowControl { tenant_filter, ..FlowControl::default() },
            role,
            clock,
            base_checkpoint: checkpoint,
            offsets,
            backlog: Backlog::new(),
            resync,
            throttle: Throttle::new(now),
            retries: RetryState::new(now),
            counts: RouteCounts::default(),
        };
        route.set_flow_control(route.config().flow.clone());
        route
    }

    pub(super) fn name(&self) -> &Name {
        &self.name
    }

    pub(super) fn writer(&self) -> &Arc<BatchWriter> {
        &self.writer
    }

    pub(super) fn config(&self) -> &RouteConfig {
        &self.writer.fetcher.route
    }

    fn capabilities(&self) -> &TargetCapabilities {
        self.writer.target.capabilities()
    }

    /// Returns true if each write must consist of whole transactions.
    fn is_atomic(&self) -> bool {
        let config = self.config();
        let capabilities = self.capabilities();
        let has_plain_rows = config.fetch.is_none() && config.tenant_column.is_none();
        capabilities.may_hold_batches || (capabilities.atomic_batches && has_plain_rows)
    }

    /// Applies new flow control. A tenant that becomes allowed is resynced, because the route has
    /// dropped its changes until now.
    pub(super) fn set_flow_control(&mut self, flow: FlowControl) {
        let old_filter = std::mem::replace(&mut self.flow, flow).tenant_filter;
        let new_filter = self.flow.tenant_filter.clone();
        if new_filter != old_filter && self.can_resync() {
            let is_excluded =
                |lane: &Lane| matches!(lane, Lane::Tenant(tenant) if !new_filter.allows(tenant));
            self.backlog.drop_waiting(is_excluded, &self.flow);
            let scope = match new_filter.newly_allowed_since(&old_filter) {
                Some(tenants) => ResyncScope::for_tenants(tenants),
                None => ResyncScope::all(),
            };
            self.request_resync(scope, "tenants were let in");
        }
        self.base_checkpoint.tenant_filter = new_filter;
    }

    /// Returns the checkpoint from which the route could resume without losing a change.
    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            position: self.offsets.committable_offset().position.as_deref().cloned(),
            pending_resync: self.resync.unfinished_scope(),
            ..self.base_checkpoint.clone()
        }
    }

    /// Returns the offset up to which every change is delivered or parked.
    pub(super) fn committable_offset(&self) -> Offset {
        self.offsets.committable_offset()
    }

    /// Returns an id that comes after all the changes that the route has received so far.
    pub(super) fn next_batch_id(&self) -> u64 {
        self.offsets.next_batch_id()
    }

    /// Returns true if the batches before `batch_id` are delivered, and no resync is unfinished.
    pub(super) fn has_delivered_before(&self, batch_id: u64) -> bool {
        self.offsets.is_drained_before(batch_id, None) && !self.resync.is_unfinished()
    }

    /// Returns true if every change is delivered, and no resync is unfinished.
    pub(super) fn has_delivered_all(&self) -> bool {
        self.has_delivered_before(u64::MAX)
    }

    /// Returns true if a shutdown need not wait for this route. No request is in flight, and the
    /// target is failing, or all is delivered, or a transaction waits for more from the source.
    pub(super) fn is_idle(&self) -> bool {
        self.throttle.in_flight() == 0
            && (self.retries.is_failing()
                || self.offsets.is_drained()
                || self.backlog.staged_len() > 0)
    }

    /// Returns true if the backlog will shrink while the source is not read.
    pub(super) fn is_draining(&self) -> bool {
        !self.retries.is_failing() && self.backlog.staged_len() <= self.backlog.queue().len()
    }

    /// Returns about how much memory [`Self::replace_backlog_with_resync`] could free.
    pub(super) fn backlog_bytes(&self) -> usize {
        self.backlog.change_bytes(&self.flow)
    }
}

/// Returns a hash of the columns of those `tables` that `route` follows.
pub(super) fn route_schema_fingerprint(route: &RouteConfig, tables: &[Arc<TableSchema>]) -> String {
    schema_fingerprint(tables.iter().filter(|table| route.follows(&table.name)))
}
