//! The events that a source sends to the engine.

use std::sync::Arc;

use snapsync_common::Timestamp;

use super::{Position, Row, TableSchema};

/// Consecutive events from a source, and the point in the source at which they end.
#[derive(Debug, Default)]
pub(crate) struct EventBatch {
    pub(crate) events: Vec<Event>,
    /// The position in the database's log at which the batch ends. For a partial batch, it
    /// includes the GTID of the unfinished transaction.
    pub(crate) position: Option<Arc<Position>>,
    /// True if the batch ends inside a transaction.
    pub(crate) is_partial: bool,
    /// The time of the batch's first change, if the source provides it.
    pub(crate) time: Option<Timestamp>,
    /// The number that a broker source gave the batch. The engine reports it back when this batch
    /// and all earlier ones are complete, so that their messages can be acknowledged.
    pub(crate) sequence: u64,
}

/// One thing that a source has to report.
#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    /// A row was inserted, updated or deleted.
    Row(RowChange),
    /// Some tables changed in a way that row events do not describe, so they must be read again.
    ResyncRequired(ResyncRequired),
    /// A table was created, or some of its columns have changed. No other value has changed.
    ColumnsChanged(ColumnsChanged),
    /// Lists the tables whose names differ from another's only in letter case. A source that does
    /// not know all tables sends it before the first change to one of them.
    SimilarTables(Vec<Arc<TableSchema>>),
    /// A message could not be parsed.
    Malformed { message: String, cause: String },
    /// The source will send the unfinished transaction again from its start.
    TransactionRestarted,
    /// The broker will send nothing more until some messages are acknowledged.
    PrefetchFull,
}

/// An insert, an update or a delete.
#[derive(Debug, PartialEq)]
pub(crate) struct RowChange {
    /// The table's name, as `DATABASE.TABLE`.
    pub(crate) table: Arc<str>,
    /// The row before the change. It is `None` for an insert, and for an update whose message does
    /// not have the old values.
    pub(crate) before: Option<Row>,
    /// The row after the change, or `None` for a delete.
    pub(crate) after: Option<Row>,
}

/// Says which tables must be read again, and why.
#[derive(Debug, PartialEq)]
pub(crate) struct ResyncRequired {
    /// The affected tables, or `None` for all tables.
    pub(crate) tables: Option<Vec<String>>,
    pub(crate) cause: String,
    /// True if the tables were emptied. A route can apply that without reading from a database.
    pub(crate) is_truncated: bool,
    /// The current schemas of the followed tables, if the source has read them again.
    pub(crate) schema: Option<Vec<Arc<TableSchema>>>,
}

/// Names the columns of a table that were added, dropped or defined differently.
///
/// The source goes on sending the table's rows, so a route that uses none of these columns has
/// missed nothing.
#[derive(Debug, PartialEq)]
pub(crate) struct ColumnsChanged {
    pub(crate) table: String,
    /// The list is empty for a table that was created without rows.
    pub(crate) columns: Vec<String>,
    /// The current schemas of the followed tables, if the source has read them again.
    pub(crate) schema: Option<CurrentSchema>,
}

/// The followed tables as the server describes them now, which may be later than the event.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CurrentSchema {
    pub(crate) tables: Vec<Arc<TableSchema>>,
    /// The changes after this position have these columns.
    pub(crate) valid_after: Position,
}
