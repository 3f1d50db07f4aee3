//! Converts MySQL's binary JSON into the same text that a query returns.
//!
//! The driver's own conversion is not used, because it reorders keys and turns decimals into
//! strings.

use std::io::{self, Write};

use mysql_common::binlog::jsonb::{JsonContainer, JsonDom, JsonNumber, JsonScalar, Value};
use snapsync_collector::sql::row_writer::write_json;

use super::cells::normalize_decimal;
use crate::model::JSON_NULL;

/// Appends `value` to `out` as JSON text.
pub(super) fn write(value: Value<'_>, out: &mut Vec<u8>) -> io::Result<()> {
    match value.parse()? {
        JsonDom::Scalar(JsonScalar::Null) => out.write_all(JSON_NULL.as_bytes()),
        dom => write_dom(&dom, out),
    }
}

fn write_dom(dom: &JsonDom, out: &mut Vec<u8>) -> io::Result<()> {
    match dom {
        JsonDom::Container(JsonContainer::Array(items)) => write_array(items, out)?,
        JsonDom::Container(JsonContainer::Object(fields)) => {
            write_object(fields.iter().collect(), out)?;
        }
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Decimal(number))) => {
            out.extend_from_slice(normalize_decimal(&number.to_string()).as_bytes());
        }
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Double(number))) => {
            write_double(*number, out)?;
        }
        JsonDom::Scalar(JsonScalar::Opaque(value)) => write_opaque(&value.to_string(), out),
        JsonDom::Scalar(scalar) => write_json(&serde_json::Value::from(scalar.clone()), out),
    }
    Ok(())
}

fn write_array(items: &[JsonDom], out: &mut Vec<u8>) -> io::Result<()> {
    out.push(b'[');
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_dom(item, out)?;
    }
    out.push(b']');
    Ok(())
}

/// Appends an object whose `fields` are ordered by name.
fn write_object(mut fields: Vec<(&String, &JsonDom)>, out: &mut Vec<u8>) -> io::Result<()> {
    // MySQL orders keys by length first. The sort is stable, so equal lengths stay ordered by name.
    fields.sort_by_key(|(name, _)| name.len());
    out.push(b'{');
    for (index, (name, value)) in fields.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write_json(name, out);
        out.push(b':');
        write_dom(value, out)?;
    }
    out.push(b'}');
    Ok(())
}

/// Appends a binary value, whose `text` is `base64:TYPE:DATA`. MySQL breaks the data into lines.
fn write_opaque(text: &str, out: &mut Vec<u8>) {
    const LINE_LENGTH: usize = 76;
    let (prefix, data) = text.rsplit_once(':').unwrap_or_default();
    let lines: Vec<_> = data.as_bytes().chunks(LINE_LENGTH).map(String::from_utf8_lossy).collect();
    write_json(&format!("{prefix}:{}", lines.join("\n")), out);
}

/// Appends a double as MySQL writes it.
///
/// MySQL uses an exponent below 1e-15. It also uses one from 1e15 upwards, unless the number has
/// digits after the point.
fn write_double(number: f64, out: &mut Vec<u8>) -> io::Result<()> {
    let magnitude = number.abs();
    let has_fraction = number.fract() != 0.0;
    let is_plain = number == 0.0 || (magnitude >= 1e-15 && (magnitude < 1e15 || has_fraction));
    if !is_plain {
        write!(out, "{number:e}")
    } else if has_fraction {
        write!(out, "{number}")
    } else {
        write!(out, "{number}.0")
    }
}
