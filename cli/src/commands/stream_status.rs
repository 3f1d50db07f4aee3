//! The part of `status` that is about streams.

use std::collections::BTreeMap;

use snapsync_stream::{RouteStatus, State, StreamStatus, TenantStatus};

use crate::output::{printable, span, table};

pub(super) type Streams = BTreeMap<String, StreamStatus>;

pub(super) fn tables(streams: &Streams) -> String {
    let routes = || {
        streams.iter().flat_map(|(stream, status)| {
            status
                .routes
                .iter()
                .map(move |(name, route)| (format!("{stream}.{name}"), status, route))
        })
    };
    let row = |(name, stream, route): (String, &StreamStatus, &RouteStatus)| {
        let (counts, state) = (
            route.counts,
            trouble(stream, route).unwrap_or_else(|| progress(stream, route).into()),
        );
        let [delivered, merged, dropped] =
            [counts.delivered, counts.merged, counts.dropped].map(|count| count.to_string());
        [
            name,
            span(route.lag_seconds as u64),
            route.backlog.to_string(),
            delivered,
            merged,
            dropped,
            route.parked.to_string(),
            state,
        ]
    };
    let mut text = table(
        ["ROUTE", "LAG", "BACKLOG", "DELIVERED", "MERGED", "DROPPED", "PARKED", "STATE"],
        routes().map(row),
    );
    let tenants = routes().flat_map(|(name, _, route)| {
        route.tenants.iter().map(move |TenantStatus { tenant, backlog, overflow, .. }| {
            [
                name.clone(),
                tenant.clone(),
                backlog.to_string(),
                if *overflow { "overflow" } else { "normal" }.into(),
            ]
        })
    });
    if tenants.clone().next().is_some() {
        text += &format!("\n\n{}", table(["ROUTE", "HOTTEST TENANT", "BACKLOG", "LANE"], tenants));
    }
    parked(streams).fold(text, |text, line| format!("{text}\n{line}"))
}

/// What has stopped, fails, lags by more than `limit` seconds, or waits for a person.
pub(super) fn alerts(streams: &Streams, limit: u64) -> Vec<String> {
    let mut alerts: Vec<_> = parked(streams).collect();
    for (stream, status) in streams {
        for (name, route) in &status.routes {
            let lag = (route.lag_seconds > limit as f64)
                .then(|| format!("lags by {}", span(route.lag_seconds as u64)));
            alerts.extend(
                trouble(status, route)
                    .or(lag)
                    .map(|cause| format!("{stream}.{name}: {}", printable(&cause))),
            );
        }
    }
    alerts
}

fn parked(streams: &Streams) -> impl Iterator<Item = String> {
    let parked = streams.iter().filter(|(_, status)| status.parked > 0);
    parked.map(|(name, status)| {
        format!("{name} has {} parked: see `snapsync parked list`", status.parked)
    })
}

fn trouble(stream: &StreamStatus, route: &RouteStatus) -> Option<String> {
    match (stream.state, stream.error.as_ref().or(route.error.as_ref())) {
        (State::Stopped, Some(cause)) => Some(format!("stopped: {cause}")),
        (State::Stopped, None) => Some("stopped".into()),
        (_, Some(cause)) => Some(format!("failing: {cause}")),
        _ => route
            .differences
            .filter(|left| *left > 0)
            .map(|left| format!("the last verify left {left} differing")),
    }
}

fn progress(stream: &StreamStatus, route: &RouteStatus) -> &'static str {
    match stream.state {
        State::Finished => "finished",
        _ if route.resyncing => "resyncing",
        _ => "ok",
    }
}
