//! Starts a node in a background task, and stops it again.

use std::{ops::Deref, sync::Arc};

use snapsync_common::{
    Namespace, Services,
    runtime::propagate_panic,
    store::{InvalidUrl, RedisStore, RedisUrl},
};
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Node, NodeConfig};

/// A [`Node`] that follows in the background until this value is dropped.
///
/// To share the node, clone the [`Node`] that this dereferences to. After this value is dropped,
/// the clones keep serving their last data.
#[derive(Debug)]
#[must_use = "the node stops following when this is dropped"]
pub struct Running {
    node: Node,
    task: JoinHandle<()>,
    shutdown_guard: DropGuard,
}

impl Node {
    /// Follows every dataset of the default namespace in the Redis at `url`.
    ///
    /// This returns at once, even if Redis is down, and fails only if the URL is invalid. It must
    /// be called within a tokio runtime.
    pub fn connect(url: &str) -> Result<Running, InvalidUrl> {
        Self::connect_with(url, Namespace::default(), NodeConfig::default())
    }

    /// Does the same as [`connect`](Self::connect), with a namespace and settings of your choice.
    ///
    /// If `config` has [`upstreams`](NodeConfig::upstreams), the node follows those. `url` is then
    /// ignored, and may be empty.
    ///
    /// ```
    /// # use snapsync_node::{Node, NodeConfig};
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let mut config = NodeConfig::default();
    /// config.datasets.insert("plans".parse()?);
    /// config.cache_dir = Some(std::env::temp_dir().join("plans-cache"));
    /// # config.cache_dir = None;
    /// let node = Node::connect_with("redis://127.0.0.1:0", "shop".parse()?, config)?;
    /// assert!(!node.is_ready());
    /// # Ok(()) }
    /// ```
    pub fn connect_with(
        url: &str,
        namespace: Namespace,
        config: NodeConfig,
    ) -> Result<Running, InvalidUrl> {
        let url = if config.upstreams.is_empty() { url.parse()? } else { RedisUrl::default() };
        let store = Arc::new(RedisStore::new(url, namespace));
        let services = Services::with_credentials(store, config.credentials());
        Ok(Self::new(config, services).spawn())
    }

    /// Runs the node in a new task.
    #[doc(hidden)]
    pub fn spawn(self) -> Running {
        let node = self.clone();
        let shutdown = CancellationToken::new();
        let shutdown_guard = shutdown.clone().drop_guard();
        let task = tokio::spawn(async move { self.run(shutdown).await });
        Running { node, task, shutdown_guard }
    }
}

impl Running {
    /// Stops following, and waits until the node has deleted its report from the store.
    pub async fn stop(self) {
        drop(self.shutdown_guard);
        propagate_panic(self.task.await);
    }
}

impl Deref for Running {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
