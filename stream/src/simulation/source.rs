//! Presents the simulated database to the engine, as its origin and as its source of changes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::database::{Database, LogEntry, StoredRow, offset_of, position_at};
use crate::{
    config::{RouteConfig, TablePattern},
    error::{Error, Result},
    model::{
        Column, Event, EventBatch, Finding, Key, Position, Row, RowChange, RowHeader, TableSchema,
    },
    origin::{Origin, RowFilter},
    sources::{ChangeSource, SourceChannels, StartPoint},
};

const TABLE: &str = "shop.items";
const COLUMNS: [&str; 2] = ["id", "offset"];
/// How long the answer to a query travels. The rows may change meanwhile.
const QUERY_LATENCY: Duration = Duration::from_millis(30);
/// How long the reader of the log waits before each batch.
const READ_INTERVAL: Duration = Duration::from_millis(15);
/// The most changes in one batch. It is low, so that some batches end inside a transaction.
const MAX_BATCH_CHANGES: usize = 3;
/// The most rows in one chunk of a scan. It is low, so that the table changes during a scan.
const MAX_CHUNK_ROWS: usize = 5;

/// A connection to the simulated database.
#[derive(Clone)]
pub(super) struct MemorySource(pub(super) Arc<Mutex<Database>>);

impl MemorySource {
    /// Returns the changes that follow `offset`, or `None` at the end of the log.
    fn read_batch(&self, offset: usize) -> Option<EventBatch> {
        let database = self.0.lock();
        let end = database.log.len().min(offset + MAX_BATCH_CHANGES);
        let entries = &database.log[offset..end];
        Some(EventBatch {
            is_partial: !entries.last()?.ends_transaction,
            events: entries.iter().map(to_event).collect(),
            position: Some(position_at(end).into()),
            ..EventBatch::default()
        })
    }

    /// Returns the first rows whose keys sort after `last_key`.
    fn read_chunk(&self, last_key: &Key) -> Vec<(Key, Row)> {
        let database = self.0.lock();
        let rest = database.rows.iter().filter(|(key, _)| *key > last_key);
        rest.take(MAX_CHUNK_ROWS).map(|(key, json)| (key.clone(), parse(json))).collect()
    }
}

fn parse(json: &str) -> Row {
    Row::parse(json).unwrap()
}

fn to_event(entry: &LogEntry) -> Event {
    let to_row = |row: &StoredRow| parse(&row.json);
    Event::Row(RowChange {
        table: TABLE.into(),
        before: entry.before.as_ref().map(to_row),
        after: entry.after.as_ref().map(to_row),
    })
}

#[async_trait]
impl ChangeSource for MemorySource {
    async fn check(&self) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn run(
        self: Box<Self>,
        start: Option<StartPoint>,
        channels: SourceChannels,
    ) -> Result<()> {
        let start = start.expect("the reader of a log gets a start point");
        if !self.can_resume(&start.position).await? {
            return Err(Error::Unavailable("the log was purged".into()));
        }
        let mut offset = offset_of(&start.position);
        loop {
            sleep(READ_INTERVAL).await;
            if let Some(batch) = self.read_batch(offset) {
                offset += batch.events.len();
                // The channel is closed only when the engine is about to abort this task.
                let _ = channels.batches.send(batch).await;
            }
        }
    }
}

#[async_trait]
impl Origin for MemorySource {
    async fn check(&self, _route: &RouteConfig) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    async fn tables(&self, _patterns: &[TablePattern]) -> Result<Vec<Arc<TableSchema>>> {
        Ok(vec![Arc::new(TableSchema {
            name: TABLE.into(),
            quoted_name: TABLE.into(),
            columns: COLUMNS.map(Column::untyped).into(),
            header: RowHeader::new(COLUMNS),
            indexes: BTreeMap::new(),
        })])
    }

    fn scan(
        &self,
        _table: Arc<TableSchema>,
        _key_columns: &[String],
        _columns: &[String],
        _filter: &RowFilter,
    ) -> BoxStream<'_, Result<Vec<Row>>> {
        self.0.lock().scans += 1;
        let next_chunk = move |last_key: Key| async move {
            let (mut keys, rows): (Vec<_>, Vec<_>) = self.read_chunk(&last_key).into_iter().unzip();
            sleep(QUERY_LATENCY).await;
            Some((Ok(rows), keys.pop()?))
        };
        stream::unfold(Key::default(), next_chunk).boxed()
    }

    async fn get(
        &self,
        _table: &TableSchema,
        _key_columns: &[String],
        keys: &[Key],
        _columns: &[String],
    ) -> Result<Vec<Row>> {
        let read_row = |key| self.0.lock().rows.get(key).map(|json| parse(json));
        let rows = keys.iter().filter_map(read_row).collect();
        sleep(QUERY_LATENCY).await;
        Ok(rows)
    }

    async fn query(
        &self,
        _sql: &str,
        _key_table: Option<&TableSchema>,
        _key_columns: &[String],
        _keys: &[Key],
    ) -> Result<Vec<Row>> {
        unreachable!("no simulated route has a `fetch` query")
    }

    async fn current_position(&self) -> Result<Option<Position>> {
        Ok(Some(position_at(self.0.lock().log.len())))
    }

    async fn can_resume(&self, from: &Position) -> Result<bool> {
        Ok(offset_of(from) >= self.0.lock().oldest_offset)
    }

    /// Returns at once, because queries see each commit immediately.
    async fn wait_until_visible(&self, _: Option<&Position>, _read_at: Instant) -> Result<()> {
        Ok(())
    }
}
