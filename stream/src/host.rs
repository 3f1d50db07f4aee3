use std::sync::Arc;

use snapsync_collector::PublishContext;
use snapsync_common::{Clock, Services, store::Store};
use url::Url;

/// What the streams of one process share: where their state lives, and how they publish.
#[derive(Clone, Debug)]
pub struct Host {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) clock: Clock,
    pub(crate) publishing: PublishContext,
}

impl Host {
    /// Streaming through `services`. The nodes in `notify` get notices by HTTP as well.
    pub fn new(services: Services, notify: Vec<Url>) -> Self {
        let (store, clock) = (services.store.clone(), services.clock.clone());
        let mut publishing = PublishContext::new(services);
        publishing.notify = notify;
        Self { store, clock, publishing }
    }
}
