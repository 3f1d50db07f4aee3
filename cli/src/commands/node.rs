//! `node`: follows datasets and serves them over HTTP. `up` also uses this server.

use std::{
    io,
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

const DEFAULT_PORT: u16 = 8080;
/// The listen backlog. It is long, so that a burst of clients does not lose its first packets.
const LISTEN_BACKLOG: u32 = 4096;
/// How many file descriptors are kept free for Redis, the disk cache and probes.
const RESERVED_FILES: usize = 384;
const MAX_LOADING_THREADS: usize = 2;

pub(super) async fn run(app: &App<'_>, args: NodeArgs) -> Result<(), Failure> {
    // This handler makes the process ignore SIGHUP. A node has nothing to reload, and a signal that
    // is meant for a collector must not kill it.
    let _hangups = signal(SignalKind::hangup()).map_err(Failure::service)?;
    limit_loading_threads();
    let server = NodeServer::bind(node_config(app, args), app.services(app.redis()))?;
    server.run(app.shutdown).await;
    Ok(())
}

/// Returns the config file's `[node]` section, overridden by the flags.
pub(super) fn node_config(app: &App<'_>, args: NodeArgs) -> NodeConfig {
    let mut config = app.config.node.clone();
    config.listen = args.listen.or(config.listen);
    config.max_connections = args.max_connections.unwrap_or(config.max_connections);
    config.poll = args.poll.unwrap_or(config.poll);
    config.drain = args.drain.unwrap_or(config.drain);
    config.name = args.name.or(config.name);
    config.advertise = args.advertise.or(config.advertise);
    config.cache_dir = args.cache_dir.or(config.cache_dir);
    config.max_memory = args.max_memory.or(config.max_memory);
    config.stage = args.stage.map(|stage| stage.to_string()).or(config.stage);
    config.tls_cert = args.tls_cert.or(config.tls_cert);
    config.tls_key = args.tls_key.or(config.tls_key);
    if !args.upstream.is_empty() {
        config.upstreams = args.upstream;
    }
    if !args.peer.is_empty() {
        config.peers = args.peer;
    }
    if !args.dataset.is_empty() {
        config.datasets = args.dataset.into_iter().collect();
    }
    config
}

/// A node and the socket on which it serves HTTP.
pub(super) struct NodeServer {
    pub(super) node: Node,
    pub(super) address: SocketAddr,
    /// The address as a URL, with no slash at the end.
    pub(super) url: String,
    listener: TcpListener,
}

impl NodeServer {
    /// Opens the socket and creates the node, but does not start it.
    pub(super) fn bind(mut config: NodeConfig, services: Services) -> Result<Self, Failure> {
        config.check_readers().map_err(Failure::input)?;
        http::check_certificate(&config).map_err(Failure::input)?;
        let requested = config.listen.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
        let listen_error = |error| {
            Failure::service(format!(
                "cannot listen on {requested}: {error}; choose another with --listen"
            ))
        };
        let listener = listen(requested).map_err(listen_error)?;
        let address = listener.local_addr().map_err(listen_error)?;
        config.listen = Some(address);

        raise_open_file_limit();
        config.max_connections = config.max_connections.min(connections_within_file_limit());

        let url = format!("{}://{address}", config.scheme());
        tracing::info!("listening on {url}");
        if !address.ip().is_loopback() && !config.requires_token() {
            tracing::warn!(
                "anyone who can reach {address} can read every dataset, \
                 and can report as a follower, which publishers trust: set --token"
            );
        }
        Ok(Self { node: Node::new(config, services), address, url, listener })
    }

    /// Serves until `shutdown`. The node follows new versions until the last request is answered.
    pub(super) async fn run(self, shutdown: &CancellationToken) {
        let server_stopped = CancellationToken::new();
        let serve = async {
            let _cancel_on_drop = server_stopped.drop_guard_ref();
            http::serve(self.node.clone(), self.listener, shutdown.clone()).await
        };
        tokio::join!(serve, self.node.run(server_stopped.clone()));
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

/// Raises the soft limit on open files to the hard limit.
fn raise_open_file_limit() {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    // If this fails, the node works within the old limit.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit });
}

/// Returns how many connections the limit on open files allows.
fn connections_within_file_limit() -> NonZeroUsize {
    let max_files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    // Under a very low limit, connections still get a quarter of the files.
    let connections = max_files.saturating_sub(RESERVED_FILES).max(max_files / 4);
    NonZeroUsize::new(connections).unwrap_or(NonZeroUsize::MIN)
}

/// Limits the threads that load versions, unless `RAYON_NUM_THREADS` is set. This saves memory.
///
/// glibc gives each thread its own heap, and a heap stays as large as the most pages that it ever
/// contained. After many deltas, a node that loads on 16 threads uses 50% more memory than on 2.
fn limit_loading_threads() {
    if std::env::var_os("RAYON_NUM_THREADS").is_some() {
        return;
    }
    let cores = available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = cores.min(MAX_LOADING_THREADS);
    // This fails if the pool has already started. That pool is then used.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}
