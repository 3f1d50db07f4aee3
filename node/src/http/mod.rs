//! The node's HTTP interface. `docs/http.md` describes it for clients.

mod error;
mod listing;
mod peer;
mod probes;
mod records;

use std::{io, sync::atomic::Ordering::Relaxed, time::Duration};

use axum::{
    Router,
    http::{HeaderName, HeaderValue, StatusCode, header::CONTENT_TYPE},
    response::Response,
    routing::{get, post},
    serve::ListenerExt,
};
use snapsync_common::Version;
use tokio::{net::TcpListener, time::sleep};
use tokio_util::sync::CancellationToken;

use self::error::ApiError;
use crate::Node;

/// The most keys in a lookup, and records in a page of a listing.
const MAX_KEYS: usize = 10_000;
/// How long requests in flight get to finish, once no new ones are accepted.
const LAST_REQUESTS: Duration = Duration::from_secs(10);

const VERSION_HEADER: HeaderName = HeaderName::from_static("snapsync-version");

/// Serves until `shutdown`, and then drains: unready at first, and closed to new requests later.
pub async fn serve(
    node: Node,
    listener: TcpListener,
    shutdown: CancellationToken,
) -> io::Result<()> {
    let closing = CancellationToken::new();
    let listener = listener.tap_io(|connection| _ = connection.set_nodelay(true));
    let server = axum::serve(listener, router(node.clone()));
    let drain = async {
        shutdown.cancelled().await;
        node.0.draining.store(true, Relaxed);
        sleep(node.0.config.drain).await;
        closing.cancel();
        sleep(LAST_REQUESTS).await;
    };
    tokio::select! {
        result = server.with_graceful_shutdown(closing.clone().cancelled_owned()) => result,
        () = drain => Ok(()),
    }
}

fn router(node: Node) -> Router {
    Router::new()
        .route("/v1/datasets/{dataset}/records/{*key}", get(records::get))
        .route("/v1/datasets/{dataset}/records", get(listing::list))
        .route("/v1/datasets/{dataset}/lookup", post(records::lookup))
        .route("/v1/notify", post(probes::notify))
        .route("/v1/peer/{namespace}/report", get(peer::report))
        .route("/v1/peer/{namespace}/copies/{dataset}", get(peer::copy))
        .route("/version", get(probes::version))
        .route("/health", get(probes::health))
        .route("/ready", get(probes::ready))
        .fallback(async || {
            let message = "no such route; records are at /v1/datasets/{dataset}/records/{key}";
            ApiError::new(StatusCode::NOT_FOUND, "no_such_route", message)
        })
        .method_not_allowed_fallback(async || {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "wrong_method",
                "this route takes another method",
            )
        })
        .with_state(node)
}

/// A JSON answer that comes from one version, and names it.
fn answer(version: Version, json: Vec<u8>) -> Response {
    let mut response = Response::new(json.into());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(VERSION_HEADER, version.0.into());
    response
}

/// Appends `text` as a JSON string.
fn push_string(json: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(json, text).expect("a vector takes every write");
}
