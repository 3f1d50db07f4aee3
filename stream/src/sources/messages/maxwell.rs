//! Parses Maxwell's messages. Their values are plain JSON.

use serde::Deserialize;
use snapsync_common::Timestamp;

use super::{ParsedMessage, RawRow, build_row, parse_json, statement_events, write_unconverted};
use crate::model::{Event, Row, RowChange};

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(rename = "type")]
    kind: String,
    database: String,
    table: Option<String>,
    #[serde(borrow)]
    data: Option<RawRow<'a>>,
    /// The old values of the columns that have changed. For a schema change, the old schema.
    #[serde(borrow)]
    old: Option<RawRow<'a>>,
    sql: Option<String>,
    /// When the change was made, in seconds since 1970.
    ts: Option<u64>,
}

pub(super) fn parse(message: &[u8]) -> Result<ParsedMessage, String> {
    let Message { kind, database, table, data, old, sql, ts } = parse_json(message)?;
    let data_row = || convert_row(data.as_ref().ok_or("it has no `data`")?);
    let (before, after) = match kind.as_str() {
        "insert" | "bootstrap-insert" => (None, Some(data_row()?)),
        "update" => {
            let after = data_row()?;
            let old_values = old.as_ref().map(convert_row).transpose()?;
            let before = old_values.map(|old_values| after.merged_with(&old_values));
            (before, Some(after))
        }
        "delete" => (Some(data_row()?), None),
        "bootstrap-start" | "bootstrap-complete" => return Ok(ParsedMessage::default()),
        _ => {
            let sql = sql.ok_or_else(|| format!("the type {kind:?} is unknown"))?;
            return Ok(ParsedMessage::with_events(statement_events(&sql, &database), None));
        }
    };
    let table = table.ok_or("it names no table")?;
    let change = RowChange { table: format!("{database}.{table}").into(), before, after };
    let time = ts.map(|seconds| Timestamp(seconds.saturating_mul(1000)));
    Ok(ParsedMessage::with_events(vec![Event::Row(change)], time))
}

fn convert_row(raw: &RawRow<'_>) -> Result<Row, String> {
    build_row(raw, |_, json, out| write_unconverted(json, out))
}
