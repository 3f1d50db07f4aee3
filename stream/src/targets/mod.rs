//! The places that routes deliver to. The engine sees them only through [`Target`].
//!
//! - `dataset`: a dataset that nodes serve.
//! - `invalidate`: a Redis cache whose keys are deleted.
//! - `mirror`: a copy of each row in Redis.
//! - `search`: an index in Elasticsearch or OpenSearch.
//! - `sql`: MySQL or MariaDB tables, which may be sharded.
//! - `webhook`: an HTTP service that is sent the changes.
//!
//! `part` confines a route to its own entries in a target that it shares.
//! `ownership` lets a target notice a second writer, a late write and lost data.
//! `preview` tells `check` what a route would do to its target.

mod dataset;
mod invalidate;
mod mirror;
mod ownership;
mod part;
mod preview;
mod search;
mod sql;
mod webhook;

use std::{borrow::Cow, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::stream::BoxStream;

use self::ownership::Ownership;
pub(crate) use self::{
    ownership::LeaseDeadline,
    preview::{example_keys, target_warnings},
    search::Alias,
    sql::{ACCESS_DENIED_ERRORS, ER_NO_SUCH_TABLE, SqlTarget, SqlWriter},
};
use crate::{
    config::{RouteConfig, TargetConfig},
    context::StreamContext,
    error::Result,
    model::{Key, Location, Position, Row},
    state::Checkpoint,
    verify::Storage,
};

/// A system that a route keeps equal to the origin. Every write is safe to repeat.
#[async_trait]
pub(crate) trait Target: Send + Sync {
    /// Describes how this kind of target behaves. The answer never changes.
    fn capabilities(&self) -> &TargetCapabilities;

    /// Returns the shards, the routing or the cache keys that `row` belongs in. It does no I/O.
    ///
    /// The list is empty for a target in which the key alone says where a row is.
    fn locations(&self, _row: &Row, _missing: MissingColumn) -> Result<Vec<Location>, String> {
        Ok(Vec::new())
    }

    /// Decides where the route starts, given its saved checkpoint. Each leader calls this once.
    async fn open(&self, saved: Option<Checkpoint>) -> Result<StartMode> {
        Ok(saved.into())
    }

    /// Tells how long this process is sure to lead. Each leader calls this once, before it writes.
    fn start_term(&self, _lease: &LeaseDeadline) {}

    /// Applies the batch, and returns an error for each key that could not be written.
    ///
    /// If the whole call fails, each mutation may or may not have been applied.
    async fn write(&self, batch: WriteBatch<'_>) -> Result<Vec<KeyError>>;

    /// Returns the rows that the target has under `keys`.
    async fn get(&self, keys: &[Key]) -> Result<Vec<TargetRow>>;

    /// Returns those rows under `keys` that can be written back without losing a field. The route
    /// fetches the others.
    async fn get_for_patch(&self, keys: &[Key]) -> Result<Vec<TargetRow>> {
        self.get(keys).await
    }

    /// Returns all rows of the target, in chunks and in any order.
    fn scan(&self, content: ScanContent) -> BoxStream<'_, Result<Vec<TargetRow>>>;

    /// Returns the keys that may be outdated if changes of `tenants` were missed.
    ///
    /// An empty list of tenants stands for all of them.
    fn resync_candidates<'a>(
        &'a self,
        _tenants: &'a [String],
    ) -> BoxStream<'a, Result<Vec<TargetRow>>> {
        self.scan(ScanContent::Keys)
    }

    /// Checks that the target can be reached and suits the route. It writes nothing.
    async fn check(&self) -> Result<()>;

    /// Does periodic work, about once a second. `is_caught_up` is true if the change source has no
    /// newer changes.
    async fn heartbeat(&self, _is_caught_up: bool) -> Result<()> {
        Ok(())
    }

    /// Returns a value that describes the target's current state. The checkpoint stores it, so that
    /// the target can detect a loss of data after a restart.
    fn state_token(&self) -> Option<String> {
        None
    }

    /// Takes the token from the route's checkpoint, before the target is opened or checked. The
    /// token may be another target's, if the config has changed.
    fn restore_state(&self, _token: &str) {}

    /// Releases what the target has acquired, such as a lease.
    async fn close(&self) {}
}

/// What the engine and `verify` must know about a target, without knowing its kind.
#[derive(Clone, Debug)]
pub(crate) struct TargetCapabilities {
    /// The target keeps a copy of each row. A cache that is only invalidated does not.
    pub(crate) stores_rows: bool,
    /// Readers see each batch whole or not at all, so a batch should have whole transactions.
    pub(crate) atomic_batches: bool,
    /// The target judges each batch as a whole, so a batch must have the route's whole backlog.
    pub(crate) may_hold_batches: bool,
    /// How closely the target keeps a row, which decides what counts as a difference.
    pub(crate) storage: Storage<'static>,
    /// If this is set, each delete is sent a second time after this delay.
    pub(crate) repeat_delete_after: Option<Duration>,
    /// These columns decide a row's locations.
    pub(crate) location_columns: Vec<String>,
    /// The first table's row alone decides its locations, so its changes name all that it has had.
    pub(crate) locations_follow_row: bool,
    /// The target cannot be told later which rows it has missed the deletes of, so the route must
    /// not give up its backlog.
    pub(crate) needs_every_delete: bool,
    /// Rows expire in the target, so one that is missing is no difference.
    pub(crate) rows_expire: bool,
    /// Every location in which a row may be, if the locations can be listed.
    pub(crate) all_locations: Vec<Location>,
}

impl TargetCapabilities {
    /// Describes a target that stores each row under its key, exactly as it was written.
    pub(crate) const KEY_VALUE: Self = Self {
        stores_rows: true,
        atomic_batches: false,
        may_hold_batches: false,
        storage: Storage::Exact,
        repeat_delete_after: None,
        location_columns: Vec::new(),
        locations_follow_row: false,
        needs_every_delete: false,
        rows_expire: false,
        all_locations: Vec::new(),
    };
}

/// Says what [`Target::locations`] does if a location needs a column that the row lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MissingColumn {
    /// It returns an error.
    Fail,
    /// It leaves that location out, because the column may belong to another table of the route.
    Skip,
}

/// Says how much of each row [`Target::scan`] must return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScanContent {
    /// Only the keys are needed, so the JSON may be empty or incomplete.
    Keys,
    /// The keys and the whole rows are needed.
    Rows,
}

/// Says where a route starts when a leader opens its target.
pub(crate) enum StartMode {
    /// The route continues from this checkpoint.
    Resume(Box<Checkpoint>),
    /// The target's contents are unknown, so it must be filled from the origin.
    Backfill,
    /// The target needs only the changes from now on.
    FromNow,
}

impl From<Option<Checkpoint>> for StartMode {
    fn from(saved: Option<Checkpoint>) -> Self {
        match saved {
            Some(saved) => Self::Resume(saved.into()),
            None => Self::Backfill,
        }
    }
}

/// The input of one call to [`Target::write`].
pub(crate) struct WriteBatch<'a> {
    /// The changes to apply. Each key occurs at most once.
    pub(crate) mutations: Vec<Mutation<'a>>,
    pub(crate) phase: SyncPhase,
    /// The route's checkpoint before this batch.
    pub(crate) checkpoint: &'a Checkpoint,
    /// The position that the checkpoint reaches if all mutations are applied.
    pub(crate) position_after: Option<&'a Position>,
}

/// Says whether a batch is part of a full resync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SyncPhase {
    /// No full resync is running.
    Live,
    /// The target is being filled, and does not yet match any single state of the origin.
    Resyncing,
    /// This batch is the last of a full resync, and makes the target match the origin.
    ResyncComplete,
}

/// A write or a delete of one key.
pub(crate) struct Mutation<'a> {
    pub(crate) key: &'a Key,
    /// The row to store, or `None` to delete the key.
    pub(crate) json: Option<Cow<'a, str>>,
    /// The locations that the row has had, or `None` if it may have been in any location.
    pub(crate) old_locations: Option<&'a [Location]>,
}

/// The reason why one mutation was not applied.
#[derive(Debug)]
pub(crate) struct KeyError {
    pub(crate) key: Key,
    pub(crate) cause: String,
    /// True if a retry would fail again, so that the change must become a dead letter.
    pub(crate) is_permanent: bool,
}

impl KeyError {
    pub(crate) fn permanent(key: &Key, cause: impl Into<String>) -> Self {
        Self { key: key.clone(), cause: cause.into(), is_permanent: true }
    }

    pub(crate) fn retryable(key: &Key, cause: impl Into<String>) -> Self {
        Self { key: key.clone(), cause: cause.into(), is_permanent: false }
    }
}

/// Removes the mutations that a target cannot store, and returns a permanent error for each write.
///
/// An invalid delete is not an error, because the target cannot have that key.
fn remove_invalid(
    mutations: &mut Vec<Mutation<'_>>,
    check: impl Fn(&Mutation<'_>) -> Result<(), String>,
) -> Vec<KeyError> {
    let mut key_errors = Vec::new();
    mutations.retain(|mutation| {
        let Err(cause) = check(mutation) else { return true };
        if mutation.json.is_some() {
            key_errors.push(KeyError::permanent(mutation.key, cause));
        }
        false
    });
    key_errors
}

/// A row that exists in a target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TargetRow {
    pub(crate) key: Key,
    pub(crate) json: String,
    /// True if the row is not in the shard that it belongs in.
    pub(crate) is_misplaced: bool,
}

impl TargetRow {
    fn new(key: impl Into<Key>, json: impl Into<String>) -> Self {
        Self { key: key.into(), json: json.into(), is_misplaced: false }
    }
}

/// Creates the target of `route`, which connects when it is first used.
///
/// `owner` is the route's full name, as `STREAM.ROUTE`.
pub(crate) fn build(
    context: &StreamContext,
    owner: String,
    route: &Arc<RouteConfig>,
) -> Result<Arc<dyn Target>> {
    let ownership = || Ownership::new(context, &owner, route);
    let whole: Arc<dyn Target> = match route.target.clone() {
        TargetConfig::Dataset(name, settings, guard) => {
            Arc::new(dataset::DatasetTarget::new(context, name, owner.clone(), *settings, guard))
        }
        TargetConfig::Invalidate { redis, keys, again_after } => Arc::new(
            invalidate::InvalidateTarget::new(context, &owner, redis, keys, again_after, route),
        ),
        TargetConfig::Mirror { redis, layout, .. } => Arc::new(mirror::MirrorTarget::new(
            context,
            redis,
            layout,
            route.key_columns(),
            ownership(),
        )),
        TargetConfig::Search(config) => {
            Arc::new(search::SearchTarget::new(context, config, ownership())?)
        }
        TargetConfig::Sql(shards) => {
            Arc::new(SqlTarget::new(shards, route.key_columns())?.owned_by(ownership))
        }
        TargetConfig::Webhook(endpoint) => {
            Arc::new(webhook::WebhookTarget::new(context, endpoint, owner.clone(), ownership())?)
        }
    };
    Ok(match route.target.part().cloned() {
        Some(part) => Arc::new(part::PartOfTarget { whole, part }),
        None => whole,
    })
}
