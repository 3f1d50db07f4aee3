//! The plain data that the other modules exchange. Nothing here does I/O.
//!
//! - `row`: rows as JSON objects, and their keys.
//! - `event`: what a source sends to the engine.
//! - `position`: positions in a database's log, and offsets in a source.
//! - `operation`: what a target must do with one key.
//! - `schema`: tables, columns and indexes.
//! - `finding`: the problems that `check` reports.

mod event;
mod finding;
mod operation;
mod position;
mod row;
mod schema;

pub use self::finding::Finding;
pub(crate) use self::{
    event::{Event, EventBatch, ResyncRequired, RowChange},
    operation::{KeyOperation, Location, RowAction},
    position::{BinlogPosition, GtidSet, Offset, Position},
    row::{JSON_NULL, Key, Row, RowHeader, json_to_text, split_key, without_json_nulls},
    schema::{Column, ColumnType, IndexSchema, TableSchema, schema_fingerprint},
};
