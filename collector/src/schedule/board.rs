//! How each dataset's last collection went, and the probes that show it.

use std::{collections::BTreeMap, io, sync::Arc};

use axum::{Json, Router, extract::State, routing::get};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use snapsync_common::{Clock, DatasetName, Timestamp};
use tokio::net::TcpListener;

use crate::{Outcome, PublishError, Published};

type Turn = Result<Published, PublishError>;

/// What a running collector tells of itself. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Board(Arc<Mutex<BTreeMap<DatasetName, Entry>>>);

#[derive(Debug)]
struct Entry {
    turn: Turn,
    /// When the last good collection began.
    good: Option<Timestamp>,
}

impl Board {
    /// Records a turn that began at `time`, and gives the one before.
    pub(super) fn post(&self, dataset: &DatasetName, time: Timestamp, turn: Turn) -> Option<Turn> {
        let mut entries = self.0.lock();
        let is_good = turn
            .as_ref()
            .is_ok_and(|p| matches!(p.outcome, Outcome::Published | Outcome::Unchanged));
        let good = is_good.then_some(time).or(entries.get(dataset).and_then(|entry| entry.good));
        entries.insert(dataset.clone(), Entry { turn, good }).map(|before| before.turn)
    }

    pub(super) fn remove(&self, dataset: &DatasetName) {
        self.0.lock().remove(dataset);
    }

    /// Answers `/health` and `/version`, until it is dropped.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let router = Router::new()
            .route("/health", get(async || Json(json!({ "status": "ok" }))))
            .route("/version", get(version));
        axum::serve(listener, router.with_state(self)).await
    }
}

async fn version(State(board): State<Board>) -> Json<Value> {
    let now = Clock::system().now();
    let describe = |(name, Entry { turn, good }): (&DatasetName, &Entry)| {
        let mut entry = match turn {
            Ok(published) => json!(published),
            Err(error) => json!({ "outcome": "failed", "error": error.to_string() }),
        };
        entry["age_seconds"] = good.map(|good| now.since(good).as_secs()).into();
        (name.to_string(), entry)
    };
    let datasets: Map<_, _> = board.0.lock().iter().map(describe).collect();
    Json(json!({ "snapsync": env!("CARGO_PKG_VERSION"), "datasets": datasets }))
}
