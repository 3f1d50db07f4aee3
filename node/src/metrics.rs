//! What a node tells Prometheus. The only label that grows is the dataset's name.

use std::sync::atomic::Ordering::Relaxed;

use snapsync_common::{
    DatasetName, Error,
    net::metrics::{
        Counters, Histogram, Scrape, {self},
    },
};

use crate::{Node, dataset::Dataset};

#[derive(Debug)]
pub(crate) struct Metrics {
    pub(crate) applies: Histogram,
    pub(crate) requests: Counters<2>,
    failures: Counters<2>,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self {
            applies: metrics::durations(),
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
        self.failures
            .get_or_create(&[("dataset", dataset.to_string()), ("cause", cause.into())])
            .inc();
    }
}

impl Node {
    /// Its metrics in the OpenMetrics text format, as `/metrics` serves them.
    pub fn metrics(&self) -> String {
        let (mut scrape, datasets, kept) =
            (Scrape::new("snapsync_node"), self.0.datasets.load(), &self.0.metrics);
        let mut by_dataset = |name, help, value: &dyn Fn(&Dataset) -> Option<f64>| {
            scrape.by_dataset(
                name,
                help,
                datasets.iter().filter_map(|(name, dataset)| Some((name, value(dataset)?))),
            );
        };
        let served = |dataset: &Dataset| self.snapshot(dataset.name.as_str()).ok();
        by_dataset("version", "The version that is served", &|d| {
            Some(served(d)?.version().0 as f64)
        });
        by_dataset("records", "Its records", &|d| Some(served(d)?.records() as f64));
        by_dataset("age_seconds", "Since the source was last seen to have them", &|d| {
            served(d).and(self.age(d.name.as_str())).map(|age| age.as_secs_f64())
        });
        by_dataset("lag_seconds", "For how long a newer version has been known", &|d| {
            Some(d.lag().as_secs_f64())
        });
        by_dataset("paused", "1 if the dataset is paused", &|d| {
            Some(served(d)?.content.manifest().controls.paused.into())
        });

        scrape.gauge("ready", "1 if /ready says so", self.is_ready().into());
        scrape.gauge(
            "redis_reachable",
            "1 if the last poll reached Redis",
            self.0.store_reachable.load(Relaxed).into(),
        );
        scrape.gauge("memory_bytes", "What pages and indexes take", self.0.pages.bytes() as f64);
        if let Some(limit) = self.0.config.max_memory {
            scrape.gauge("memory_limit_bytes", "The most that they may take", limit.0 as f64);
        }
        scrape.add("apply_seconds", "From the start of a load to the switch", kept.applies.clone());
        scrape.add("failures", "Attempts to follow that failed", kept.failures.clone());
        scrape.add("requests", "HTTP requests", kept.requests.clone());
        scrape.text()
    }
}
