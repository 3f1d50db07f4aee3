use std::{
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroUsize,
    thread::available_parallelism,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use snapsync_common::Services;
use snapsync_node::{Node, NodeConfig, http};
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};
use tokio_util::sync::CancellationToken;

use super::App;
use crate::{args::NodeArgs, exit::Failure};

pub(super) async fn run(app: &App<'_>, args: NodeArgs) -> Result<(), Failure> {
    // A node has nothing to reload, and must not die of a signal that is meant for a collector.
    let _ignored = signal(SignalKind::hangup()).map_err(Failure::service)?;
    limit_loading_threads();
    Server::bind(settings(app, args), app.services(app.redis()))?.run(app.shutdown).await;
    Ok(())
}

/// The config file's `[node]` section, under the flags.
pub(super) fn settings(app: &App<'_>, args: NodeArgs) -> NodeConfig {
    let mut config = app.config.node.clone();
    config.listen = args.listen.or(config.listen);
    config.max_connections = args.max_connections.unwrap_or(config.max_connections);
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
    pub(super) fn bind(mut config: NodeConfig, services: Services) -> Result<Self, Failure> {
        let wanted = config.listen.unwrap_or((Ipv4Addr::LOCALHOST, 8080).into());
        let refuse = |error| {
            Failure::service(format!(
                "cannot listen on {wanted}: {error}; choose another with --listen"
            ))
        };
        let listener = listen(wanted).map_err(refuse)?;
        let address = listener.local_addr().map_err(refuse)?;
        config.listen = Some(address);
        config.max_connections = config.max_connections.min(room_for_connections());
        tracing::info!("listening on http://{address}");
        if !address.ip().is_loopback() && config.tokens.is_empty() {
            tracing::warn!("anyone who can reach {address} can read every dataset: set --token");
        }
        Ok(Self { node: Node::new(config, services), address, listener })
    }

    /// Serves until `shutdown`, and follows until the last request has been answered.
    pub(super) async fn run(self, shutdown: &CancellationToken) {
        let drained = CancellationToken::new();
        let serve = async {
            let _on_any_exit = drained.drop_guard_ref();
            http::serve(self.node.clone(), self.listener, shutdown.clone()).await
        };
        tokio::join!(serve, self.node.run(drained.clone()));
    }
}

/// With a long backlog, so that a burst of clients does not lose its first packets.
fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

/// Raises the limit on open files as far as allowed, and leaves some for Redis, the disk and probes.
fn room_for_connections() -> NonZeroUsize {
    let allowed = getrlimit(Resource::Nofile).maximum;
    let _the_old_limit_stays =
        setrlimit(Resource::Nofile, Rlimit { current: allowed, maximum: allowed });
    let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |files| files as usize);
    NonZeroUsize::new(files.saturating_sub(384).max(files / 4)).unwrap_or(NonZeroUsize::MIN)
}

/// glibc gives each thread a heap, and each heap stays as large as its greatest share of the pages.
/// After many deltas, a node that loads on 16 threads takes half as much again as one on 2.
fn limit_loading_threads() {
    if std::env::var_os("RAYON_NUM_THREADS").is_none() {
        let threads = available_parallelism().map_or(1, NonZeroUsize::get).min(2);
        let _started_already = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
    }
}
