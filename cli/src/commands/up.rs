//! `up`: runs a node, a collector and the streams in one process.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;
use snapsync_collector::CollectorStatus;
use snapsync_common::{
    Version,
    net::metrics::StatusProvider,
    store::{EmbeddedStore, Store},
};
use snapsync_node::Node;
use snapsync_stream::{StreamStatuses, Streams};
use tokio::{sync::watch, time::sleep};

use super::{
    App,
    file_input::replace_settings_with_flags,
    node::{NodeServer, node_config},
    stream::run_streams,
    up_file,
};
use crate::{
    args::{NodeArgs, UpArgs},
    config::Config,
    exit::Failure,
    service::{ConfigStatus, serve_probes, watch_config},
};

/// The characters that are escaped in a key, so that it is safe in a URL and in a shell.
const ESCAPED_IN_KEYS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b':');
/// How often to check whether the node has its first record.
const FIRST_RECORD_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(super) async fn run(mut app: App<'_>, mut args: UpArgs) -> Result<(), Failure> {
    let store =
        if app.config.redis.is_some() { app.redis() } else { Arc::new(EmbeddedStore::default()) };
    match (args.file.take(), &app.config.file) {
        (Some(_), Some(_)) => {
            return Err(Failure::input("pass a file to serve or -c FILE, not both"));
        }
        (Some(file), None) => {
            let dataset = app.interruptible(up_file::dataset_for(file, &args, &*store)).await;
            let (name, config) = dataset.map_err(replace_settings_with_flags)?;
            args.node.dataset = vec![name.clone()];
            app.config.datasets.insert(name, config);
        }
        (None, Some(_)) => app.require_datasets_or_streams()?,
        (None, None) => {
            return Err(Failure::input(
                "nothing to collect: pass a file to serve, or -c FILE with a [datasets.NAME] section",
            ));
        }
    }
    serve(&app, args.node, store).await
}

async fn serve(app: &App<'_>, args: NodeArgs, store: Arc<dyn Store>) -> Result<(), Failure> {
    let config = node_config(app, args);
    if !config.upstreams.is_empty() {
        return Err(Failure::input(
            "`up` serves what it publishes, so it takes no upstream: use `snapsync node`",
        ));
    }
    let server = NodeServer::bind(config, app.services(store.clone()))?;
    let node = server.node.clone();
    let address = server.address;
    let base_url = server.url.clone();

    let serve = server.run(app.shutdown).map(Ok);
    let publish = run_publishers(app, store);
    let example = print_example(app, &node, address, &base_url);
    tokio::try_join!(serve, publish, example)?;
    Ok(())
}

/// Runs the collector and the streams until shutdown, with the probe server and the config reload.
async fn run_publishers(app: &App<'_>, store: Arc<dyn Store>) -> Result<(), Failure> {
    let collector_status = CollectorStatus::default();
    let stream_statuses = StreamStatuses::default();
    let config_status = ConfigStatus::default();
    let datasets = watch::Sender::new(app.config.datasets.clone());
    let streams = watch::Sender::new(app.config.runnable_streams.clone());

    let providers: Vec<Box<dyn StatusProvider>> = vec![
        Box::new(collector_status.clone()),
        Box::new(stream_statuses.clone()),
        Box::new(config_status.clone()),
    ];
    let apply_config = |config: Config| {
        streams.send_replace(config.runnable_streams);
        datasets.send_replace(config.datasets);
    };
    let collect = snapsync_collector::run(
        app.publish_context(store.clone()),
        datasets.subscribe(),
        collector_status,
        app.shutdown.clone(),
    );
    let stream = run_streams_until_shutdown(app, store.clone(), &streams, stream_statuses);
    tokio::select! {
        biased;
        failure = serve_probes(&app.config, None, providers) => failure,
        failure = watch_config(&app.config, &config_status, &*store, apply_config) => failure,
        _ = async { tokio::join!(collect, stream) } => Ok(()),
    }
}

/// Runs the streams. When all of them have ended, the next config reload starts them again.
///
/// Their errors are only logged, because the node must keep serving.
async fn run_streams_until_shutdown(
    app: &App<'_>,
    store: Arc<dyn Store>,
    streams: &watch::Sender<Streams>,
    statuses: StreamStatuses,
) {
    loop {
        let result = run_streams(app, store.clone(), streams.subscribe(), statuses.clone()).await;
        if let Err(failure) = result {
            tracing::error!("{}", failure.message);
        }
        let mut reloads = streams.subscribe();
        let is_shutting_down = app.shutdown.run_until_cancelled(reloads.changed()).await.is_none();
        if is_shutting_down {
            return;
        }
    }
}

/// Prints a request for the user to try, as soon as the node has a record.
async fn print_example(
    app: &App<'_>,
    node: &Node,
    address: SocketAddr,
    base_url: &str,
) -> Result<(), Failure> {
    let wait_for_record = async {
        loop {
            if let Some(url) = example_url(&app.config, node, base_url) {
                return url;
            }
            sleep(FIRST_RECORD_POLL_INTERVAL).await;
        }
    };
    let Some(url) = app.shutdown.run_until_cancelled(wait_for_record).await else {
        return Ok(());
    };
    let needs_token = app.config.node.requires_token();
    let header = if needs_token { "-H 'Authorization: Bearer TOKEN' " } else { "" };
    app.output.print(&json!({ "listen": address, "example": url }), || {
        format!("\nServing, with a status page at {base_url}/. Try:\n\n  curl {header}{url}\n")
    })
}

/// Returns the URL of one record of a configured dataset, if the node has any.
fn example_url(config: &Config, node: &Node, base_url: &str) -> Option<String> {
    let mut datasets = config.datasets.keys().chain(config.streamed_datasets());
    datasets.find_map(|name| {
        // Unlike `snapshot`, `next` does not count as a read in the metrics.
        let snapshot = node.next(name.as_str(), Version(0)).now_or_never()?.ok()?;
        let key = snapshot.iter().next()?.key();
        let escaped_key = utf8_percent_encode(&key, ESCAPED_IN_KEYS);
        Some(format!("{base_url}/v1/datasets/{name}/records/{escaped_key}"))
    })
}
