//! The Prometheus output and the status page of the streams in this process.

use snapsync_common::net::metrics::{Counters, Scrape, StatusProvider};

use crate::state::{RouteCounts, RouteStatus, StreamState, StreamStatus, StreamStatuses};

/// The definition of a metric whose value is read from a `T`.
struct Metric<T> {
    name: &'static str,
    help: &'static str,
    value: fn(&T) -> f64,
}

const STREAM_GAUGES: [Metric<StreamStatus>; 3] = [
    Metric {
        name: "leading",
        help: "1 if this process leads the stream",
        value: |stream| (stream.state == StreamState::Running).into(),
    },
    Metric {
        name: "source_failing",
        help: "1 if the source cannot be read",
        value: |stream| stream.error.is_some().into(),
    },
    Metric {
        name: "parked",
        help: "Changes that wait for a person",
        value: |stream| stream.parked as f64,
    },
];

const ROUTE_GAUGES: [Metric<RouteStatus>; 10] = [
    Metric {
        name: "lag_seconds",
        help: "The age of the oldest undelivered change",
        value: |route| route.lag_seconds,
    },
    Metric {
        name: "normal_lag_seconds",
        help: "The age of the oldest undelivered change in the normal lane",
        value: RouteStatus::alert_lag_seconds,
    },
    Metric {
        name: "overflow_lag_seconds",
        help: "How far hot tenants and large fan-outs are behind",
        value: |route| route.overflow_lag_seconds,
    },
    Metric {
        name: "backlog",
        help: "Keys that wait or are in flight",
        value: |route| route.backlog as f64,
    },
    Metric {
        name: "resyncing",
        help: "1 during a backfill or a resync",
        value: |route| route.resyncing.into(),
    },
    Metric {
        name: "resync_done_rows",
        help: "Rows that the running resync has delivered",
        value: |route| route.progress.map_or(0, |progress| progress.done) as f64,
    },
    Metric {
        name: "resync_estimated_rows",
        help: "Rows that the running resync has in all, as the database estimates them",
        value: |route| route.progress.and_then(|progress| progress.total).unwrap_or(0) as f64,
    },
    Metric {
        name: "fan_outs",
        help: "Changes to lookup tables whose many documents are being delivered",
        value: |route| route.fan_outs as f64,
    },
    Metric {
        name: "target_failing",
        help: "1 while deliveries fail",
        value: |route| route.error.is_some().into(),
    },
    Metric {
        name: "differences",
        help: "What the last scheduled verify left",
        value: |route| route.differences.unwrap_or(0) as f64,
    },
];

const ROUTE_COUNTERS: [Metric<RouteCounts>; 6] = [
    Metric {
        name: "received",
        help: "Changes to the route's tables",
        value: |counts| counts.received as f64,
    },
    Metric {
        name: "dropped",
        help: "Changes that were irrelevant or shut out",
        value: |counts| counts.dropped as f64,
    },
    Metric {
        name: "merged",
        help: "Changes that joined a waiting one",
        value: |counts| counts.merged as f64,
    },
    Metric { name: "delivered", help: "Keys delivered", value: |counts| counts.delivered as f64 },
    Metric {
        name: "failures",
        help: "Deliveries that failed",
        value: |counts| counts.failures as f64,
    },
    Metric {
        name: "resyncs",
        help: "Backfills and resyncs completed",
        value: |counts| counts.resyncs as f64,
    },
];

/// A route's status, with its `stream` and `route` labels.
struct LabeledRoute<'a> {
    labels: [(&'static str, String); 2],
    status: &'a RouteStatus,
}

impl StatusProvider for StreamStatuses {
    fn describe(&self) -> (&'static str, serde_json::Value) {
        ("streams", serde_json::json!(*self.lock()))
    }

    fn measure(&self, scrape: &mut Scrape) {
        scrape.prefix = "snapsync_stream";
        let streams = self.lock();
        for Metric { name, help, value } in STREAM_GAUGES {
            let values = streams
                .iter()
                .map(|(stream, status)| ([("stream", stream.to_string())], value(status)));
            scrape.gauges(name, help, values);
        }
        let retained = streams.iter().filter_map(|(stream, status)| {
            Some(([("stream", stream.to_string())], status.retained_log_bytes? as f64))
        });
        scrape.gauges("retained_log_bytes", "The log that the replication slot keeps", retained);
        let mut routes = Vec::new();
        for (stream, stream_status) in streams.iter() {
            for (route, status) in &stream_status.routes {
                let labels = [("stream", stream.to_string()), ("route", route.to_string())];
                routes.push(LabeledRoute { labels, status });
            }
        }
        add_route_metrics(scrape, &routes);
        add_tenant_metrics(scrape, &routes);
    }
}

fn add_route_metrics(scrape: &mut Scrape, routes: &[LabeledRoute<'_>]) {
    for Metric { name, help, value } in ROUTE_GAUGES {
        let values = routes.iter().map(|route| (route.labels.clone(), value(route.status)));
        scrape.gauges(name, help, values);
    }
    for Metric { name, help, value } in ROUTE_COUNTERS {
        let counters = Counters::default();
        for route in routes {
            counters.get_or_create(&route.labels).inc_by(value(&route.status.counts) as u64);
        }
        scrape.add(name, help, counters);
    }
}

fn add_tenant_metrics(scrape: &mut Scrape, routes: &[LabeledRoute<'_>]) {
    let mut backlogs = Vec::new();
    for route in routes {
        for tenant in &route.status.tenants {
            let [stream_label, route_label] = route.labels.clone();
            let tenant_label = ("tenant", tenant.tenant.clone());
            let lane = if tenant.overflow { "overflow" } else { "normal" };
            let labels = [stream_label, route_label, tenant_label, ("lane", lane.into())];
            backlogs.push((labels, tenant.backlog as f64));
        }
    }
    let help = "Keys that wait, for the hottest tenants";
    scrape.gauges("tenant_backlog", help, backlogs.into_iter());
}
