//! MySQL's binary JSON, as the text that a query gives. The driver's own conversion reorders keys,
//! and turns decimals into strings.

use std::io::{
    Write, {self},
};

use mysql_common::binlog::jsonb::{JsonContainer, JsonDom, JsonNumber, JsonScalar, Value};
use snapsync_collector::sql::row_writer::write_json;

pub(super) fn write(value: Value<'_>, out: &mut Vec<u8>) -> io::Result<()> {
    write_dom(&value.parse()?, out)
}

fn write_dom(dom: &JsonDom, out: &mut Vec<u8>) -> io::Result<()> {
    match dom {
        JsonDom::Container(JsonContainer::Array(items)) => {
            write_list(*b"[]", items.iter().map(|item| (None, item)), out)?;
        }
        JsonDom::Container(JsonContainer::Object(fields)) => {
            let mut fields: Vec<_> =
                fields.iter().map(|(name, value)| (Some(name), value)).collect();
            fields.sort_by_key(|(name, _)| name.map(String::len));
            write_list(*b"{}", fields.into_iter(), out)?;
        }
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Decimal(number))) => {
            out.extend(super::cells::trim_decimal(&number.to_string()).into_bytes());
        }
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Double(number))) => {
            write_double(*number, out)?
        }
        JsonDom::Scalar(scalar) => write_json(&serde_json::Value::from(scalar.clone()), out),
    }
    Ok(())
}

fn write_list<'a>(
    [open, close]: [u8; 2],
    items: impl Iterator<Item = (Option<&'a String>, &'a JsonDom)>,
    out: &mut Vec<u8>,
) -> io::Result<()> {
    out.push(open);
    for (index, (name, value)) in items.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        if let Some(name) = name {
            write_json(name, out);
            out.push(b':');
        }
        write_dom(value, out)?;
    }
    out.push(close);
    Ok(())
}

/// MySQL uses an exponent outside 1e-15 to 1e15, unless the digits run past the point anyway.
fn write_double(number: f64, out: &mut Vec<u8>) -> io::Result<()> {
    let has_fraction = number.fract() != 0.0;
    if number == 0.0 || number.abs() >= 1e-15 && (number.abs() < 1e15 || has_fraction) {
        write!(out, "{number}{}", if has_fraction { "" } else { ".0" })
    } else {
        write!(out, "{number:e}")
    }
}
