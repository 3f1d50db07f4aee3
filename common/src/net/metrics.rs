//! Prometheus metrics. Counters are updated as events happen, and gauges are computed per scrape.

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

/// A family of counters with `N` labels.
///
/// Label values are not escaped, so they must be validated names or fixed words.
pub type Counters<const N: usize> = Family<[(&'static str, String); N], Counter>;

/// Creates a histogram of seconds, with buckets from one millisecond to about four minutes.
pub fn duration_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 10))
}

/// The metrics of one response to `/metrics`.
#[derive(Debug)]
pub struct Scrape {
    registry: Registry,
    /// The prefix for the names of the metrics that are added next.
    pub prefix: &'static str,
}

impl Scrape {
    /// Creates a scrape without any metrics.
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
        let labeled = values.map(|(dataset, value)| ([("dataset", dataset.to_string())], value));
        self.gauges(name, help, labeled);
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
                *text = escape_label_value(text);
            }
            gauges.get_or_create(&labels).set(value);
        }
        self.add(name, help, gauges);
    }

    /// Returns the metrics in the OpenMetrics text format.
    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a string cannot fail");
        text
    }
}

fn escape_label_value(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

/// A component of the process that appears in `/version` and `/metrics`.
pub trait StatusProvider: Send + Sync {
    /// Returns the name and the value of the component's field in the response to `/version`.
    fn describe(&self) -> (&'static str, serde_json::Value);

    /// Adds the component's metrics to `scrape`.
    fn measure(&self, scrape: &mut Scrape);
}
