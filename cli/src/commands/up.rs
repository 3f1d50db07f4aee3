use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use snapsync_common::store::EmbeddedStore;
use snapsync_node::Node;

use super::{
    App, collector,
    node::{Server, settings},
};
use crate::{args::NodeArgs, exit::Failure};

/// What must be escaped in a key for it to be safe in a URL and in a shell.
const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b':');

pub(super) async fn run(app: &App<'_>, args: NodeArgs) -> Result<(), Failure> {
    app.require_datasets()?;
    let store =
        if app.config.redis.is_some() { app.redis() } else { Arc::new(EmbeddedStore::default()) };
    let server = Server::bind(settings(app, args), app.services(store.clone()))?;
    let (node, address) = (server.node.clone(), server.address);
    let greet = async {
        app.shutdown.run_until_cancelled(greet(app, &node, address)).await.unwrap_or(Ok(()))
    };
    tokio::try_join!(
        server.run(app.shutdown).map(Ok),
        collector::keep_collecting(app, store),
        greet
    )
    .map(drop)
}

/// Prints a request to try, as soon as there is a record to ask for.
async fn greet(app: &App<'_>, node: &Node, address: SocketAddr) -> Result<(), Failure> {
    let example = || {
        app.config.datasets.keys().find_map(|name| {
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
