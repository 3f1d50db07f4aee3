//! The interface through which a load reuses pages, and stays within a memory limit.

use std::sync::Arc;

use super::Page;
use crate::{Digest, Result};

/// A cache of pages by digest, so that versions share the pages that they have in common.
pub trait PageCache: Send + Sync {
    /// Returns the page with this digest, if it is in the cache.
    fn find(&self, digest: Digest) -> Option<Page>;

    /// Adds a new page. Fails if there is no room for it.
    fn insert(&self, page: &Page) -> Result<()>;

    /// Returns true if large deltas may make patched pages, because the cache's owner
    /// [folds](super::PageTable::fold_some_patches) them later.
    fn accepts_patches(&self) -> bool {
        false
    }

    /// Reserves `bytes` for buffers that a load is about to allocate. Fails if there is no room.
    fn reserve_scratch(&self, _bytes: usize) -> Result<ScratchGuard> {
        Ok(None)
    }
}

/// Keeps scratch space reserved until it is dropped. It is `None` if nothing had to be reserved.
pub type ScratchGuard = Option<Box<dyn Send + Sync>>;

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
