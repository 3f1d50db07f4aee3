//! The interface through which a load reuses pages that are already in memory.

use std::sync::Arc;

use super::Page;
use crate::{Digest, Result};

/// A cache of pages by digest, so that versions share the pages that they have in common.
pub trait PageCache: Send + Sync {
    /// Returns the page with this digest, if it is in the cache.
    fn find(&self, digest: Digest) -> Option<Page>;

    /// Adds a new page. Fails if there is no room for it.
    fn insert(&self, page: &Page) -> Result<()>;
}

/// A cache that keeps nothing, for a reader that has only one version at a time.
#[derive(Debug)]
pub struct NoCache;

impl NoCache {
    /// Returns this cache in the form that the loading functions take.
    pub fn shared() -> Arc<dyn PageCache> {
        Arc::new(Self)
    }
}

impl PageCache for NoCache {
    fn find(&self, _: Digest) -> Option<Page> {
        None
    }

    fn insert(&self, _: &Page) -> Result<()> {
        Ok(())
    }
}
