//! Maxwell's messages. Values stay as they are sent.

use serde::Deserialize;
use snapsync_common::Timestamp;

use super::{Fields, Told, parse, row, upheaval, verbatim};
use crate::capture::{Change, Event};

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(rename = "type")]
    kind: String,
    database: String,
    table: Option<String>,
    #[serde(borrow)]
    data: Option<Fields<'a>>,
    /// The columns that have changed or, for a change of the schema, the old one.
    #[serde(borrow)]
    old: Option<Fields<'a>>,
    sql: Option<String>,
    ts: Option<u64>,
}

pub(super) fn read(message: &[u8]) -> Result<Told, String> {
    let Message { kind, database, table, data, old, sql, ts } = parse(message)?;
    let convert = |fields: &Fields<'_>| row(fields, |_, json, out| verbatim(json, out));
    let row = || convert(data.as_ref().ok_or("it has no `data`")?);
    let (before, after) = match (&*kind, sql) {
        ("insert" | "bootstrap-insert", _) => (None, Some(row()?)),
        ("update", _) => {
            let row = row()?;
            (old.as_ref().map(convert).transpose()?.map(|old| row.with(&old)), Some(row))
        }
        ("delete", _) => (Some(row()?), None),
        ("bootstrap-start" | "bootstrap-complete", _) => return Ok(Told::default()),
        (_, Some(sql)) => return Ok((upheaval(&sql, &database), None)),
        _ => return Err(format!("the type {kind:?} is unknown")),
    };
    let table = format!("{database}.{}", table.ok_or("it names no table")?).into();
    let time = ts.map(|seconds| Timestamp(seconds.saturating_mul(1000)));
    Ok((vec![Event::Row(Change { table, before, after })], time))
}
