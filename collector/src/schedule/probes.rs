//! `/health`, `/version` and `/metrics`, for a running collector and for what runs beside it.

use std::{io, sync::Arc};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{
        StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE},
    },
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::get,
};
use serde_json::{Map, Value, json};
use snapsync_common::{
    Clock, Token,
    metrics::{self, Scrape},
};
use tokio::net::TcpListener;

use super::Board;
use crate::Outcome;

/// A part of the process that the probes tell of.
pub trait Probed: Send + Sync {
    /// Its field in the answer to `/version`.
    fn describe(&self) -> (&'static str, Value);

    /// Adds its metrics.
    fn measure(&self, scrape: &mut Scrape);
}

type Parts = Arc<[Box<dyn Probed>]>;

/// Answers the probes until it is dropped. With `tokens`, all but `/health` need one of them.
pub async fn serve_probes(
    listener: TcpListener,
    tokens: Vec<Token>,
    parts: Vec<Box<dyn Probed>>,
) -> io::Result<()> {
    let router = Router::new()
        .route("/version", get(version))
        .route("/metrics", get(scrape))
        .route_layer(from_fn_with_state(Arc::from(tokens), authorize))
        .route("/health", get(async || Json(json!({ "status": "ok" }))));
    axum::serve(listener, router.with_state(Parts::from(parts))).await
}

async fn authorize(State(tokens): State<Arc<[Token]>>, request: Request, next: Next) -> Response {
    if Token::admit(&tokens, request.headers().get(AUTHORIZATION).map(|header| header.as_bytes())) {
        return next.run(request).await;
    }
    let error =
        json!({ "error": { "code": "unauthorized", "message": "this needs a bearer token" } });
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], Json(error)).into_response()
}

async fn version(State(parts): State<Parts>) -> Json<Value> {
    let build = ("snapsync", env!("CARGO_PKG_VERSION").into());
    Json(parts.iter().map(|part| part.describe()).chain([build]).collect())
}

async fn scrape(State(parts): State<Parts>) -> Response {
    let mut scrape = Scrape::new("snapsync");
    parts.iter().for_each(|part| part.measure(&mut scrape));
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], scrape.text()).into_response()
}

impl Probed for Board {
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
