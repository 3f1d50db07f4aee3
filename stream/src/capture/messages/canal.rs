//! Canal's flat messages. Every value is a string or null, and `mysqlType` says what it stands for.

use std::{collections::HashMap, sync::Arc};

use jiff::{civil::DateTime, tz::TimeZone};
use serde::Deserialize;
use snapsync_collector::{
    CellType,
    sql::row_writer::{write_binary, write_cell, write_json},
};
use snapsync_common::Timestamp;

use super::{Fields, Told, fraction, parse, row, upheaval, verbatim};
use crate::{
    capture::{Change, Event},
    config::Dialect,
    origin::{Kind, labels},
    row::text,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Message<'a> {
    #[serde(rename = "type")]
    kind: String,
    database: Option<String>,
    table: Option<String>,
    #[serde(borrow)]
    data: Option<Vec<Fields<'a>>>,
    /// For each row, the columns that may have changed.
    #[serde(borrow)]
    old: Option<Vec<Option<Fields<'a>>>>,
    mysql_type: Option<HashMap<String, String>>,
    is_ddl: Option<bool>,
    sql: Option<String>,
    es: Option<u64>,
}

pub(super) fn read(message: &[u8], dialect: &Dialect) -> Result<Told, String> {
    let Message { kind, database, table, data, old, mysql_type, is_ddl, sql, es } = parse(message)?;
    let (kind, time, sql) = (kind.to_ascii_uppercase(), es.map(Timestamp), sql.unwrap_or_default());
    let name = database
        .as_ref()
        .zip(table)
        .map(|(database, table)| Arc::from(format!("{database}.{table}")));
    if is_ddl == Some(true) || data.is_none() {
        let sql = match (&name, &*kind) {
            (Some(name), "TRUNCATE") if sql.is_empty() => format!("TRUNCATE {name}"),
            _ => sql,
        };
        return Ok((upheaval(&sql, &database.unwrap_or_default()), time));
    }
    let (table, types) =
        (name.ok_or("it names no database and table")?, mysql_type.unwrap_or_default());
    let convert = |fields: &Fields<'_>| {
        row(fields, |name, json, out| match types.get(name).zip(text(json)) {
            Some((declared, text)) => write(&text, declared, dialect, out),
            None => verbatim(json, out),
        })
    };
    let change = |(index, fields): (usize, _)| {
        let (row, old) = (convert(fields)?, old.as_ref().and_then(|old| old.get(index)?.as_ref()));
        let (before, after) = match &*kind {
            "INSERT" | "INIT" => (None, Some(row)),
            "UPDATE" => (old.map(convert).transpose()?.map(|old| row.with(&old)), Some(row)),
            "DELETE" => (Some(row), None),
            _ => return Err(format!("the type {kind:?} is unknown")),
        };
        Ok(Event::Row(Change { table: Arc::clone(&table), before, after }))
    };
    Ok((data.iter().flatten().enumerate().map(change).collect::<Result<_, _>>()?, time))
}

fn write(text: &str, declared: &str, dialect: &Dialect, out: &mut Vec<u8>) -> Result<(), String> {
    let kind = Kind::of(declared);
    let digits = declared.split(['(', ')']).nth(1).and_then(|digits| digits.parse().ok());
    let (whole, written) = text.split_once('.').unwrap_or((text, ""));
    let fraction = || fraction(written, digits.unwrap_or(written.len()).min(6));
    match kind {
        Kind::Enum(_) | Kind::Set(_) => {
            let label = text.parse().ok().and_then(|number| labels(&kind, number));
            write_json(label.as_deref().unwrap_or(text), out);
        }
        _ if !dialect.is_typed => write_json(text, out),
        Kind::Integer { .. } | Kind::Number | Kind::Bits => {
            write_cell(text, CellType::Number, out)?
        }
        Kind::Json => write_cell(text, CellType::Json, out)?,
        // Canal reads bytes as ISO 8859-1.
        Kind::Binary(padded) => {
            let bytes: Result<Vec<_>, _> = text.chars().map(u8::try_from).collect();
            let mut bytes = bytes.unwrap_or_else(|_| text.into());
            bytes.resize(bytes.len().max(padded.min(255)), 0);
            write_binary(&bytes, out);
        }
        Kind::DateTime => write_json(&(whole.replace(' ', "T") + &fraction()), out),
        Kind::Timestamp => {
            write_json(&format!("{}{}Z", in_utc(whole, &dialect.zone), fraction()), out)
        }
        Kind::Time => write_json(&(whole.to_owned() + &fraction()), out),
        _ => write_json(text, out),
    }
    Ok(())
}

/// The zero date is in no zone, and stays as it is.
fn in_utc(local: &str, zone: &TimeZone) -> String {
    let instant = local.parse::<DateTime>().and_then(|local| zone.to_timestamp(local));
    instant.map_or(local.replace(' ', "T"), |instant| {
        instant.strftime("%Y-%m-%dT%H:%M:%S").to_string()
    })
}
