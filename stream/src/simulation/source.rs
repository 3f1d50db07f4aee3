//! Presents the simulated database to the engine, as its origin and as its source of changes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::database::{Database, LogEntry, Statement, StoredRow, brand_of, offset_of, position_at};
use crate::{
    config::{RouteConfig, TablePattern},
    error::{Error, Result},
    model::{
        Column, ColumnsChanged, CurrentSchema, Event, EventBatch, Finding, Key, Position, Row,
        RowChange, RowHeader, TableSchema,
    },
    origin::{AffectsQuery, Origin, RowChunk, RowFilter, Scan},
    sources::{ChangeSource, SourceChannels, StartPoint},
};

const TABLE: &str = "shop.items";
const LOOKUP_TABLE: &str = "shop.brands";
const UNUSED_COLUMN: &str = "note";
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
            events: entries.iter().map(|entry| to_event(entry, &database)).collect(),
            position: Some(position_at(end).into()),
            ..EventBatch::default()
        })
    }

    /// Returns the first rows that pass `filter`, and whose keys sort after the cursor `after`.
    async fn read_chunk(&self, after: Option<&str>, filter: impl Fn(&Key) -> bool) -> RowChunk {
        let mut chunk = RowChunk::default();
        let is_wanted = |(key, _): &(&Key, _)| Some(&***key) > after && filter(key);
        for (key, json) in self.0.lock().rows.iter().filter(is_wanted).take(MAX_CHUNK_ROWS) {
            chunk.rows.push(parse(json));
            chunk.cursor = Some(key.to_string());
        }
        sleep(QUERY_LATENCY).await;
        chunk
    }
}

fn parse(json: &str) -> Row {
    Row::parse(json).unwrap()
}

/// Returns the tables as they were at `offset` in the log, ordered by name.
pub(super) fn tables_at(database: &Database, offset: usize) -> Vec<Arc<TableSchema>> {
    let declared_type = format!("varchar({})", database.column_changes_before(offset));
    let unused = Column { declared_type, ..Column::untyped(UNUSED_COLUMN) };
    let table = |name: &str, columns: Vec<Column>| {
        Arc::new(TableSchema {
            name: name.into(),
            quoted_name: name.into(),
            header: RowHeader::new(columns.iter().map(|column| &column.name)),
            columns,
            indexes: BTreeMap::new(),
            storage_ids: Vec::new(),
            columns_without_old_values: Vec::new(),
        })
    };
    vec![
        table(LOOKUP_TABLE, vec![Column::untyped("id")]),
        table(TABLE, vec![Column::untyped("id"), Column::untyped("offset"), unused]),
    ]
}

fn to_event(entry: &LogEntry, database: &Database) -> Event {
    let to_row = |row: &StoredRow| parse(&row.json);
    match entry.statement {
        Statement::RenameBrand(id) => Event::Row(RowChange {
            table: LOOKUP_TABLE.into(),
            before: None,
            after: Some(parse(&format!(r#"{{"id":{id}}}"#))),
        }),
        Statement::AlterUnusedColumn => {
            let end = database.log.len();
            Event::ColumnsChanged(ColumnsChanged {
                table: TABLE.into(),
                columns: vec![UNUSED_COLUMN.into()],
                schema: Some(CurrentSchema {
                    tables: tables_at(database, end),
                    valid_after: position_at(end),
                }),
            })
        }
        _ => Event::Row(RowChange {
            table: TABLE.into(),
            before: entry.before.as_ref().map(to_row),
            after: entry.after.as_ref().map(to_row),
        }),
    }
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

    async fn tables(&self, patterns: &[TablePattern]) -> Result<Vec<Arc<TableSchema>>> {
        let database = self.0.lock();
        let mut tables = tables_at(&database, database.log.len());
        tables.retain(|table| patterns.iter().any(|pattern| pattern.matches(&table.name)));
        Ok(tables)
    }

    fn scan(&self, _table: Arc<TableSchema>, scan: Scan) -> BoxStream<'_, Result<RowChunk>> {
        self.0.lock().scans += usize::from(scan.after.is_none());
        let next_chunk = move |after: Option<String>| async move {
            let chunk = self.read_chunk(after.as_deref(), |_| true).await;
            let next = Some(chunk.cursor.clone()?);
            Some((Ok(chunk), next))
        };
        stream::unfold(scan.after, next_chunk).boxed()
    }

    async fn estimate_rows(&self, _table: &TableSchema, _filter: &RowFilter) -> Result<u64> {
        Ok(self.0.lock().rows.len() as u64)
    }

    async fn affected_keys(&self, query: AffectsQuery<'_>) -> Result<RowChunk> {
        let has_brand = |key: &Key| query.lookup_keys.contains(&brand_of(key).to_string().into());
        Ok(self.read_chunk(query.after, has_brand).await.without_cursor_below(MAX_CHUNK_ROWS))
    }

    async fn get(
        &self,
        _table: &TableSchema,
        _key_columns: &[String],
        keys: &[Key],
        _columns: &[String],
    ) -> Result<Vec<Row>> {
        let read_row = |key| self.0.lock().rows.get(key).map(|json| parse(json));
        let rows: Vec<_> = keys.iter().filter_map(read_row).collect();
        self.0.lock().fetched_rows += rows.len();
        sleep(QUERY_LATENCY).await;
        Ok(rows)
    }

    async fn query(
        &self,
        _sql: &str,
        _key_table: Option<&TableSchema>,
        _key_columns: &[String],
        keys: &[Key],
    ) -> Result<Vec<Row>> {
        let read_document = |key| self.0.lock().document(key).map(|json| parse(&json));
        let rows: Vec<_> = keys.iter().filter_map(read_document).collect();
        self.0.lock().fetched_rows += rows.len();
        sleep(QUERY_LATENCY).await;
        Ok(rows)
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
