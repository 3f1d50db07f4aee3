//! The steps of a resync. Each is worked out only when the one before is through.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::Gate,
    engine::courier::Courier,
    error::{Result, joined},
    origin::{Selection, Table, key_filter},
    position::Position,
    row::{Key, Row},
};

pub(super) type Steps = BoxStream<'static, Result<Step>>;

pub(super) enum Step {
    /// Pass over the changes up to here, which queries can see.
    Leap(Position),
    /// Wait until all that was queued so far is delivered.
    Drain,
    Offer(Vec<Key>),
    /// Wait until the changes up to here are read.
    Reach(Position),
}

pub(super) struct Plan {
    pub(super) courier: Arc<Courier>,
    /// None stands for all.
    pub(super) tenants: Vec<String>,
    pub(super) gate: Gate,
    pub(super) is_binlog: bool,
    /// Whether changes are being read meanwhile.
    pub(super) catches_up: bool,
}

/// Passes a step on, with a sender that is dropped when the next is wanted.
struct Stepper(mpsc::Sender<(Result<Step>, oneshot::Sender<()>)>);

impl Stepper {
    async fn take(&self, step: Result<Step>) {
        let (through, is_through) = oneshot::channel();
        let _is_aborted_otherwise = self.0.send((step, through)).await;
        let _dropped = is_through.await;
    }
}

impl Plan {
    pub(super) fn steps(self) -> Steps {
        let (sender, receiver) = mpsc::channel(1);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let stepper = Stepper(sender);
            if let Err(error) = self.run(&stepper).await {
                stepper.take(Err(error)).await;
            }
        }));
        let next = |(mut receiver, task, last): (
            mpsc::Receiver<_>,
            AbortOnDropHandle<()>,
            Option<oneshot::Sender<()>>,
        )| async move {
            drop(last);
            let Some((step, through)) = receiver.recv().await else {
                joined(task.await);
                return None;
            };
            Some((step, (receiver, task, Some(through))))
        };
        stream::unfold((receiver, task, None), next).boxed()
    }

    async fn run(&self, stepper: &Stepper) -> Result<()> {
        let Courier { target, fetcher } = &*self.courier;
        let (take, binlog) = (
            async |step| stepper.take(Ok(step)).await,
            fetcher.origin.as_ref().filter(|_| self.is_binlog),
        );
        let reads_rows = fetcher.origin.is_some() && fetcher.route.target.holds_rows();
        fetcher.forget();
        if let Some(origin) = &fetcher.origin {
            let end = if self.is_binlog { Some(origin.end().await?) } else { None };
            origin.await_visible(end.as_ref(), Instant::now()).await?;
            if let Some(end) = end.filter(|_| self.tenants.is_empty()) {
                take(Step::Leap(end)).await;
            }
        }
        // An older write that landed after the scan would leave a row that nothing removes.
        take(Step::Drain).await;
        let mut suspects = target.suspects(&self.tenants);
        while let Some(held) = suspects.try_next().await? {
            let mut keys: Vec<_> = held.into_iter().map(|held| held.key).collect();
            if reads_rows {
                let found = fetcher.rows(&keys, fetcher.route.key()).await?;
                keys.retain(|key| found.get(key).is_none_or(Option::is_none));
            }
            take(Step::Offer(keys)).await;
        }
        if reads_rows {
            let mut rows = fetcher.scan(|table| self.selection(table)).boxed();
            while let Some(rows) = rows.try_next().await? {
                take(Step::Offer(rows.iter().filter_map(|row| self.key_of(row)).collect())).await;
            }
        }
        take(Step::Drain).await;
        // What was fetched may be newer than the changes read so far.
        if let Some(origin) = binlog.filter(|_| self.catches_up) {
            take(Step::Reach(origin.end().await?)).await;
            take(Step::Drain).await;
        }
        Ok(())
    }

    fn selection(&self, table: &Table) -> Result<Selection> {
        let route = &self.courier.fetcher.route;
        let columns = route
            .key()
            .iter()
            .chain(route.tenant_column.iter().filter(|_| !self.gate.is_open()))
            .cloned()
            .collect();
        let tenants: Vec<Key> = self.tenants.iter().map(|tenant| tenant.as_str().into()).collect();
        let filter = match &route.tenant_column {
            Some(column) if !tenants.is_empty() => key_filter(&[table.column(column)?], &tenants)
                .or(Some(("FALSE".into(), Vec::new()))),
            _ => None,
        };
        Ok(Selection { columns, filter })
    }

    fn key_of(&self, row: &Row) -> Option<Key> {
        let route = &self.courier.fetcher.route;
        row.key(route.key())
            .ok()?
            .filter(|_| !self.gate.shuts_out(row, route.tenant_column.as_deref()))
    }
}
