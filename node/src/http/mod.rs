//! The node's HTTP interface: [`serve`] it, or mount its [`router`] in a server of your own.

mod answer;
mod budget;
mod error;
mod gate;
mod listing;
mod migration;
mod openapi;
mod params;
mod peer;
mod probes;
mod records;
mod server;
mod socket;
mod status;
mod watch;

use std::sync::Arc;

use axum::{
    Router,
    http::StatusCode,
    middleware::from_fn_with_state,
    routing::{get, post},
};
use snapsync_common::{Result, overview::Overview, runtime::SingleFlight};
use tokio::sync::Semaphore;

pub use self::server::serve;
use self::{budget::Budget, error::ApiError};
use crate::Node;

/// The most keys in a lookup, and records in a page of a listing.
const MAX_KEYS: usize = 10_000;

/// What the routes of one node share.
#[derive(Debug)]
pub(crate) struct Shared {
    budget: Budget,
    /// Requests that wait for `min_version`.
    waiting: Semaphore,
    /// Copies on their way to other nodes.
    copies: Arc<Semaphore>,
    overview: SingleFlight<Result<Arc<Overview>>>,
}

impl Default for Shared {
    fn default() -> Self {
        let (budget, overview) = Default::default();
        Self {
            budget,
            waiting: Semaphore::new(1024),
            copies: Arc::new(Semaphore::new(4)),
            overview,
        }
    }
}

/// Every route of a node, behind its tokens if it has any.
///
/// Limits on connections and on slow clients are then up to your server.
///
/// ```
/// # use snapsync_node::{Node, http};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let node = Node::connect("redis://127.0.0.1:0")?;
/// let app: axum::Router = axum::Router::new().nest("/data", http::router(&node));
/// # Ok(()) }
/// ```
pub fn router<S>(node: &Node) -> Router<S> {
    let wrong_method = async || {
        ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "wrong_method",
            "this route takes another method",
        )
    };
    Router::new()
        .route("/v1/datasets/{dataset}/records/{*key}", get(records::get))
        .route("/v1/datasets/{dataset}/records", get(listing::list))
        .route("/v1/datasets/{dataset}/lookup", post(records::lookup))
        .route("/v1/datasets/{dataset}/by/{field}/{*value}", get(records::by))
        .route("/v1/datasets/{dataset}/watch", get(watch::watch))
        .route("/v1/datasets/{dataset}/history", get(status::history))
        .route(
            "/v1/migrations/{migration}/applications/{application}",
            post(migration::check_in).delete(migration::leave),
        )
        .route("/v1/status", get(status::status))
        .route("/v1/notify", post(probes::notify))
        .route("/v1/peer/{namespace}/report", get(peer::report))
        .route("/v1/peer/{namespace}/copies/{dataset}", get(peer::copy))
        .route("/version", get(probes::version))
        .route("/health", get(probes::health))
        .route("/ready", get(probes::ready))
        .route("/metrics", get(probes::metrics))
        .route("/openapi.json", get(openapi::document))
        .route("/", get(status::page))
        .method_not_allowed_fallback(wrong_method)
        .route_layer(from_fn_with_state(node.clone(), gate::pass))
        .with_state(node.clone())
}
