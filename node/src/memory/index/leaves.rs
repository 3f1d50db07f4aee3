//! A sorted list of entries, packed into arrays that are called leaves.
//!
//! A persistent map finds a leaf by its fence, which is a lower bound of its entries' sort keys. A
//! change copies one leaf and a few nodes of that map, and versions share everything else.

use std::{ops::Bound, slice::Chunks, sync::Arc};

use imbl::OrdMap;
use rayon::prelude::*;
use snapsync_common::{Result, runtime::yield_cpu};

use crate::memory::{PagePool, reservation::Reservation};

/// The most entries in a new leaf.
const NEW_LEAF_ENTRIES: usize = 192;
/// A leaf that grows beyond this is split.
pub(super) const MAX_LEAF_ENTRIES: usize = 256;
/// Leaves are never merged. If their mean size falls below this, the index is built again.
const MIN_MEAN_LEAF_ENTRIES: usize = 64;
/// The memory that a leaf takes in addition to its entries and its fence.
const LEAF_OVERHEAD_BYTES: usize = 160;
/// The fewest leaves that one rayon job writes.
pub(super) const MIN_LEAVES_PER_JOB: usize = 32;

/// Consecutive entries. Their memory counts against the limit until the last version frees them.
#[derive(Debug)]
pub(super) struct Leaf<E> {
    pub(super) fence: Arc<[u8]>,
    /// How many bytes of the fence every entry's sort key starts with. Only sorted indexes use it.
    pub(super) prefix_length: usize,
    pub(super) entries: Box<[E]>,
    _reservation: Reservation,
}

impl<E> Leaf<E> {
    /// Creates a leaf. Fails if it does not fit within the memory limit.
    pub(super) fn new(
        fence: Arc<[u8]>,
        prefix_length: usize,
        entries: Box<[E]>,
        pool: &Arc<PagePool>,
    ) -> Result<Arc<Self>> {
        yield_cpu();
        let bytes = size_of_val(&*entries) + fence.len() + LEAF_OVERHEAD_BYTES;
        let _reservation = Reservation::new(pool, bytes as u64)?;
        Ok(Arc::new(Self { fence, prefix_length, entries, _reservation }))
    }
}

/// Splits `items` into the parts for new leaves, which have about the same size.
pub(super) fn split_for_leaves<T>(items: &[T]) -> Chunks<'_, T> {
    let leaf_count = items.len().div_ceil(NEW_LEAF_ENTRIES).max(1);
    items.chunks(items.len().div_ceil(leaf_count).max(1))
}

/// The changes that belong to one leaf, in order. There is no leaf if the list is empty.
pub(super) struct LeafChanges<'a, E, T> {
    pub(super) leaf: Option<&'a Leaf<E>>,
    pub(super) removed: &'a [T],
    pub(super) added: &'a [T],
}

/// The leaves of one version of an index. None of them is empty.
#[derive(Clone, Debug)]
pub(super) struct Leaves<E> {
    by_fence: OrdMap<Arc<[u8]>, Arc<Leaf<E>>>,
    entry_count: usize,
}

impl<E: Clone + Send + Sync> Leaves<E> {
    /// Creates the leaves for `items`, which must be sorted.
    pub(super) fn build<T: Sync>(
        items: &[T],
        build_leaf: impl Fn(&[T]) -> Result<Arc<Leaf<E>>> + Sync + Send,
    ) -> Result<Self> {
        let parts: Vec<_> = split_for_leaves(items).collect();
        let new_leaves = parts.into_par_iter().with_min_len(MIN_LEAVES_PER_JOB).map(build_leaf);
        let mut leaves = Self { by_fence: OrdMap::new(), entry_count: 0 };
        for leaf in new_leaves.collect::<Result<Vec<_>>>()? {
            leaves.insert(leaf);
        }
        Ok(leaves)
    }

    /// Returns a copy in which `rewrite` has replaced each leaf that has changes, by any number of
    /// leaves. Both lists of changes must be sorted.
    pub(super) fn updated<'a, T: Sync, K: AsRef<[u8]>>(
        &'a self,
        removed: &'a [T],
        added: &'a [T],
        sort_key: impl Fn(&'a T) -> K,
        rewrite: impl Fn(&LeafChanges<'a, E, T>) -> Result<Vec<Arc<Leaf<E>>>> + Sync + Send,
    ) -> Result<Self> {
        let changes = self.group_by_leaf(removed, added, sort_key);
        let rewritten = changes.par_iter().with_min_len(MIN_LEAVES_PER_JOB).map(rewrite);
        let rewritten = rewritten.collect::<Result<Vec<_>>>()?;

        let mut leaves = self.clone();
        for (changes, new_leaves) in changes.iter().zip(rewritten) {
            if let Some(old) = changes.leaf {
                leaves.entry_count -= old.entries.len();
                let is_overwritten = new_leaves.first().is_some_and(|new| new.fence == old.fence);
                if !is_overwritten {
                    leaves.by_fence.remove(&*old.fence);
                }
            }
            for leaf in new_leaves {
                leaves.insert(leaf);
            }
        }
        Ok(leaves)
    }

    fn group_by_leaf<'a, T, K: AsRef<[u8]>>(
        &'a self,
        mut removed: &'a [T],
        mut added: &'a [T],
        sort_key: impl Fn(&'a T) -> K,
    ) -> Vec<LeafChanges<'a, E, T>> {
        let mut groups = Vec::new();
        loop {
            let first_keys = removed.first().into_iter().chain(added.first()).map(&sort_key);
            let Some(first_key) = first_keys.min_by(|a, b| a.as_ref().cmp(b.as_ref())) else {
                return groups;
            };
            let mut leaves = self.ascending_from(first_key.as_ref());
            let leaf = leaves.next();
            let next_fence = leaves.next().map(|next| &*next.fence);
            let is_in_leaf =
                |item: &&'a T| next_fence.is_none_or(|fence| sort_key(item).as_ref() < fence);
            let take_own = |items: &mut &'a [T]| {
                let (own, later) = items.split_at(items.iter().take_while(is_in_leaf).count());
                *items = later;
                own
            };
            groups.push(LeafChanges {
                leaf,
                removed: take_own(&mut removed),
                added: take_own(&mut added),
            });
        }
    }

    fn insert(&mut self, leaf: Arc<Leaf<E>>) {
        yield_cpu();
        self.entry_count += leaf.entries.len();
        self.by_fence.insert(leaf.fence.clone(), leaf);
    }

    /// Returns the leaf in which `sort_key` belongs, and all later ones.
    pub(super) fn ascending_from<'a>(
        &'a self,
        sort_key: &[u8],
    ) -> impl Iterator<Item = &'a Leaf<E>> + use<'a, E> {
        let first = self.by_fence.get_prev(sort_key).or_else(|| self.by_fence.iter().next());
        // Most searches end in their first leaf, so the next one is looked up only when needed.
        let first = first.map(|(_, leaf)| &**leaf);
        let later = first.into_iter().flat_map(|first| {
            self.by_fence.range::<_, [u8]>((Bound::Excluded(&*first.fence), Bound::Unbounded))
        });
        first.into_iter().chain(later.map(|(_, leaf)| &**leaf))
    }

    /// Returns the last leaf whose fence is not above `sort_key`, and all earlier ones.
    pub(super) fn descending_from<'a>(
        &'a self,
        sort_key: &[u8],
    ) -> impl Iterator<Item = &'a Leaf<E>> + use<'a, E> {
        let first = self.by_fence.get_prev(sort_key).map(|(_, leaf)| &**leaf);
        let earlier = first.into_iter().flat_map(|first| {
            self.by_fence.range::<_, [u8]>((Bound::Unbounded, Bound::Excluded(&*first.fence))).rev()
        });
        first.into_iter().chain(earlier.map(|(_, leaf)| &**leaf))
    }

    /// Returns true if so many entries were removed that the leaves waste memory.
    pub(super) fn is_sparse(&self) -> bool {
        self.by_fence.len() > self.entry_count / MIN_MEAN_LEAF_ENTRIES + 1
    }
}
