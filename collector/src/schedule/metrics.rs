//! What a running collector shows in `/version` and `/metrics`.

use serde_json::{Map, Value, json};
use snapsync_common::{
    Clock,
    net::metrics::{Scrape, StatusProvider},
};

use super::CollectorStatus;
use crate::Outcome;

impl StatusProvider for CollectorStatus {
    fn describe(&self) -> (&'static str, Value) {
        let (now, mut datasets) = (Clock::system().now(), Map::new());
        for (name, entry) in &*self.entries.lock() {
            let mut shown = match &entry.turn {
                Ok(published) => json!(published),
                Err(error) => json!({ "outcome": "failed", "error": error.to_string() }),
            };
            shown["age_seconds"] = entry.good.map(|good| now.since(good).as_secs()).into();
            datasets.insert(name.to_string(), shown);
        }
        ("datasets", datasets.into())
    }

    fn measure(&self, scrape: &mut Scrape) {
        scrape.prefix = "snapsync_collector";
        let (now, entries) = (Clock::system().now(), self.entries.lock());
        let done =
            || entries.iter().filter_map(|(name, entry)| Some((name, entry.turn.as_ref().ok()?)));
        scrape.by_dataset(
            "version",
            "The head after the last collection",
            done().map(|(name, p)| (name, p.version.0 as f64)),
        );
        scrape.by_dataset(
            "records",
            "The records of that head",
            done().map(|(name, p)| (name, p.records as f64)),
        );
        let is_held =
            done().map(|(name, p)| (name, matches!(p.outcome, Outcome::Held { .. }).into()));
        scrape.by_dataset("held", "1 if the last collection was held", is_held);
        scrape.by_dataset(
            "paused",
            "1 if the dataset is paused",
            done().map(|(name, p)| (name, (p.outcome == Outcome::Paused).into())),
        );
        let ages = entries
            .iter()
            .filter_map(|(name, entry)| Some((name, now.since(entry.good?).as_secs_f64())));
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
