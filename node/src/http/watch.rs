//! Server-sent events for each new version.

use std::convert::Infallible;

use axum::{
    extract::State,
    response::sse::{Event, KeepAlive, Sse},
};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;

use super::{
    ApiError,
    openapi::InDataset,
    params::{Freshness, Params},
};
use crate::Node;

/// The current version, and then each one that the node switches to.
///
/// An event is made only when the client can take it, so a slow client skips to the newest version.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/watch", params(InDataset, Freshness),
    responses((status = OK, description = "Events with `{\"version\", \"records\"}`", content_type = "text/event-stream", body = String)),
)]
pub(super) async fn watch(
    State(node): State<Node>,
    Params(dataset, freshness): Params<String>,
) -> Result<Sse<impl Stream<Item = Result<Event, Infallible>>>, ApiError> {
    freshness.snapshot(&node, &dataset).await?;
    let draining = node.0.draining.clone().cancelled_owned();
    let events =
        stream::unfold((node, dataset, Default::default()), async |(node, dataset, last)| {
            let snapshot = node.arrival(&dataset, last).await;
            let mut data = json!({ "version": snapshot.version(), "records": snapshot.records() });
            if snapshot.is_deleted() {
                data["deleted"] = true.into();
            }
            let event = Event::default().id(snapshot.version().to_string()).data(data.to_string());
            Some((Ok(event), (node, dataset, snapshot.version())))
        });
    Ok(Sse::new(events.take_until(draining)).keep_alive(KeepAlive::default()))
}
