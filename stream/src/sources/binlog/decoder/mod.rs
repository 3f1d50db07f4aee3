//! Turns binlog events into batches of changes.
//!
//! The decoder does no I/O. When it needs the server, it returns a [`DecodeIssue`] to the reader.
//!
//! - This file has the decoder's state, tracks the position, and forms the batches.
//! - `events` handles each type of binlog event.
//! - `rows` decodes the events that contain rows.
//! - `transaction` handles SQL statements, rollbacks and XA transactions.

mod events;
mod rows;
mod transaction;

use std::{collections::HashMap, mem::take, sync::Arc};

use super::{labels::MemberId, schema_cache::SchemaCache};
use crate::{
    model::{BinlogPosition, Event, EventBatch, Position, Row, TableSchema},
    origin::mysql::statement::ColumnChange,
    sources::is_full_batch,
};

/// Something in the binlog that cannot be expressed as row changes.
#[derive(Debug)]
pub(super) enum DecodeIssue {
    /// A statement has changed these tables, and the binlog does not say which rows it affected.
    ChangedByStatement { tables: Vec<String> },
    /// A statement has created this table without rows, unless it existed.
    TableCreated { table: String },
    /// A statement has made these changes to the columns of a table, and no others.
    ColumnsAltered { table: String, changes: Vec<ColumnChange> },
    /// A statement may have changed any table.
    UnknownEffect,
    /// A followed table has a new id. The server gives it one when it opens the table again, which
    /// it does after every change of columns, whether that was logged or not.
    TableReopened { database: String, table: String },
    /// `row` needs a label that is unknown. The event can be decoded again once the label is found.
    UnknownLabel { table: Arc<TableSchema>, member: MemberId, row: Row },
    /// The rows of `table` do not fit the cached columns, perhaps because a schema change was not
    /// logged. `decode_error` is `None` if the table is not in the cache at all.
    SchemaMismatch { table: String, decode_error: Option<String> },
    /// Changes cannot be read, because the server's `setting` was wrong when they were logged.
    /// If `tables` is `None`, any table may be affected.
    WrongSetting { tables: Option<Vec<String>>, setting: &'static str },
    /// Changes to any table may be missing or wrong.
    ChangesLost { cause: String },
    /// The binlog file has the name that the position gives, but is a different file.
    DifferentFile,
}

impl DecodeIssue {
    fn changes_lost(cause: impl Into<String>) -> Self {
        Self::ChangesLost { cause: cause.into() }
    }
}

#[derive(PartialEq)]
enum TransactionState {
    /// The last transaction has ended, and the next has not begun.
    Idle,
    /// A GTID event has arrived. Either a transaction or a single statement follows.
    AfterGtid,
    /// A transaction has begun, and has not yet ended.
    Open,
}

/// The global id of one MySQL transaction.
#[derive(Clone)]
struct Gtid {
    /// `UUID`, or `UUID:TAG`.
    source: String,
    number: u64,
}

impl Gtid {
    /// Adds this transaction to `position`, if that has a GTID set.
    fn add_to(self, position: &mut BinlogPosition) {
        if let Some(gtids) = &mut position.gtids {
            gtids.add(self.source, (self.number, self.number));
        }
    }
}

/// The changes of one transaction that have not been sent yet.
#[derive(Default)]
struct TransactionBuffer {
    events: Vec<Event>,
    /// The size of these changes in the binlog.
    bytes: usize,
    /// True if the transaction has changes that are not in `events`, and that a resync replaces.
    is_incomplete: bool,
}

/// Collects the changes of each transaction, and passes them on when it commits or grows too large.
pub(super) struct Decoder {
    pub(super) schema_cache: SchemaCache,
    /// The end of the last complete transaction. A new connection starts here.
    pub(super) position: BinlogPosition,
    /// The end of the last event, as an offset in the file of `position`.
    event_end: u64,
    /// Whether this connection has sent its format description event.
    has_format_description: bool,

    state: TransactionState,
    /// The id of the current transaction, if the server uses GTIDs.
    gtid: Option<Gtid>,
    /// The unsent changes of the current transaction.
    uncommitted: TransactionBuffer,
    /// Whether a part of the current transaction has been sent, because it is large.
    has_sent_partial_batch: bool,
    /// The id of the current XA transaction, or `None` in any other transaction. It is an empty
    /// string until the id is known.
    xa_id: Option<String>,
    /// The XA transactions that are prepared, but not yet committed or rolled back, by id.
    prepared_xa: HashMap<String, TransactionBuffer>,

    /// The complete transactions that have not been sent yet.
    next_batch: EventBatch,
    /// The size of `next_batch` in the binlog.
    next_batch_bytes: usize,
}

impl Decoder {
    pub(super) fn new(schema_cache: SchemaCache, position: BinlogPosition) -> Self {
        Self {
            schema_cache,
            event_end: position.offset,
            position,
            has_format_description: false,
            state: TransactionState::Idle,
            gtid: None,
            uncommitted: TransactionBuffer::default(),
            has_sent_partial_batch: false,
            xa_id: None,
            prepared_xa: HashMap::new(),
            next_batch: EventBatch::default(),
            next_batch_bytes: 0,
        }
    }

    /// Discards the current transaction, because a new connection starts again at `position`.
    pub(super) fn rewind(&mut self) {
        if self.has_sent_partial_batch {
            self.next_batch.events.push(Event::TransactionRestarted);
        }
        self.has_sent_partial_batch = false;
        self.uncommitted = TransactionBuffer::default();
        self.gtid = None;
        self.xa_id = None;
        self.state = TransactionState::Idle;
        self.has_format_description = false;
        self.event_end = self.position.offset;
        self.schema_cache.reset_connection();
    }

    /// Discards the current transaction, and continues from `position`.
    pub(super) fn seek(&mut self, position: BinlogPosition) {
        self.position = position;
        self.rewind();
    }

    /// Adds an event from the reader to the next batch.
    ///
    /// The event is sent even if the current transaction is discarded.
    pub(super) fn push_event(&mut self, event: Event) {
        self.next_batch.events.push(event);
    }

    /// Returns the end of the last event. Its GTID set includes the current transaction.
    pub(super) fn event_position(&self) -> BinlogPosition {
        let mut position = BinlogPosition { offset: self.event_end, ..self.position.clone() };
        if let Some(gtid) = self.gtid.clone() {
            gtid.add_to(&mut position);
        }
        position
    }

    /// Returns true if the last event has ended a transaction, or lies between two.
    pub(super) fn is_between_transactions(&self) -> bool {
        self.has_format_description && self.state == TransactionState::Idle
    }

    /// Moves past the last decoded event. Returns the batches that must be sent now.
    pub(super) fn finish_event(&mut self) -> Vec<EventBatch> {
        if self.state == TransactionState::Idle {
            return Vec::from_iter(self.finish_transaction());
        }
        // An XA transaction is never sent in parts, because it may still be rolled back.
        if self.xa_id.is_some() || !is_full_batch(&self.uncommitted.events, self.uncommitted.bytes)
        {
            return Vec::new();
        }
        self.flush_partial_transaction()
    }

    /// Adds the transaction that has just ended to the next batch. Returns that batch if it is due.
    fn finish_transaction(&mut self) -> Option<EventBatch> {
        let transaction = take(&mut self.uncommitted);
        self.next_batch.events.extend(transaction.events);
        self.next_batch_bytes += transaction.bytes;
        self.position.offset = self.event_end;
        if let Some(gtid) = self.gtid.take() {
            gtid.add_to(&mut self.position);
        }
        // The last part of a large transaction is sent at once.
        let is_last_part = take(&mut self.has_sent_partial_batch);
        if is_last_part || is_full_batch(&self.next_batch.events, self.next_batch_bytes) {
            self.flush()
        } else {
            None
        }
    }

    /// Returns the complete transactions, followed by the buffered part of the current one.
    fn flush_partial_transaction(&mut self) -> Vec<EventBatch> {
        let time = self.next_batch.time;
        let complete = self.flush();
        self.has_sent_partial_batch = true;
        let partial = EventBatch {
            events: take(&mut self.uncommitted).events,
            position: Some(Arc::new(Position::Binlog(self.event_position()))),
            is_partial: true,
            time,
            sequence: 0,
        };
        complete.into_iter().chain([partial]).collect()
    }

    /// Returns the complete transactions that have not been sent yet.
    ///
    /// Returns `None` between the parts of a large transaction, because the engine would treat a
    /// complete batch as the end of that transaction.
    pub(super) fn flush(&mut self) -> Option<EventBatch> {
        self.next_batch_bytes = 0;
        if self.has_sent_partial_batch {
            return None;
        }
        let position = Some(Arc::new(Position::Binlog(self.position.clone())));
        Some(EventBatch { position, ..take(&mut self.next_batch) })
    }
}
