//! How streams are doing: in the store for `status`, and in memory for the probes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use snapsync_common::{
    Timestamp,
    format::Document,
    net::metrics::{Counters, Scrape, StatusProvider},
};

use crate::{
    Host,
    config::Name,
    error::Result,
    ledger::{Ledger, Part},
};

/// A leader that has not reported for this long is taken to be gone.
const SILENCE: Duration = Duration::from_secs(5);

/// What a stream's leader last said.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct StreamStatus {
    /// Whether it runs.
    pub state: State,
    /// Why it cannot read its source, or why it stopped.
    pub error: Option<String>,
    /// How far it has read the binlog.
    pub position: Option<String>,
    /// How many changes are parked, unreadable messages included.
    pub parked: usize,
    /// When it said so.
    pub time: Timestamp,
    /// Its routes.
    pub routes: BTreeMap<Name, RouteStatus>,
}

/// Whether a stream runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It runs.
    Running,
    /// Another process leads it. Only this process's probes show that.
    Standby,
    /// It has come to the end of its file.
    Finished,
    /// It was stopped, or its leader has gone silent.
    #[default]
    #[serde(other)]
    Stopped,
}

/// How one route is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RouteStatus {
    /// The age of its oldest change that is not delivered.
    pub lag_seconds: f64,
    /// How many keys wait or are in flight.
    pub backlog: usize,
    /// How many of its changes are parked.
    pub parked: usize,
    /// Whether it is reading its source afresh, or some tenants of it.
    pub resyncing: bool,
    /// Why it cannot deliver.
    pub error: Option<String>,
    /// What has become of its changes.
    #[serde(flatten)]
    pub counts: Counts,
    /// The tenants with the largest backlogs, and those in the overflow lane: 10 at most.
    pub tenants: Vec<TenantStatus>,
    /// How many differences its last scheduled comparison left.
    pub differences: Option<u64>,
}

/// Counts since the leader began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counts {
    /// Changes to the route's tables.
    pub received: u64,
    /// Those that changed no column that matters, or whose tenant was shut out.
    pub dropped: u64,
    /// Those that joined a change which was waiting.
    pub merged: u64,
    /// Keys that were delivered.
    pub delivered: u64,
    /// Deliveries that failed.
    pub failures: u64,
    /// Resyncs that were completed, the backfill included.
    pub resyncs: u64,
}

/// A busy tenant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TenantStatus {
    /// The value of the tenant column.
    pub tenant: String,
    /// How many of its keys wait.
    pub backlog: usize,
    /// Whether it is in the overflow lane.
    pub overflow: bool,
}

impl Document for StreamStatus {
    const NAME: &str = "stream status";
}

impl Part for StreamStatus {
    const PART: &str = "status";
}

impl StreamStatus {
    /// Every stream that has run in the namespace.
    pub async fn read_all(host: &Host) -> Result<BTreeMap<String, Self>> {
        let (mut all, now) = (registry(host).read::<Self>().await?, host.clock.now());
        for status in all.values_mut() {
            if status.state == State::Running && now.since(status.time) > SILENCE {
                status.state = State::Stopped;
            }
        }
        Ok(all)
    }
}

pub(crate) fn registry(host: &Host) -> Ledger {
    Ledger::new(host, "streams")
}

/// The streams of this process, for its probes.
#[derive(Clone, Debug, Default)]
pub struct Board(pub(crate) Arc<Mutex<BTreeMap<Name, StreamStatus>>>);

type Reading<T> = (&'static str, &'static str, fn(&T) -> f64);

const STREAM_GAUGES: [Reading<StreamStatus>; 3] = [
    ("leading", "1 if this process leads the stream", |s| (s.state == State::Running).into()),
    ("source_failing", "1 if the source cannot be read", |s| s.error.is_some().into()),
    ("parked", "Changes that wait for a person", |s| s.parked as f64),
];
const ROUTE_GAUGES: [Reading<RouteStatus>; 5] = [
    ("lag_seconds", "The age of the oldest undelivered change", |r| r.lag_seconds),
    ("backlog", "Keys that wait or are in flight", |r| r.backlog as f64),
    ("resyncing", "1 during a backfill or a resync", |r| r.resyncing.into()),
    ("target_failing", "1 while deliveries fail", |r| r.error.is_some().into()),
    ("differences", "What the last scheduled verify left", |r| r.differences.unwrap_or(0) as f64),
];
const ROUTE_COUNTERS: [Reading<Counts>; 6] = [
    ("received", "Changes to the route's tables", |c| c.received as f64),
    ("dropped", "Changes that were irrelevant or shut out", |c| c.dropped as f64),
    ("merged", "Changes that joined a waiting one", |c| c.merged as f64),
    ("delivered", "Keys delivered", |c| c.delivered as f64),
    ("failures", "Deliveries that failed", |c| c.failures as f64),
    ("resyncs", "Backfills and resyncs completed", |c| c.resyncs as f64),
];

impl StatusProvider for Board {
    fn describe(&self) -> (&'static str, serde_json::Value) {
        ("streams", serde_json::json!(*self.0.lock()))
    }

    fn measure(&self, scrape: &mut Scrape) {
        scrape.prefix = "snapsync_stream";
        let streams = self.0.lock();
        let routes = || {
            streams.iter().flat_map(|(stream, status)| {
                let labels = move |route: &Name| {
                    [("stream", stream.to_string()), ("route", route.to_string())]
                };
                status.routes.iter().map(move |(route, status)| (labels(route), status))
            })
        };
        for (name, help, read) in STREAM_GAUGES {
            scrape.gauges(
                name,
                help,
                streams.iter().map(|(name, s)| ([("stream", name.to_string())], read(s))),
            );
        }
        for (name, help, read) in ROUTE_GAUGES {
            scrape.gauges(name, help, routes().map(|(labels, route)| (labels, read(route))));
        }
        for (name, help, read) in ROUTE_COUNTERS {
            let counters = Counters::default();
            routes().for_each(|(labels, route)| {
                _ = counters.get_or_create(&labels).inc_by(read(&route.counts) as u64)
            });
            scrape.add(name, help, counters);
        }
        let tenants = routes().flat_map(|([stream, route], status)| {
            status.tenants.iter().map(move |TenantStatus { tenant, backlog, overflow }| {
                let lane = if *overflow { "overflow" } else { "normal" };
                (
                    [
                        stream.clone(),
                        route.clone(),
                        ("tenant", tenant.clone()),
                        ("lane", lane.into()),
                    ],
                    *backlog as f64,
                )
            })
        });
        scrape.gauges("tenant_backlog", "Keys that wait, for the hottest tenants", tenants);
    }
}
