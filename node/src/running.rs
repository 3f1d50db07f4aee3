use std::{ops::Deref, sync::Arc};

use snapsync_common::{
    Namespace, Services,
    store::{InvalidUrl, RedisStore},
};
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Node, NodeConfig};

/// A [`Node`] that follows in the background, until this is dropped.
///
/// Clone the node out of it to share that; the clones keep their last data when this goes.
#[derive(Debug)]
#[must_use = "the node stops following when this is dropped"]
pub struct Running {
    node: Node,
    task: JoinHandle<()>,
    stop: DropGuard,
}

impl Node {
    /// Follows every dataset of the default namespace in the Redis at `url`.
    ///
    /// It returns at once, and fails only if the URL is invalid: Redis may be down. It must be
    /// called within a tokio runtime.
    pub fn connect(url: &str) -> Result<Running, InvalidUrl> {
        Self::connect_with(url, Namespace::default(), NodeConfig::default())
    }

    /// [`connect`](Self::connect), with a namespace and settings.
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
        let store = Arc::new(RedisStore::new(url.parse()?, namespace));
        let services = Services::with_token(store, config.tokens.first().cloned());
        Ok(Self::new(config, services).spawn())
    }

    /// Runs it in a task of its own.
    #[doc(hidden)]
    pub fn spawn(self) -> Running {
        let (node, stop) = (self.clone(), CancellationToken::new());
        let shutdown = stop.clone();
        Running {
            node,
            task: tokio::spawn(async move { self.run(shutdown).await }),
            stop: stop.drop_guard(),
        }
    }
}

impl Running {
    /// Stops following, and waits until the node has withdrawn its report.
    pub async fn stop(self) {
        drop(self.stop);
        if let Err(failure) = self.task.await {
            std::panic::resume_unwind(failure.into_panic());
        }
    }
}

impl Deref for Running {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}
