//! What every request passes: the token check on its way in, and the counter on its way out.

use axum::{
    extract::{MatchedPath, Request, State},
    http::{
        HeaderMap, HeaderValue, StatusCode,
        header::{AUTHORIZATION, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use snapsync_common::{Token, net::metrics::Counter};

use super::{ApiError, status};
use crate::Node;

pub(super) async fn pass(
    State(node): State<Node>,
    path: MatchedPath,
    request: Request,
    next: Next,
) -> Response {
    let route = route_name(path.as_str());
    let response = if matches!(route, "health" | "ready") || is_authorized(&node, request.headers())
    {
        next.run(request).await
    } else {
        // A browser cannot send the header by itself. The page has no data, and asks for the token.
        let body =
            if route == "page" { status::page().await } else { unauthorized().into_response() };
        (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], body).into_response()
    };
    counter(&node, route, response.status()).inc();
    response
}

#[inline]
pub(super) fn is_authorized(node: &Node, headers: &HeaderMap) -> bool {
    let tokens = &node.0.config.tokens;
    tokens.is_empty()
        || Token::authorize(tokens, headers.get(AUTHORIZATION).map(HeaderValue::as_bytes))
}

pub(super) fn unauthorized() -> ApiError {
    ApiError::new(
        StatusCode::UNAUTHORIZED,
        "unauthorized",
        "this needs the header `Authorization: Bearer TOKEN`",
    )
}

pub(super) fn counter(node: &Node, route: &str, status: StatusCode) -> Counter {
    let labels = [("route", route.into()), ("status", status.as_str().into())];
    node.0.metrics.requests.get_or_create(&labels).clone()
}

/// A route's label. It goes by the pattern's end, since the router may be mounted under a prefix.
fn route_name(pattern: &str) -> &'static str {
    const ENDS: [(&str, &str); 16] = [
        ("/{*key}", "record"),
        ("/records", "list"),
        ("/lookup", "lookup"),
        ("/{*value}", "by"),
        ("/watch", "watch"),
        ("/history", "status"),
        ("/v1/status", "status"),
        ("/v1/notify", "notify"),
        ("/report", "peer"),
        ("/copies/{dataset}", "peer"),
        ("/{application}", "migration"),
        ("/version", "version"),
        ("/health", "health"),
        ("/ready", "ready"),
        ("/metrics", "metrics"),
        ("/openapi.json", "openapi"),
    ];
    ENDS.iter().find(|(end, _)| pattern.ends_with(end)).map_or("page", |(_, name)| name)
}
