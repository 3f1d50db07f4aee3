//! Prometheus metrics. Counters are kept as things happen; gauges are read when they are asked for.

use std::sync::atomic::AtomicU64;

pub use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::exponential_buckets,
    },
    registry::{Metric, Registry},
};

use crate::DatasetName;

/// The media type of a [`Scrape`]'s text.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Counters told apart by `N` labels. Values are not escaped, so they must be names or fixed words.
pub type Counters<const N: usize> = Family<[(&'static str, String); N], Counter>;

/// A histogram of seconds, from a millisecond to some minutes.
pub fn durations() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 10))
}

/// One answer to `/metrics`.
#[derive(Debug)]
pub struct Scrape {
    registry: Registry,
    /// What the names that are added next start with.
    pub prefix: &'static str,
}

impl Scrape {
    /// An answer with nothing in it.
    pub fn new(prefix: &'static str) -> Self {
        Self { registry: Registry::default(), prefix }
    }

    /// Adds a counter or a histogram.
    pub fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.registry.register(format!("{}_{name}", self.prefix), help, metric);
    }

    /// Adds a gauge.
    pub fn gauge(&mut self, name: &str, help: &str, value: f64) {
        self.add(name, help, ConstGauge::new(value));
    }

    /// Adds a gauge for each dataset.
    pub fn by_dataset<'a>(
        &mut self,
        name: &str,
        help: &str,
        values: impl Iterator<Item = (&'a DatasetName, f64)>,
    ) {
        self.gauges(
            name,
            help,
            values.map(|(name, value)| ([("dataset", name.to_string())], value)),
        );
    }

    /// Adds a gauge for each set of labels.
    pub fn gauges<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        values: impl Iterator<Item = ([(&'static str, String); N], f64)>,
    ) {
        let gauges = Family::<_, Gauge<f64, AtomicU64>>::default();
        for (mut labels, value) in values {
            for (_, text) in &mut labels {
                *text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            }
            gauges.get_or_create(&labels).set(value);
        }
        self.add(name, help, gauges);
    }

    /// The answer in the OpenMetrics format.
    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a string takes every write");
        text
    }
}

/// A part of the process that the probes tell of.
pub trait StatusProvider: Send + Sync {
    /// Its field in the answer to `/version`.
    fn describe(&self) -> (&'static str, serde_json::Value);

    /// Adds its metrics.
    fn measure(&self, scrape: &mut Scrape);
}
