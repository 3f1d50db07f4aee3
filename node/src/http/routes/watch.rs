//! Sends a server-sent event for each new version.

use std::convert::Infallible;

use axum::{
    extract::State,
    response::{
        IntoResponse,
        sse::{Event, KeepAlive, Sse},
    },
};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;
use snapsync_common::Version;

use crate::{
    Node, Snapshot,
    http::{
        ApiError,
        openapi::InDataset,
        params::{Freshness, Params},
        response::VERSION_HEADER,
    },
};

/// The current version, and then each one that the node switches to.
///
/// An event is made only when the client can take it, so a slow client skips to the newest version.
#[utoipa::path(
    get, path = "/v1/datasets/{dataset}/watch", params(InDataset, Freshness),
    responses((status = OK, description = "Events with `{\"version\", \"records\", \"digest\"}`", content_type = "text/event-stream", body = String)),
)]
pub(in crate::http) async fn watch(
    State(node): State<Node>,
    Params(dataset, freshness): Params<String>,
) -> Result<impl IntoResponse, ApiError> {
    let first_version = freshness.snapshot(&node, &dataset).await?.version();
    let draining = node.state.draining.clone().cancelled_owned();
    let events = version_events(node, dataset).take_until(draining);
    let headers = [(VERSION_HEADER, first_version.0)];
    Ok((headers, Sse::new(events).keep_alive(KeepAlive::default())))
}

/// One client's position in the versions of a dataset.
struct Subscription {
    node: Node,
    dataset: String,
    last_sent: Version,
}

fn version_events(node: Node, dataset: String) -> impl Stream<Item = Result<Event, Infallible>> {
    let subscription = Subscription { node, dataset, last_sent: Version(0) };
    stream::unfold(subscription, async |mut subscription| {
        let Subscription { node, dataset, last_sent } = &mut subscription;
        let snapshot = node.wait_for_version(dataset, *last_sent).await;
        *last_sent = snapshot.version();
        Some((Ok(version_event(&snapshot)), subscription))
    })
}

fn version_event(snapshot: &Snapshot) -> Event {
    let mut data = json!({
        "version": snapshot.version(),
        "records": snapshot.records(),
        "digest": snapshot.stamp().digest.to_string(),
    });
    if snapshot.is_deleted() {
        data["deleted"] = true.into();
    }
    Event::default().id(snapshot.version().to_string()).data(data.to_string())
}
