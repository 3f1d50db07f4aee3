//! `/health`, `/version` and `/metrics`, for a running collector and for what runs beside it.

use std::{io, net::SocketAddr, sync::Arc};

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
use serde_json::{Value, json};
use snapsync_common::{
    Token,
    net::metrics::{
        Scrape, StatusProvider, {self},
    },
};
use tokio::net::TcpListener;

use super::App;
use crate::exit::Failure;

/// Answers probes about `parts`, if there is an address for that. It ends only if it fails.
pub(super) async fn serve(
    app: &App<'_>,
    listen: Option<SocketAddr>,
    parts: Vec<Box<dyn StatusProvider>>,
) -> Result<(), Failure> {
    let Some(address) = listen.or(app.config.collector.listen) else {
        return std::future::pending().await;
    };
    let serve = async {
        let listener = TcpListener::bind(address).await?;
        tracing::info!("the probes are at http://{}", listener.local_addr()?);
        serve_probes(listener, app.config.node.tokens.clone(), parts).await
    };
    serve
        .await
        .map_err(|error| Failure::service(format!("cannot answer probes on {address}: {error}")))
}

type Parts = Arc<[Box<dyn StatusProvider>]>;

/// Answers the probes until it is dropped. With `tokens`, all but `/health` need one of them.
async fn serve_probes(
    listener: TcpListener,
    tokens: Vec<Token>,
    parts: Vec<Box<dyn StatusProvider>>,
) -> io::Result<()> {
    let router = Router::new()
        .route("/version", get(version))
        .route("/metrics", get(scrape))
        .route_layer(from_fn_with_state(Arc::from(tokens), authorize))
        .route("/health", get(async || Json(json!({ "status": "ok" }))));
    axum::serve(listener, router.with_state(Parts::from(parts))).await
}

async fn authorize(State(tokens): State<Arc<[Token]>>, request: Request, next: Next) -> Response {
    if Token::authorize(
        &tokens,
        request.headers().get(AUTHORIZATION).map(|header| header.as_bytes()),
    ) {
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
