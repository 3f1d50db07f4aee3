//! The node's Prometheus metrics. The dataset's name is the only label with unbounded values.

use std::sync::atomic::Ordering::Relaxed;

use snapsync_common::{
    DatasetName, Error,
    net::metrics::{self, Counters, Histogram, Scrape},
};

use crate::{Node, memory::Dataset};

/// The metrics that accumulate over time. Gauges are computed at each scrape instead.
#[derive(Debug)]
pub(crate) struct Metrics {
    /// The time from the start of a load to the switch.
    pub(crate) apply_seconds: Histogram,
    /// HTTP requests, by route and status.
    pub(crate) requests: Counters<2>,
    /// Failed attempts to follow or to write the disk cache, by dataset and cause.
    failures: Counters<2>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self {
            apply_seconds: metrics::duration_histogram(),
            requests: Counters::default(),
            failures: Counters::default(),
        }
    }

    pub(crate) fn count_failure(&self, dataset: &DatasetName, error: &Error) {
        let cause = match error {
            Error::Corrupt(_) => "damaged",
            Error::TooLarge(_) => "too_large",
            Error::UnsupportedFormat(_) => "newer_format",
            _ => "unavailable",
        };
        self.count_failure_with_cause(dataset, cause);
    }

    /// Counts a failed write to the disk cache.
    pub(crate) fn count_cache_failure(&self, dataset: &DatasetName) {
        self.count_failure_with_cause(dataset, "disk_cache");
    }

    fn count_failure_with_cause(&self, dataset: &DatasetName, cause: &str) {
        let labels = [("dataset", dataset.to_string()), ("cause", cause.into())];
        self.failures.get_or_create(&labels).inc();
    }
}

impl Node {
    /// Returns the node's metrics in the OpenMetrics text format, as `/metrics` serves them.
    pub fn metrics(&self) -> String {
        let mut scrape = Scrape::new("snapsync_node");
        self.add_dataset_gauges(&mut scrape);
        self.add_reads(&mut scrape);
        self.add_aborts(&mut scrape);
        self.add_node_gauges(&mut scrape);

        let Metrics { apply_seconds, requests, failures } = &self.state.metrics;
        scrape.add(
            "apply_seconds",
            "From the start of a load to the switch",
            apply_seconds.clone(),
        );
        scrape.add("failures", "Failed loads and disk cache writes", failures.clone());
        scrape.add("requests", "HTTP requests", requests.clone());
        scrape.text()
    }

    fn add_dataset_gauges(&self, scrape: &mut Scrape) {
        let datasets = self.state.datasets.load();
        let mut add_gauge = |name, help, value_of: &dyn Fn(&Dataset) -> Option<f64>| {
            let values =
                datasets.iter().filter_map(|(name, dataset)| Some((name, value_of(dataset)?)));
            scrape.by_dataset(name, help, values);
        };
        // The gauges that call this leave out a dataset that is not loaded, or is deleted.
        let served = |dataset: &Dataset| self.uncounted_snapshot(dataset.name.as_str()).ok();

        add_gauge("version", "The version that is served", &|dataset| {
            Some(served(dataset)?.version().0 as f64)
        });
        add_gauge("records", "The records of the served version", &|dataset| {
            Some(served(dataset)?.records() as f64)
        });
        add_gauge("age_seconds", "Since the last good check of the source", &|dataset| {
            served(dataset)?;
            Some(self.age(dataset.name.as_str())?.as_secs_f64())
        });
        add_gauge("max_age_seconds", "The dataset's max_age", &|dataset| {
            Some(served(dataset)?.into_stable().manifest().settings.max_age_seconds? as f64)
        });
        add_gauge("lag_seconds", "For how long a newer version has been known", &|dataset| {
            Some(dataset.lag().as_secs_f64())
        });
        add_gauge("paused", "1 if the dataset is paused", &|dataset| {
            Some(served(dataset)?.into_stable().manifest().controls.paused.into())
        });
        add_gauge("staged", "1 if the version is the staged one of a rollout", &|dataset| {
            Some(served(dataset)?.stable.is_some().into())
        });
        let now = self.state.store_clock.now();
        add_gauge("rollout_delay_seconds", "How far a rollout is past its bakes", &|dataset| {
            served(dataset)?;
            let status = dataset.status.lock();
            let delay = status.rollout.as_ref().map(|(_, rollout)| rollout.delay(now));
            Some(delay.unwrap_or_default().as_secs_f64())
        });

        let clients = self.client_reports();
        let live_clients = |dataset: &Dataset| {
            Some(clients.get(&dataset.name)?.iter().filter(|client| !client.silent))
        };
        add_gauge("clients", "Live, named clients of the change feed", &|dataset| {
            Some(live_clients(dataset)?.count() as f64)
        });
        add_gauge("rejecting_clients", "Live clients that rejected a version", &|dataset| {
            Some(live_clients(dataset)?.filter(|client| client.rejected.is_some()).count() as f64)
        });
        add_gauge("silent_clients", "Named clients that have just stopped asking", &|dataset| {
            Some(clients.get(&dataset.name)?.iter().filter(|client| client.silent).count() as f64)
        });
    }

    /// Adds a counter for each dataset, so that one which nobody reads shows as 0.
    fn add_reads(&self, scrape: &mut Scrape) {
        let reads = Counters::default();
        for (name, dataset) in self.state.datasets.load().iter() {
            if self.uncounted_snapshot(name.as_str()).is_ok() {
                let labels = [("dataset", name.to_string())];
                reads.get_or_create(&labels).inc_by(dataset.reads.load(Relaxed));
            }
        }
        scrape.add("reads", "Reads over HTTP, and snapshots that an embedding program took", reads);
    }

    /// Adds a gauge for each dataset whose last rollout was aborted, for as long as `status` shows
    /// that.
    fn add_aborts(&self, scrape: &mut Scrape) {
        let datasets = self.state.datasets.load();
        let aborts = datasets.iter().filter_map(|(name, dataset)| {
            let (stable, source_checked) = dataset.stable_with_check_time()?;
            let abort =
                stable.manifest().controls.aborted.as_ref().filter(|abort| {
                    abort.is_current(source_checked, self.state.store_clock.now())
                })?;
            Some((
                [("dataset", name.to_string()), ("cause", abort.objection.cause.to_string())],
                1.0,
            ))
        });
        scrape.gauges("rollout_aborted", "1 if the last rollout was aborted", aborts);
    }

    fn add_node_gauges(&self, scrape: &mut Scrape) {
        scrape.gauge("ready", "1 if /ready says so", self.is_ready().into());

        let is_reachable = self.state.store_reachable.load(Relaxed);
        scrape.gauge(
            "redis_reachable",
            "1 if the last poll reached Redis, directly or through upstreams",
            is_reachable.into(),
        );

        let upstreams = self.state.services.upstreams.as_ref();
        let is_in_loop = upstreams.is_some_and(|upstreams| upstreams.is_in_loop());
        scrape.gauge(
            "upstream_loop",
            "1 if the node's upstream follows the node",
            is_in_loop.into(),
        );
        let live_followers =
            self.follower_reports().iter().filter(|follower| follower.is_live()).count();
        scrape.gauge(
            "followers",
            "Live nodes behind this one, at any depth",
            live_followers as f64,
        );

        let memory_bytes = self.state.page_pool.total_bytes();
        scrape.gauge("memory_bytes", "What pages and indexes take", memory_bytes as f64);
        if let Some(limit) = self.state.config.max_memory {
            scrape.gauge("memory_limit_bytes", "The value of --max-memory", limit.0 as f64);
        }
    }
}
