//! The start of a term: where each route goes on, and so where the source is read from.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use snapsync_common::store::Lease;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    Assignment, Role,
    books::Books,
    courier::Courier,
    route::{Route, schema_of},
    term::{Inlet, Term},
};
use crate::{
    Error, Finding, Parked,
    capture::{
        Outlet, Reader, Start, {self},
    },
    check::binlog_findings,
    checkpoint::{Checkpoint, Debts},
    config::{Name, RouteConfig, StreamConfig, Transport},
    error::{Result, joined},
    fetch::Fetcher,
    ledger::Ledger,
    origin::{Database, Table},
    parked::Lot,
    position::Position,
    targets::{
        Opening, {self},
    },
};

/// A binlog's tables, and where it ended after they were read.
struct Binlog {
    database: Arc<Database>,
    tables: Vec<Arc<Table>>,
    end: Position,
}

pub(super) async fn start(
    assignment: &Assignment,
    mut config: StreamConfig,
    ledger: &Ledger,
    lease: &Lease,
) -> Result<Term> {
    let origin = config.source.origin.as_ref().map(Database::new).transpose()?.map(Arc::new);
    let (mut binlog, mut unfit) = (None, BTreeMap::new());
    if let (Transport::Binlog { .. }, Some(database)) = (&config.source.transport, origin.clone()) {
        unfit = leave_out_unfit(&database, &mut config).await?;
        binlog = Some(inspect(database, &config).await?);
    }
    let (mut saved, mut routes) = (ledger.read::<Checkpoint>().await?, Vec::new());
    for (name, route) in &config.routes {
        let route = Arc::new(route.clone());
        let target = match &assignment.target {
            Some(target) => target.clone(),
            None => {
                targets::build(&assignment.host, format!("{}.{name}", assignment.name), &route)?
            }
        };
        let opening = target.open(saved.remove(name.as_str())).await?;
        let (checkpoint, cause) = resume(opening, &route, binlog.as_ref()).await?;
        let courier = Courier { target, fetcher: Fetcher::new(route, origin.clone())? };
        let mut route = Route::new(name.clone(), courier, checkpoint, assignment);
        match cause {
            Cause::None => {}
            Cause::FirstStart if origin.is_none() => {}
            Cause::FirstStart => route.backfill(),
            Cause::Loss(cause) => route.owe(Debts::all(), &cause),
        }
        routes.push(route);
    }
    // A route that comes back later must not go on as if it had missed nothing.
    if assignment.role == Role::Leader {
        ledger.write::<Checkpoint>(Some(lease), saved.into_keys().map(|name| (name, None))).await?;
    }
    let lot = Lot::new(ledger.read::<Parked>().await?);
    let inlet = connect(assignment, &config, binlog, &mut routes);
    Ok(Term::new(
        assignment.clone(),
        config,
        routes,
        unfit,
        lot,
        Books::new(ledger, lease, assignment),
        inlet,
    ))
}

/// Takes the routes whose tables cannot be followed out of `config`, so that the others can run.
async fn leave_out_unfit(
    database: &Database,
    config: &mut StreamConfig,
) -> Result<BTreeMap<Name, String>> {
    if let Some(cause) = fatal(binlog_findings(database, config).await?) {
        return Err(Error::Setup(cause));
    }
    let mut unfit = BTreeMap::new();
    for (name, route) in &config.routes {
        if let Some(cause) = fatal(database.table_findings(route, true).await?) {
            unfit.insert(name.clone(), cause);
        }
    }
    config.routes.retain(|name, _| !unfit.contains_key(name));
    if config.routes.is_empty() {
        return Err(Error::Setup(Vec::from_iter(unfit.into_values()).join("\n")));
    }
    for (name, cause) in &unfit {
        tracing::error!(route = %name, "left out until the next reload: {cause}");
    }
    Ok(unfit)
}

/// Logs the warnings among `findings`, and gives the rest.
fn fatal(findings: Vec<Finding>) -> Option<String> {
    let mut causes = Vec::new();
    for Finding { is_fatal, message } in findings {
        if is_fatal { causes.push(message) } else { tracing::warn!("{message}") }
    }
    (!causes.is_empty()).then(|| causes.join("\n"))
}

async fn inspect(database: Arc<Database>, config: &StreamConfig) -> Result<Binlog> {
    let mut tables = Vec::new();
    loop {
        // The columns must be those at `end`, so they are read on both sides of it.
        let end = database.end().await?;
        if std::mem::replace(&mut tables, database.tables(config.patterns()).await?) == tables {
            return Ok(Binlog { database, tables, end });
        }
    }
}

/// Why a route must read its source afresh.
enum Cause {
    None,
    FirstStart,
    Loss(String),
}

async fn resume(
    opening: Opening,
    route: &RouteConfig,
    binlog: Option<&Binlog>,
) -> Result<(Checkpoint, Cause)> {
    let fresh = Checkpoint {
        position: binlog.map(|binlog| binlog.end.clone()),
        gate: route.flow.gate.clone(),
        identity: route.identity(),
        schema: binlog.map(|binlog| schema_of(route, &binlog.tables)),
        ..Checkpoint::default()
    };
    let saved = match opening {
        Opening::Resume(saved) => *saved,
        Opening::Fill => return Ok((fresh, Cause::FirstStart)),
        Opening::Fresh => return Ok((fresh, Cause::None)),
    };
    let loss = match (&saved.position, binlog) {
        _ if saved.debts.all => "the last resync was cut short".into(),
        _ if saved.identity != fresh.identity => {
            "the route's tables, key or target have changed".into()
        }
        (Some(_), None) | (None, Some(_)) => "the stream has another kind of source".into(),
        _ if saved.schema != fresh.schema => "the columns have changed since the checkpoint".into(),
        (Some(position), Some(binlog)) if !binlog.database.can_resume(position).await? => {
            format!(
                "the binlog no longer goes on from {position}: it was purged, or the primary has changed"
            )
        }
        _ => return Ok((saved, Cause::None)),
    };
    Ok((fresh, Cause::Loss(loss)))
}

/// Starts to read the source, from the place of the route that is furthest behind.
fn connect(
    assignment: &Assignment,
    config: &StreamConfig,
    binlog: Option<Binlog>,
    routes: &mut [Route],
) -> Inlet {
    let ((batches, receiver), (settle, settled)) = (mpsc::channel(4), watch::channel(0));
    let (trouble, troubled) = watch::channel(None);
    let (outlet, source) = (Outlet { batches, settled, trouble }, config.source.clone());
    let read: BoxFuture<'static, Result<()>> = match (binlog, &source.transport) {
        _ if assignment.role != Role::Leader => {
            std::future::pending().map(move |never| (never, outlet).0).boxed()
        }
        (Some(Binlog { database, tables, end }), &Transport::Binlog { server_id }) => {
            let places: Vec<_> = routes
                .iter()
                .map(|route| route.checkpoint().position.unwrap_or(end.clone()))
                .collect();
            let position = places
                .iter()
                .fold(&end, |lowest, place| if lowest.covers(place) { place } else { lowest })
                .clone();
            let mut trusted = Vec::new();
            for (route, place) in routes.iter_mut().zip(places) {
                if !place.covers(&position) {
                    route.owe(
                        Debts::all(),
                        "its checkpoint lies in another history than the other routes'",
                    );
                }
                trusted.extend(
                    route
                        .config()
                        .tables
                        .iter()
                        .map(|followed| (followed.table.clone(), place.clone())),
                );
            }
            let start = Start {
                position,
                patterns: config.patterns().cloned().collect(),
                tables,
                trusted,
                end,
            };
            Reader::new(database, server_id, start, outlet).run().boxed()
        }
        _ => {
            let group = format!("{}.{}", assignment.host.store.namespace(), assignment.name);
            capture::read_messages(source.transport, source.dialect, group, outlet).boxed()
        }
    };
    let reader = AbortOnDropHandle::new(tokio::spawn(read.in_current_span())).map(joined).boxed();
    Inlet { batches: receiver, settle, trouble: troubled, reader }
}
