//! What a running collector shows in `/version` and `/metrics`.

use serde_json::{Map, Value, json};
use snapsync_common::{
    Clock,
    net::metrics::{Scrape, StatusProvider},
};

use super::{CollectorStatus, status::DatasetStatus};
use crate::Outcome;

impl StatusProvider for CollectorStatus {
    fn describe(&self) -> (&'static str, Value) {
        let now = Clock::system().now();
        let mut descriptions = Map::new();
        for (name, status) in &*self.datasets.lock() {
            let mut description = match &status.last_result {
                Ok(summary) => json!(summary),
                Err(error) => json!({ "outcome": "failed", "error": error.to_string() }),
            };
            let age_seconds = status.last_success.map(|time| now.since(time).as_secs());
            description["age_seconds"] = age_seconds.into();
            descriptions.insert(name.to_string(), description);
        }
        ("datasets", descriptions.into())
    }

    fn measure(&self, scrape: &mut Scrape) {
        scrape.prefix = "snapsync_collector";
        let now = Clock::system().now();
        let datasets = self.datasets.lock();

        // These gauges leave out a dataset whose last collection was by another collector.
        let mut add_gauge = |metric, help, value_of: fn(&DatasetStatus) -> Option<f64>| {
            let own = datasets.iter().filter(|(_, status)| !status.is_standby);
            let values = own.filter_map(|(name, status)| Some((name, value_of(status)?)));
            scrape.by_dataset(metric, help, values);
        };
        add_gauge("version", "The head after the last collection", |status| {
            Some(status.last_result.as_ref().ok()?.version.0 as f64)
        });
        add_gauge("records", "The records of the head after the last collection", |status| {
            Some(status.last_result.as_ref().ok()?.records as f64)
        });
        add_gauge("paused", "1 if the dataset is paused", |status| {
            Some((status.last_result.as_ref().ok()?.outcome == Outcome::Paused).into())
        });
        add_gauge("held", "1 if a held collection waits for a person", |status| {
            Some(status.is_held.into())
        });
        add_gauge("failing", "1 if the last collection failed", |status| {
            Some(status.last_result.is_err().into())
        });

        let ages = datasets.iter().filter_map(|(name, status)| {
            let age = now.since(status.last_success?);
            Some((name, age.as_secs_f64()))
        });
        scrape.by_dataset("age_seconds", "Since the last good collection here", ages);
        scrape.add(
            "collections",
            "Collections, by outcome or cause of failure",
            self.collections.clone(),
        );
        scrape.add(
            "collection_seconds",
            "From the start of a collection to its end",
            self.durations.clone(),
        );
    }
}
