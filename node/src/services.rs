//! What a node needs from outside the process.

use std::sync::Arc;

use snapsync_common::{
    Clock, Services,
    load::peers::{HttpPeers, Peers},
    store::{NodeRegistry, StateStore, VersionSource},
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
    /// The client for requests to other nodes.
    pub(crate) peers: Arc<dyn Peers>,
    pub(crate) clock: Clock,
}

impl NodeServices {
    /// Returns the services for a node that only reads versions from `source`.
    pub fn read_only(source: Arc<dyn VersionSource>) -> Self {
        let peers = Arc::new(HttpPeers::new(source.namespace(), None));
        Self { source, registry: None, state_store: None, peers, clock: Clock::system() }
    }
}

impl From<Services> for NodeServices {
    fn from(services: Services) -> Self {
        let Services { store, peers, clock, .. } = services;
        Self {
            source: store.clone(),
            registry: Some(store.clone()),
            state_store: Some(store),
            peers,
            clock,
        }
    }
}
