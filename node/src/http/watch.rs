//! Server-sent events for each new version.

use std::convert::Infallible;

use axum::{
    extract::State,
    response::{
        IntoResponse,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{
    ApiError,
    answer::VERSION_HEADER,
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
) -> Result<impl IntoResponse, ApiError> {
    let first = [(VERSION_HEADER, freshness.snapshot(&node, &dataset).await?.version().0)];
    let draining = node.0.draining.clone().cancelled_owned();
    let events =
        stream::unfold((node, dataset, Default::default()), async |(node, dataset, last)| {
            let snapshot = node.arrival(&dataset, last).await;
            let mut data = json!({ "version": snapshot.version(), "records": snapshot.records() });
            if snapshot.is_deleted() {
                data["deleted"] = true.into();
            }
            let event = Event::default().id(snapshot.version().to_string()).data(data.to_string());
            Some((Ok::<_, Infallible>(event), (node, dataset, snapshot.version())))
        });
    Ok((first, Sse::new(events.take_until(draining)).keep_alive(KeepAlive::default())))
}
