//! Decodes the binlog events that contain inserted, updated or deleted rows.

use mysql_common::{binlog::events::RowsEventData, io::ParseBuf};

use super::{DecodeIssue, Decoder};
use crate::{
    model::{Event, RowChange},
    sources::binlog::{
        layout::{BeforeImage, RowError},
        schema_cache::{CachedTable, TableMapping},
    },
};

impl Decoder {
    /// Adds the row changes in `event` to the current transaction.
    pub(super) fn handle_rows(&mut self, event: &RowsEventData<'_>) -> Option<DecodeIssue> {
        let earlier_events = self.uncommitted.events.len();
        let issue = self.decode_rows(event)?;
        // The event is either decoded again, or replaced by a resync.
        self.uncommitted.events.truncate(earlier_events);
        self.uncommitted.is_incomplete = true;
        Some(issue)
    }

    fn decode_rows(&mut self, event: &RowsEventData<'_>) -> Option<DecodeIssue> {
        let table_id = event.table_id();
        let Some(mapping) = self.schema_cache.mapping(table_id) else {
            let cause = "the binlog has rows of a table that it never named";
            return Some(DecodeIssue::changes_lost(cause));
        };
        let (table, layout) = match mapping {
            TableMapping::Ignored => return None,
            TableMapping::Unknown { name } => {
                let table = name.clone();
                return Some(DecodeIssue::SchemaMismatch { table, decode_error: None });
            }
            TableMapping::Known { table, .. } if self.is_before_schema(table) => {
                self.uncommitted.is_incomplete = true;
                return None;
            }
            TableMapping::Known { table, layout } => (table.row_schema(), layout),
        };

        if let RowsEventData::PartialUpdateRowsEvent(_) = event {
            return self.wrong_setting(Some(table_id), "binlog_row_value_options");
        }
        // Each bitmap says which columns the image has. An insert or a delete has only one image.
        let before_columns = event.columns_before_image();
        let after_columns = event.columns_after_image();
        let has_all_columns = before_columns.is_none_or(|columns| columns.all())
            && after_columns.is_none_or(|columns| columns.all());
        if !has_all_columns {
            return self.wrong_setting(Some(table_id), "binlog_row_image");
        }

        let mut data = ParseBuf(event.rows_data());
        self.uncommitted.bytes += data.len();
        let mut before = BeforeImage::default();
        let mut read_change = |data: &mut _| -> Result<RowChange, RowError> {
            let layout = layout.as_ref().map_err(|cause| RowError::Mismatch(cause.clone()))?;
            if before_columns.is_some() {
                layout.read_before(data, &mut before)?;
            }
            let after = after_columns.map(|_| layout.read_after(data, &before)).transpose()?;
            Ok(RowChange { table: table.name.clone(), before: before.row.take(), after })
        };
        while !data.is_empty() {
            match read_change(&mut data) {
                Ok(change) => self.uncommitted.events.push(Event::Row(change)),
                Err(RowError::UnknownLabel { member, row }) => {
                    return Some(DecodeIssue::UnknownLabel { table: table.clone(), member, row });
                }
                Err(RowError::Mismatch(cause)) => {
                    let table = table.name.to_string();
                    return Some(DecodeIssue::SchemaMismatch { table, decode_error: Some(cause) });
                }
            }
        }
        None
    }

    /// Returns the issue for an event that cannot be read because of the server's `setting`.
    ///
    /// Returns `None` if the event belongs to a table whose rows are skipped anyway.
    pub(super) fn wrong_setting(
        &self,
        table_id: Option<u64>,
        setting: &'static str,
    ) -> Option<DecodeIssue> {
        let tables = match table_id.and_then(|id| self.schema_cache.mapping(id)) {
            Some(TableMapping::Ignored) => return None,
            Some(TableMapping::Known { table, .. }) if self.is_before_schema(table) => return None,
            Some(TableMapping::Known { table, .. }) => {
                Some(vec![table.row_schema().name.to_string()])
            }
            Some(TableMapping::Unknown { .. }) | None => None,
        };
        Some(DecodeIssue::WrongSetting { tables, setting })
    }

    /// Returns true if the last event is too old for the cached columns of `table`.
    fn is_before_schema(&self, table: &CachedTable) -> bool {
        // The first test is usually false, and saves the allocations of `event_position`.
        table.skips(&self.position) && table.skips(&self.event_position())
    }
}
