use std::sync::Arc;

use crate::{
    Clock, Token,
    load::peers::{HttpPeers, Peers},
    store::Store,
};

/// All that a node or a publisher needs from outside, so that a simulation can stand in for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Services {
    /// Where versions are published.
    pub store: Arc<dyn Store>,
    /// The way to nodes.
    pub peers: Arc<dyn Peers>,
    /// The wall clock.
    pub clock: Clock,
}

impl Services {
    /// `store`, with nodes reached over HTTP and the machine's clock.
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self::with_token(store, None)
    }

    /// The same, for nodes that need a token.
    pub fn with_token(store: Arc<dyn Store>, token: Option<Token>) -> Self {
        Self {
            peers: Arc::new(HttpPeers::new(store.namespace(), token)),
            store,
            clock: Clock::system(),
        }
    }
}
