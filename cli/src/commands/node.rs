use std::{net::SocketAddr, sync::Arc};

use snapsync_common::{Services, store::Store};
use snapsync_node::{Node, NodeConfig, http};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::App;
use crate::{args::NodeArgs, exit::Failure};

pub(super) async fn run(app: &App<'_>, args: NodeArgs) -> Result<(), Failure> {
    Server::bind(settings(app, args), app.redis()).await?.run(app.shutdown).await
}

/// The config file's `[node]` section, under the flags.
pub(super) fn settings(app: &App<'_>, args: NodeArgs) -> NodeConfig {
    let mut config = app.config.node.clone();
    config.listen = args.listen.unwrap_or(config.listen);
    config.poll = args.poll.unwrap_or(config.poll);
    config.drain = args.drain.unwrap_or(config.drain);
    config.name = args.name.or(config.name);
    config.advertise = args.advertise.or(config.advertise);
    config.cache_dir = args.cache_dir.or(config.cache_dir);
    config.max_memory = args.max_memory.or(config.max_memory);
    if !args.peer.is_empty() {
        config.peers = args.peer;
    }
    if !args.dataset.is_empty() {
        config.datasets = args.dataset.into_iter().collect();
    }
    config
}

/// A node with its socket.
pub(super) struct Server {
    pub(super) node: Node,
    pub(super) address: SocketAddr,
    listener: TcpListener,
}

impl Server {
    pub(super) async fn bind(
        mut config: NodeConfig,
        store: Arc<dyn Store>,
    ) -> Result<Self, Failure> {
        let wanted = config.listen;
        let refuse = |error| {
            Failure::service(format!(
                "cannot listen on {wanted}: {error}; choose another with --listen"
            ))
        };
        let listener = TcpListener::bind(wanted).await.map_err(refuse)?;
        let address = listener.local_addr().map_err(refuse)?;
        config.listen = address;
        tracing::info!("listening on http://{address}");
        Ok(Self { node: Node::new(config, Services::new(store)), address, listener })
    }

    /// Serves until `shutdown`, and follows until the last request has been answered.
    pub(super) async fn run(self, shutdown: &CancellationToken) -> Result<(), Failure> {
        let drained = CancellationToken::new();
        let serve = async {
            let _on_any_exit = drained.drop_guard_ref();
            http::serve(self.node.clone(), self.listener, shutdown.clone()).await
        };
        tokio::join!(serve, self.node.run(drained.clone())).0.map_err(Failure::service)
    }
}
