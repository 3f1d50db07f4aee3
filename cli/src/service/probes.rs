//! Serves `/health`, `/version` and `/metrics` for a collector, streams or a migration.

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
use serde_json::{Map, Value, json};
use snapsync_common::{
    Token,
    net::metrics::{self, Scrape, StatusProvider},
};
use tokio::net::TcpListener;

use crate::{config::Config, exit::Failure};

type Providers = Arc<[Box<dyn StatusProvider>]>;

/// Serves the status of `providers` at `listen`, or else at the config's `collector.listen`.
///
/// It returns only if the server fails. Without an address, it serves nothing and never returns.
pub(crate) async fn serve_probes(
    config: &Config,
    listen: Option<SocketAddr>,
    providers: Vec<Box<dyn StatusProvider>>,
) -> Result<(), Failure> {
    let Some(address) = listen.or(config.collector.listen) else {
        return std::future::pending().await;
    };
    let router = router(config.node.tokens.clone(), providers.into());
    let result = bind_and_serve(address, router).await;
    result.map_err(|error| Failure::service(format!("cannot answer probes on {address}: {error}")))
}

async fn bind_and_serve(address: SocketAddr, router: Router) -> io::Result<()> {
    let listener = TcpListener::bind(address).await?;
    tracing::info!("the probes are at http://{}", listener.local_addr()?);
    axum::serve(listener, router).await
}

/// Returns the routes. If there are `tokens`, every route except `/health` requires one of them.
fn router(tokens: Vec<Token>, providers: Providers) -> Router {
    Router::new()
        .route("/version", get(get_version))
        .route("/metrics", get(get_metrics))
        .route_layer(from_fn_with_state(Arc::from(tokens), authorize))
        .route("/health", get(async || Json(json!({ "status": "ok" }))))
        .with_state(providers)
}

async fn authorize(State(tokens): State<Arc<[Token]>>, request: Request, next: Next) -> Response {
    let header = request.headers().get(AUTHORIZATION).map(|header| header.as_bytes());
    if Token::authorize(&tokens, header) {
        return next.run(request).await;
    }
    let error =
        json!({ "error": { "code": "unauthorized", "message": "this needs a bearer token" } });
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], Json(error)).into_response()
}

async fn get_version(State(providers): State<Providers>) -> Json<Value> {
    let mut fields = Map::new();
    for provider in providers.iter() {
        let (name, status) = provider.describe();
        fields.insert(name.into(), status);
    }
    fields.insert("snapsync".into(), env!("CARGO_PKG_VERSION").into());
    Json(fields.into())
}

async fn get_metrics(State(providers): State<Providers>) -> Response {
    let mut scrape = Scrape::new("snapsync");
    for provider in providers.iter() {
        provider.measure(&mut scrape);
    }
    ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], scrape.text()).into_response()
}
