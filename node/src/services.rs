//! What a node needs from outside the process.

use std::sync::Arc;

use snapsync_common::{
    Clock, Services,
    load::peers::{Credentials, HttpPeers, Peers},
    store::{NodeRegistry, StateStore, VersionSource},
};

use crate::{
    NodeConfig,
    upstream::{Upstreams, protocol::Hop},
};

/// The services that a node uses. None of them can write a version.
#[derive(Clone, Debug)]
pub struct NodeServices {
    /// Where the node reads published versions.
    pub(crate) source: Arc<dyn VersionSource>,
    /// Where nodes put their reports. Without it, the node does not report, and knows only the
    /// peers in its config.
    pub(crate) registry: Option<Arc<dyn NodeRegistry>>,
    /// Where applications confirm the phases of a migration. Migrations need the registry too.
    pub(crate) state_store: Option<Arc<dyn StateStore>>,
    /// The nodes that take the place of the store, as both `source` and `registry`.
    pub(crate) upstreams: Option<Arc<Upstreams>>,
    /// The client for requests to other nodes.
    pub(crate) peers: Arc<dyn Peers>,
    pub(crate) clock: Clock,
}

impl NodeServices {
    /// Returns the services for a node that only reads versions from `source`.
    pub fn read_only(source: Arc<dyn VersionSource>) -> Self {
        let peers = Arc::new(HttpPeers::new(source.namespace(), Credentials::default()));
        Self {
            source,
            registry: None,
            state_store: None,
            upstreams: None,
            peers,
            clock: Clock::system(),
        }
    }

    /// Replaces the store by the upstreams in `config`, if it has any.
    pub(crate) fn with_upstreams(self, config: &NodeConfig, this_node: &Hop) -> Self {
        if config.upstreams.is_empty() {
            return self;
        }
        let namespace = self.source.namespace();
        let upstreams =
            Arc::new(Upstreams::new(config, this_node.clone(), namespace, self.peers.clone()));
        Self {
            source: upstreams.clone(),
            registry: Some(upstreams.clone()),
            state_store: None,
            upstreams: Some(upstreams),
            ..self
        }
    }
}

impl From<Services> for NodeServices {
    fn from(services: Services) -> Self {
        let Services { store, peers, clock, .. } = services;
        Self {
            source: store.clone(),
            registry: Some(store.clone()),
            state_store: Some(store),
            upstreams: None,
            peers,
            clock,
        }
    }
}
