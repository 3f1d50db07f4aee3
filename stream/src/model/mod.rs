//! The plain data that the other modules exchange. Nothing here does I/O.
//!
//! - `row`: rows as JSON objects, and their keys.
//! - `event`: what a source sends to the engine.
//! - `position`: positions in a database's log, and offsets in a source.
//! - `operation`: what a target must do with one key.
//! - `schema`: tables, columns and indexes.
//! - `columns`: the columns that tables had at some point in the log.
//! - `finding`: the problems that `check` reports.

mod columns;
mod event;
mod finding;
mod operation;
mod position;
mod row;
mod schema;

pub use self::finding::Finding;
pub(crate) use self::{
    columns::{ColumnDefinition, ColumnsSnapshot, changed_columns},
    event::{ColumnsChanged, CurrentSchema, Event, EventBatch, ResyncRequired, RowChange},
    operation::{KeyOperation, Location, LookupKey, RowAction},
    position::{BinlogPosition, GtidSet, Offset, Position, TableCursor, WalPosition, format_lsn},
    row::{
        JSON_NULL, Key, Row, RowHeader, json_to_text, lists_column, split_key, without_json_nulls,
    },
    schema::{Column, ColumnType, IndexSchema, TableSchema, schema_fingerprint},
};
