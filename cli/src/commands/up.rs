use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use snapsync_common::store::{EmbeddedStore, Store};
use snapsync_node::Node;
use tokio::sync::watch;

use super::{
    App,
    node::{Server, settings},
    probes, reload,
};
use crate::{args::NodeArgs, exit::Failure};

/// What must be escaped in a key for it to be safe in a URL and in a shell.
const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b':');

pub(super) async fn run(app: &App<'_>, args: NodeArgs) -> Result<(), Failure> {
    app.require_work()?;
    let store =
        if app.config.redis.is_some() { app.redis() } else { Arc::new(EmbeddedStore::default()) };
    let server = Server::bind(settings(app, args), app.services(store.clone()))?;
    let (node, address) = (server.node.clone(), server.address);
    let greet = async {
        app.shutdown.run_until_cancelled(greet(app, &node, address)).await.unwrap_or(Ok(()))
    };
    tokio::try_join!(server.run(app.shutdown).map(Ok), keep_publishing(app, store), greet).map(drop)
}

/// Runs the collector and the streams until shutdown, with their probes, and follows the config file.
async fn keep_publishing(app: &App<'_>, store: Arc<dyn Store>) -> Result<(), Failure> {
    let boards =
        (snapsync_collector::CollectorStatus::default(), snapsync_stream::Board::default());
    let (datasets, streams) = (
        watch::Sender::new(app.config.datasets.clone()),
        watch::Sender::new(app.config.running_streams.clone()),
    );
    let collect = snapsync_collector::run(
        app.publishing(store.clone()),
        datasets.subscribe(),
        boards.0.clone(),
        app.shutdown.clone(),
    );
    // The node goes on serving when the streams have ended, and a new config tries them again.
    let stream = async {
        loop {
            let ended = super::stream::keep_streaming(
                app,
                store.clone(),
                streams.subscribe(),
                boards.1.clone(),
            )
            .await;
            ended.unwrap_or_else(|failure| tracing::error!("{}", failure.message));
            if app.shutdown.run_until_cancelled(streams.subscribe().changed()).await.is_none() {
                return;
            }
        }
    };
    let apply = |config: crate::config::Config| {
        streams.send_replace(config.running_streams);
        datasets.send_replace(config.datasets);
    };
    tokio::select! {
        biased;
        failed = probes::serve(app, None, vec![Box::new(boards.0.clone()), Box::new(boards.1.clone())]) => failed,
        failed = reload::follow(app, apply) => failed,
        _ = async { tokio::join!(collect, stream) } => Ok(()),
    }
}

/// Prints a request to try, as soon as there is a record to ask for.
async fn greet(app: &App<'_>, node: &Node, address: SocketAddr) -> Result<(), Failure> {
    let example = || {
        app.config.datasets.keys().chain(app.config.streamed()).find_map(|name| {
            let snapshot = node.snapshot(name.as_str()).ok()?;
            let key = snapshot.iter().next()?.key();
            let key = utf8_percent_encode(&key, UNSAFE);
            Some(format!("http://{address}/v1/datasets/{name}/records/{key}"))
        })
    };
    loop {
        if let Some(url) = example() {
            let login = if app.config.node.tokens.is_empty() {
                ""
            } else {
                "-H 'Authorization: Bearer TOKEN' "
            };
            let text = || {
                format!(
                    "\nServing, with a status page at http://{address}/. Try:\n\n  curl {login}{url}\n"
                )
            };
            return app.output.result(&json!({ "listen": address, "example": url }), text);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
