//! The store, the peers and the clock that a node or a publisher is given.

use std::sync::Arc;

use crate::{
    Clock, Token,
    load::peers::{HttpPeers, Peers},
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
        Self::with_token(store, None)
    }

    /// Does the same as [`new`](Self::new), and sends `token` with each request to a node.
    pub fn with_token(store: Arc<dyn Store>, token: Option<Token>) -> Self {
        let peers = Arc::new(HttpPeers::new(store.namespace(), token));
        Self { store, peers, clock: Clock::system() }
    }
}
