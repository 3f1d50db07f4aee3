//! The store, the peers and the clock that a node or a publisher is given.

use std::sync::Arc;

use crate::{
    Clock,
    load::peers::{Credentials, HttpPeers, Peers},
    store::Store,
};

/// Everything that a node or a publisher needs from outside. A simulation can replace each part.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Services {
    /// Where versions are published.
    pub store: Arc<dyn Store>,
    /// The client for direct requests to nodes.
    pub peers: Arc<dyn Peers>,
    /// The wall clock.
    pub clock: Clock,
}

impl Services {
    /// Creates services that use `store`, reach nodes over HTTP, and read the system clock.
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self::with_credentials(store, Credentials::default())
    }

    /// Does the same as [`new`](Self::new), and uses `credentials` in each request to a node.
    pub fn with_credentials(store: Arc<dyn Store>, credentials: Credentials) -> Self {
        let peers = Arc::new(HttpPeers::new(store.namespace(), credentials));
        Self { store, peers, clock: Clock::system() }
    }
}
