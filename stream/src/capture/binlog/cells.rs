//! A row image, as the JSON that a query of that row gives.
//!
//! The driver reads most values. It gets MEDIUMINT, YEAR, TIME and TIMESTAMP wrong at their edges,
//! and knows nothing of ENUM, SET or character sets, so those are read here.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use encoding_rs::{Encoding, UTF_8};
use mysql_common::{
    Value,
    binlog::{events::TableMapEvent, value::BinlogValue},
    constants::ColumnType::{
        *, {self},
    },
    io::ParseBuf,
};
use snapsync_collector::sql::{
    mysql::JsonEncoding,
    row_writer::{write_binary, write_json},
};

use super::json;
use crate::{
    origin::{Column, Kind, Table, labels},
    row::Row,
};

/// How the rows of one table are laid out in the binlog.
#[derive(Debug)]
pub(super) struct Layout {
    pub(super) table: Arc<Table>,
    cells: Vec<Cell>,
}

#[derive(Debug)]
struct Cell {
    stored: ColumnType,
    metadata: Vec<u8>,
    encoding: Option<&'static Encoding>,
}

impl Layout {
    /// Pairs the binlog's columns with those of `table`, or says how they differ.
    pub(super) fn new(map: &TableMapEvent<'_>, table: &Arc<Table>) -> Result<Self, String> {
        let (count, hidden) = (
            map.columns_count() as usize,
            table.indexes.values().filter(|index| index.is_hashed).count(),
        );
        if !(table.columns.len()..=table.columns.len() + hidden).contains(&count) {
            return Err(format!(
                "the binlog has {count} columns, and the table {}",
                table.columns.len()
            ));
        }
        let cell = |index: usize| {
            let (stored, column) =
                (map.get_column_type(index).ok().flatten(), table.columns.get(index));
            let stored =
                stored.filter(|&stored| column.is_none_or(|column| can_hold(stored, &column.kind)));
            let name = column.map_or("", |column| &column.name);
            let stored = stored.ok_or(format!("the column {name:?} is stored in a way that cannot be read: ALTER TABLE … FORCE renews an old one"))?;
            let encoding = column.and_then(|column| column.charset.as_deref()).map(|charset| {
                encoding(charset).ok_or(format!(
                    "the column {name:?} has the character set {charset}, which cannot be read"
                ))
            });
            let metadata = map.get_column_metadata(index).unwrap_or_default().to_vec();
            Ok(Cell { stored, metadata, encoding: encoding.transpose()? })
        };
        Ok(Self {
            table: table.clone(),
            cells: (0..count).map(cell).collect::<Result<_, String>>()?,
        })
    }

    /// Reads one full image from the front of `data`.
    pub(super) fn read<'a>(&'a self, data: &mut ParseBuf<'a>) -> Result<Row, String> {
        let nulls = data.checked_eat(self.cells.len().div_ceil(8)).ok_or("a row is cut short")?;
        let is_null = |index: usize| nulls[index / 8] >> (index % 8) & 1 == 1;
        let row = Row::build(&self.table.header, |index, out| {
            if is_null(index) {
                out.extend_from_slice(b"null");
                return Ok(());
            }
            self.cells[index]
                .write(&self.table.columns[index], data, out)
                .map_err(|error| error.to_string())
        })?;
        let hidden =
            (self.table.columns.len()..self.cells.len()).filter(|&index| !is_null(index)).count();
        data.checked_eat(hidden * size_of::<u64>()).ok_or("a row is cut short")?;
        Ok(row)
    }
}

fn can_hold(stored: ColumnType, kind: &Kind) -> bool {
    match stored {
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG
        | MYSQL_TYPE_LONGLONG => {
            matches!(kind, Kind::Integer { .. })
        }
        MYSQL_TYPE_NEWDECIMAL | MYSQL_TYPE_FLOAT | MYSQL_TYPE_DOUBLE | MYSQL_TYPE_YEAR => {
            *kind == Kind::Number
        }
        MYSQL_TYPE_VARCHAR | MYSQL_TYPE_STRING | MYSQL_TYPE_BLOB | MYSQL_TYPE_GEOMETRY
        | MYSQL_TYPE_VECTOR => {
            matches!(kind, Kind::Text | Kind::Binary(_) | Kind::Uuid | Kind::Inet4 | Kind::Inet6)
        }
        MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => matches!(kind, Kind::Enum(_) | Kind::Set(_)),
        MYSQL_TYPE_BIT => *kind == Kind::Bits,
        MYSQL_TYPE_JSON => *kind == Kind::Json,
        MYSQL_TYPE_NEWDATE => *kind == Kind::Date,
        MYSQL_TYPE_DATETIME2 => *kind == Kind::DateTime,
        MYSQL_TYPE_TIMESTAMP2 => *kind == Kind::Timestamp,
        MYSQL_TYPE_TIME2 => *kind == Kind::Time,
        _ => false,
    }
}

fn encoding(charset: &str) -> Option<&'static Encoding> {
    let label = match charset {
        "utf8mb4" | "utf8mb3" | "utf8" | "ascii" => return Some(UTF_8),
        "ucs2" | "utf16" => "utf-16be",
        "utf16le" => "utf-16le",
        "cp932" => "sjis",
        "euckr" => "euc-kr",
        "ujis" | "eucjpms" => "euc-jp",
        "koi8r" => "koi8-r",
        "koi8u" => "koi8-u",
        "tis620" => "tis-620",
        "latin7" => "iso-8859-13",
        same => same,
    };
    Encoding::for_label(label.as_bytes())
}

impl Cell {
    fn write<'a>(
        &'a self,
        column: &Column,
        data: &mut ParseBuf<'a>,
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let is_unsigned = column.kind == Kind::Integer { is_unsigned: true };
        let digits = self.metadata.first().map_or(0, |&digits| digits.min(6));
        let (value, shape) = match self.stored {
            MYSQL_TYPE_INT24 => {
                let number = little_endian(take(data, 3)?) as i64;
                (
                    Value::Int(if is_unsigned { number } else { number << 40 >> 40 }),
                    JsonEncoding::Number,
                )
            }
            MYSQL_TYPE_YEAR => {
                let year = i64::from(take(data, 1)?[0]);
                (Value::Int(if year == 0 { 0 } else { 1900 + year }), JsonEncoding::Number)
            }
            MYSQL_TYPE_TIME2 => (time(data, digits)?, JsonEncoding::Time(digits)),
            MYSQL_TYPE_TIMESTAMP2 => (timestamp(data, digits)?, JsonEncoding::Timestamp(digits)),
            MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => {
                let number = little_endian(take(
                    data,
                    self.metadata.get(1).map_or(0, |&bytes| bytes.into()),
                )?);
                let label = labels(&column.kind, number)
                    .ok_or_else(|| io::Error::other("no member has that number"))?;
                write_json(&label, out);
                return Ok(());
            }
            stored => match data.parse((stored, &self.metadata[..], is_unsigned, false))? {
                BinlogValue::Value(Value::Bytes(bytes)) => {
                    return self.write_bytes(bytes, &column.kind, out);
                }
                BinlogValue::Value(value) if column.kind == Kind::Date => {
                    (value, JsonEncoding::Date)
                }
                BinlogValue::Value(value) => (value, JsonEncoding::DateTime(digits)),
                BinlogValue::Jsonb(value) => return json::write(value, out),
                BinlogValue::JsonDiff(_) => return Err(io::Error::other("the JSON is partial")),
            },
        };
        shape.write(&value, out).map_err(io::Error::other)
    }

    /// The binlog leaves out the zeros at the end of a value of fixed length.
    fn write_bytes(&self, mut bytes: Vec<u8>, kind: &Kind, out: &mut Vec<u8>) -> io::Result<()> {
        let wide = || {
            big_endian(&bytes)
                .checked_shl(8 * 16_u32.saturating_sub(bytes.len() as u32))
                .unwrap_or(0)
        };
        match kind {
            Kind::Number => out.extend(trim_decimal(&String::from_utf8_lossy(&bytes)).into_bytes()),
            Kind::Bits => write_json(&big_endian(&bytes), out),
            Kind::Inet4 => write_json(&Ipv4Addr::from((wide() >> 96) as u32), out),
            Kind::Inet6 => write_json(&Ipv6Addr::from(wide()), out),
            Kind::Uuid => {
                let hex = format!("{:032x}", wide());
                write_json(
                    &[&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
                    out,
                );
            }
            Kind::Binary(padded) => {
                bytes.resize(bytes.len().max(*padded), 0);
                write_binary(&bytes, out);
            }
            _ => write_json(
                &self.encoding.unwrap_or(UTF_8).decode_without_bom_handling(&bytes).0,
                out,
            ),
        }
        Ok(())
    }
}

/// The driver may write zeros before a decimal's digits, or none before its point.
pub(super) fn trim_decimal(text: &str) -> String {
    let (sign, digits) = text.split_at(usize::from(text.starts_with('-')));
    let digits = digits.trim_start_matches('0').trim_end_matches('.');
    format!("{sign}{}{digits}", if digits.is_empty() || digits.starts_with('.') { "0" } else { "" })
}

/// Three bytes of hours, minutes and seconds, then the fraction, as one number with its top bit flipped.
fn time(data: &mut ParseBuf<'_>, digits: u8) -> io::Result<Value> {
    let fraction_bits = 8 * u32::from(digits.div_ceil(2));
    let number = big_endian(take(data, 3 + usize::from(digits.div_ceil(2)))?) as i64
        - (1 << (23 + fraction_bits));
    let (whole, fraction) =
        (number.abs() >> fraction_bits, number.abs() & ((1 << fraction_bits) - 1));
    let (hours, minutes, seconds) =
        ((whole >> 12) as u32, (whole >> 6 & 63) as u8, (whole & 63) as u8);
    Ok(Value::Time(
        number < 0,
        hours / 24,
        (hours % 24) as u8,
        minutes,
        seconds,
        micros(fraction as u32, digits),
    ))
}

/// Seconds since 1970, of which 0 stands for the zero date.
fn timestamp(data: &mut ParseBuf<'_>, digits: u8) -> io::Result<Value> {
    let (seconds, fraction) =
        (big_endian(take(data, 4)?), big_endian(take(data, digits.div_ceil(2).into())?));
    if (seconds, fraction) == (0, 0) {
        return Ok(Value::Date(0, 0, 0, 0, 0, 0, 0));
    }
    let instant = jiff::Timestamp::from_second(seconds as i64).map_err(io::Error::other)?;
    let at = jiff::tz::Offset::UTC.to_datetime(instant);
    let [month, day, hour, minute, second] =
        [at.month(), at.day(), at.hour(), at.minute(), at.second()].map(|part| part as u8);
    Ok(Value::Date(
        at.year() as u16,
        month,
        day,
        hour,
        minute,
        second,
        micros(fraction as u32, digits),
    ))
}

/// A fraction is stored in hundredths, ten-thousandths or millionths.
fn micros(fraction: u32, digits: u8) -> u32 {
    fraction * 100_u32.pow(3 - u32::from(digits.div_ceil(2)))
}

fn take<'a>(data: &mut ParseBuf<'a>, count: usize) -> io::Result<&'a [u8]> {
    data.checked_eat(count).ok_or(io::ErrorKind::UnexpectedEof.into())
}

fn big_endian(bytes: &[u8]) -> u128 {
    bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
