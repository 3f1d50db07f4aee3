//! The steps of a resync, in order. Each step is computed only after the one before it is done.

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::time::Instant;

use crate::{
    config::{Name, TenantFilter},
    engine::batch_writer::BatchWriter,
    error::Result,
    model::{Key, Position, Row},
    origin::RowFilter,
    targets::{TargetRow, keys_not_in_origin},
};

/// The remaining steps of a resync. They do no work unless they are polled, and end at an error.
pub(super) type ResyncSteps = BoxStream<'static, Result<ResyncStep>>;

/// What a route must do before it asks for the next step.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum ResyncStep {
    /// Skip the changes up to this position, because the resync's queries already see them.
    SkipTo(Position),
    /// Wait until everything that was queued so far is delivered.
    Drain,
    Enqueue(Vec<Key>),
    /// Wait until the changes up to this position have been read.
    WaitForPosition(Position),
}

pub(super) struct ResyncPlan {
    pub(super) route: Name,
    pub(super) writer: Arc<BatchWriter>,
    /// The tenants to resync. An empty list stands for all rows.
    pub(super) tenants: Vec<String>,
    pub(super) tenant_filter: TenantFilter,
    /// Whether the stream reads changes during the resync.
    pub(super) is_reading_changes: bool,
}

impl ResyncPlan {
    pub(super) fn into_steps(self) -> ResyncSteps {
        let steps = try_stream! {
            let BatchWriter { target, fetcher } = &*self.writer;
            fetcher.invalidate_cache();
            let visible_position = self.wait_for_origin().await?;
            if let Some(position) = visible_position && self.tenants.is_empty() {
                yield ResyncStep::SkipTo(position);
            }
            // If an older write reached the target after the scan, nothing would remove its row.
            yield ResyncStep::Drain;

            let mut surplus_keys = 0;
            let mut target_chunks = target.resync_candidates(&self.tenants);
            while let Some(existing) = target_chunks.try_next().await? {
                let keys = self.keys_only_in_target(existing).await?;
                surplus_keys += keys.len();
                yield ResyncStep::Enqueue(keys);
            }
            if self.scans_origin() {
                let mut origin_chunks = fetcher.scan(self.scan_columns(), self.row_filter());
                while let Some(rows) = origin_chunks.try_next().await? {
                    yield ResyncStep::Enqueue(self.allowed_keys(&rows));
                }
            }
            yield ResyncStep::Drain;
            if surplus_keys > 0 && self.scans_origin() {
                tracing::warn!(
                    route = %self.route,
                    "removed {surplus_keys} of the target's entries, \
                     because the source has no row for them"
                );
            }

            // The fetched rows may be newer than the changes that were read so far. The target is
            // consistent only once those changes are delivered too.
            let catch_up_position = self.catch_up_position().await?;
            if let Some(position) = catch_up_position {
                yield ResyncStep::WaitForPosition(position);
                yield ResyncStep::Drain;
            }
        };
        steps.boxed()
    }

    /// Waits until queries see all changes so far. Returns the position of the last of them.
    async fn wait_for_origin(&self) -> Result<Option<Position>> {
        let Some(origin) = &self.writer.fetcher.origin else { return Ok(None) };
        let end = origin.current_position().await?;
        origin.wait_until_visible(end.as_ref(), Instant::now()).await?;
        Ok(end)
    }

    /// Returns the end of the origin's log, if the stream is reading that log.
    async fn catch_up_position(&self) -> Result<Option<Position>> {
        match &self.writer.fetcher.origin {
            Some(origin) if self.is_reading_changes => origin.current_position().await,
            _ => Ok(None),
        }
    }

    fn scans_origin(&self) -> bool {
        self.writer.fetcher.origin.is_some() && self.writer.target.capabilities().stores_rows
    }

    /// Returns the keys of `existing`, without those that the scan of the origin will enqueue.
    async fn keys_only_in_target(&self, existing: Vec<TargetRow>) -> Result<Vec<Key>> {
        let keys = existing.into_iter().map(|row| row.key).collect();
        if self.scans_origin() {
            keys_not_in_origin(&self.writer.fetcher, keys).await
        } else {
            Ok(keys)
        }
    }

    /// Returns the columns that the scan needs: the key, and the tenant if any tenant is excluded.
    fn scan_columns(&self) -> Vec<String> {
        let route = &self.writer.fetcher.route;
        let mut columns = route.key_columns().to_vec();
        if !self.tenant_filter.allows_all() {
            columns.extend(route.tenant_column.clone());
        }
        columns
    }

    fn row_filter(&self) -> RowFilter {
        match &self.writer.fetcher.route.tenant_column {
            Some(column) if !self.tenants.is_empty() => {
                RowFilter::Tenants { column: column.clone(), values: self.tenants.clone() }
            }
            _ => RowFilter::All,
        }
    }

    /// Returns the keys of `rows`. It skips rows that have no key or whose tenant is excluded.
    fn allowed_keys(&self, rows: &[Row]) -> Vec<Key> {
        let route = &self.writer.fetcher.route;
        let mut keys = Vec::new();
        for row in rows {
            if let Ok(Some(key)) = row.key(route.key_columns())
                && !self.tenant_filter.excludes_row(row, route.tenant_column.as_deref())
            {
                keys.push(key);
            }
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::{ResyncStep::*, *};
    use crate::engine::fixtures::{RouteSetup, TENANTS, name, position};

    fn plan(setup: RouteSetup) -> ResyncPlan {
        ResyncPlan {
            route: name("items"),
            writer: setup.build().writer().clone(),
            tenants: Vec::new(),
            tenant_filter: TenantFilter::default(),
            is_reading_changes: true,
        }
    }

    async fn steps(plan: ResyncPlan) -> Vec<ResyncStep> {
        plan.into_steps().try_collect().await.unwrap()
    }

    fn enqueue(keys: &[&str]) -> ResyncStep {
        Enqueue(keys.iter().map(|&key| key.into()).collect())
    }

    #[tokio::test]
    async fn a_full_resync_skips_ahead_visits_both_sides_and_then_catches_up() {
        let expected = [
            SkipTo(position(100)),
            Drain,
            enqueue(&["9"]),
            enqueue(&["1", "2"]),
            Drain,
            WaitForPosition(position(100)),
            Drain,
        ];
        assert_eq!(steps(plan(RouteSetup::default())).await, expected);
    }

    #[tokio::test]
    async fn a_resync_of_some_tenants_skips_no_changes() {
        let plan = plan(RouteSetup { settings: TENANTS, ..RouteSetup::default() });
        let plan = ResyncPlan { tenants: vec!["a".into()], ..plan };
        assert_eq!(steps(plan).await[0], Drain);
    }

    #[tokio::test]
    async fn excluded_tenants_are_left_out_and_a_one_shot_process_does_not_catch_up() {
        let mut plan = plan(RouteSetup { settings: TENANTS, ..RouteSetup::default() });
        plan.tenant_filter.deny.insert("a".into());
        plan.is_reading_changes = false;
        assert_eq!(steps(plan).await[3..], [enqueue(&["2"]), Drain]);
    }

    #[tokio::test]
    async fn without_an_origin_a_resync_visits_all_keys_of_the_target() {
        let plan = plan(RouteSetup { has_origin: false, ..RouteSetup::default() });
        assert_eq!(steps(plan).await, [Drain, enqueue(&["1", "9"]), Drain]);
    }
}
