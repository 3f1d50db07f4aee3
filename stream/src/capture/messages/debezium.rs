//! Debezium's envelopes. With a schema beside them, dates, decimals and bits become readable.

use base64::{Engine, engine::general_purpose::STANDARD};
use num_bigint::{BigInt, Sign};
use serde::Deserialize;
use serde_json::value::RawValue;
use snapsync_collector::{
    CellType,
    sql::row_writer::{write_cell, write_json},
};
use snapsync_common::Timestamp;

use super::{Fields, Told, fraction, parse, row, upheaval, verbatim};
use crate::{
    capture::{Change, Event, Upheaval},
    row::text,
};

#[derive(Deserialize)]
struct Envelope<'a> {
    schema: Option<Schema>,
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
    op: Option<String>,
    #[serde(borrow)]
    before: Option<Fields<'a>>,
    #[serde(borrow)]
    after: Option<Fields<'a>>,
    source: Option<Source>,
    ddl: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Schema {
    field: String,
    name: String,
    fields: Vec<Schema>,
    parameters: Parameters,
}

#[derive(Default, Deserialize)]
struct Parameters {
    scale: Option<String>,
}

#[derive(Deserialize)]
struct Source {
    db: String,
    table: Option<String>,
    ts_ms: Option<u64>,
}

pub(super) fn read(message: &[u8]) -> Result<Told, String> {
    let mut envelope: Envelope<'_> = parse(message)?;
    let schema = envelope.schema.take().unwrap_or_default();
    if let Some(payload) = envelope.payload {
        envelope = parse(payload.get().as_bytes())?;
    }
    let Envelope { op, before, after, source, ddl, .. } = envelope;
    let Source { db, table, ts_ms } = source.ok_or("it has no `source`")?;
    if let Some(sql) = ddl {
        return Ok((upheaval(&sql, &db), None));
    }
    let table = format!("{db}.{}", table.ok_or("it names no table")?);
    let columns = schema
        .fields
        .iter()
        .find(|field| field.field == "after")
        .map_or(&[][..], |row| &row.fields);
    let convert = |fields: Fields<'_>| {
        row(&fields, |name, json, out| match columns.iter().find(|column| column.field == name) {
            Some(column) => write(json, column, out),
            None => verbatim(json, out),
        })
    };
    let (before, after) = (before.map(convert).transpose()?, after.map(convert).transpose()?);
    let event = match (op.as_deref(), &before, &after) {
        (Some("c" | "r" | "u"), _, Some(_)) | (Some("d"), Some(_), None) => {
            Event::Row(Change { table: table.into(), before, after })
        }
        (Some("t"), ..) => {
            let cause = "a table was emptied".into();
            Event::Upheaval(Upheaval {
                tables: Some(vec![table]),
                cause,
                is_emptied: true,
                schema: None,
            })
        }
        _ => return Err("its `op` is unknown, or lacks its row".into()),
    };
    Ok((vec![event], ts_ms.filter(|&time| time > 0).map(Timestamp)))
}

fn write(json: &str, column: &Schema, out: &mut Vec<u8>) -> Result<(), String> {
    let (text, name) =
        (text(json).unwrap_or_default(), column.name.rsplit('.').next().unwrap_or_default());
    let bytes = || STANDARD.decode(&*text).map_err(|_| "the value is not Base64");
    let number = || text.parse::<i64>().map_err(|_| "the value is no integer");
    let date = |micros: i64, format: &str| {
        let instant =
            jiff::Timestamp::from_microsecond(micros).map_err(|_| "the time is out of range");
        instant.map(|instant| instant.strftime(format).to_string())
    };
    match name {
        "Json" => return write_cell(&text, CellType::Json, out),
        "Decimal" if json.starts_with('"') => {
            let scale = column.parameters.scale.as_ref().and_then(|scale| scale.parse::<u8>().ok());
            out.extend(decimal(&bytes()?, scale.unwrap_or(0).into())?.into_bytes());
        }
        "Bits" => write_json(
            &bytes()?.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)),
            out,
        ),
        "Date" => write_json(&date(number()?.saturating_mul(86_400_000_000), "%Y-%m-%d")?, out),
        "Timestamp" => {
            write_json(&date(number()?.saturating_mul(1000), "%Y-%m-%dT%H:%M:%S%.f")?, out)
        }
        "MicroTimestamp" => write_json(&date(number()?, "%Y-%m-%dT%H:%M:%S%.f")?, out),
        "MicroTime" => write_json(&clock(number()?), out),
        _ => return verbatim(json, out),
    }
    Ok(())
}

/// Big-endian two's complement, with `scale` digits after the point.
fn decimal(bytes: &[u8], scale: usize) -> Result<String, &'static str> {
    if bytes.len() > 64 {
        return Err("the value has more digits than a DECIMAL can");
    }
    let number = BigInt::from_signed_bytes_be(bytes);
    let digits = format!("{:0>width$}", number.magnitude().to_string(), width = scale + 1);
    let (whole, part) = digits.split_at(digits.len() - scale);
    Ok(format!(
        "{}{whole}{}",
        if number.sign() == Sign::Minus { "-" } else { "" },
        fraction(part, scale)
    ))
}

fn clock(micros: i64) -> String {
    let (sign, micros) = (if micros < 0 { "-" } else { "" }, micros.unsigned_abs());
    let (seconds, part) = (micros / 1_000_000, format!("{:06}", micros % 1_000_000));
    let part = fraction(&part, part.trim_end_matches('0').len());
    format!("{sign}{:02}:{:02}:{:02}{part}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
