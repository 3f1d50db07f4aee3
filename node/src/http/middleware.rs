//! The middleware around every route. It checks the request's token, and counts the response.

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

use super::{ApiError, routes::status};
use crate::Node;

/// The `route` label in the metrics, by the end of the route's pattern. The start of a pattern is
/// not known, because the router may be mounted under a prefix.
const ROUTE_LABELS: [(&str, &str); 18] = [
    ("/{*key}", "record"),
    ("/records", "list"),
    ("/lookup", "lookup"),
    ("/{*value}", "by"),
    ("/watch", "watch"),
    ("/changes", "changes"),
    ("/clients", "changes"),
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

pub(super) async fn authorize_and_count(
    State(node): State<Node>,
    path: MatchedPath,
    request: Request,
    next: Next,
) -> Response {
    let route = route_label(path.as_str());
    let is_public = matches!(route, "health" | "ready");
    let response = if is_public || is_authorized(&node, request.headers()) {
        next.run(request).await
    } else {
        // A browser cannot send the token when it opens the status page. So the page, which
        // contains no data, is sent with the 401, and asks the user for the token.
        let body = match route {
            "page" => status::page().await,
            _ => ApiError::unauthorized().into_response(),
        };
        (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], body).into_response()
    };
    request_counter(&node, route, response.status()).inc();
    response
}

#[inline]
pub(super) fn is_authorized(node: &Node, headers: &HeaderMap) -> bool {
    let tokens = &node.state.config.tokens;
    tokens.is_empty()
        || Token::authorize(tokens, headers.get(AUTHORIZATION).map(HeaderValue::as_bytes))
}

pub(super) fn request_counter(node: &Node, route: &str, status: StatusCode) -> Counter {
    let labels = [("route", route.into()), ("status", status.as_str().into())];
    node.state.metrics.requests.get_or_create(&labels).clone()
}

/// Returns the label of the route with this pattern. Only the status page has no entry.
fn route_label(pattern: &str) -> &'static str {
    let entry = ROUTE_LABELS.iter().find(|(suffix, _)| pattern.ends_with(suffix));
    entry.map_or("page", |(_, label)| label)
}
