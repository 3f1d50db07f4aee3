//! Connection options for MySQL and MariaDB, and the only mapping of their values to JSON.

use std::io::Write;

use mysql_async::{Column, Opts, OptsBuilder, Value, consts::ColumnType};
use snapsync_common::net::http::init_tls;

use super::{
    Server,
    row_writer::{write_binary, write_cell, write_json, write_text},
};
use crate::CellType;

/// The id of the character set `binary`.
const BINARY_CHARSET_ID: u16 = 63;
/// The most digits that a fraction of a second can have.
const MAX_FRACTION_DIGITS: u8 = 6;

/// The largest packet that the protocol allows. A server sends rows and binlog events up to this
/// size, even if its own `max_allowed_packet` is lower.
pub const MAX_PACKET_BYTES: usize = 1 << 30;

/// Every session variable that results depend on. A server may have other defaults for them.
const SESSION_SETTINGS: [&str; 8] = [
    "NAMES utf8mb4",
    "time_zone = '+00:00'",
    // A transaction that stays open would keep its old snapshot, and would block ALTER TABLE.
    "autocommit = 1",
    "completion_type = 'NO_CHAIN'",
    // These two limits cut a result short without an error.
    "sql_select_limit = 18446744073709551615",
    "group_concat_max_len = 1073741824",
    "sql_auto_is_null = 0",
    // These two modes change values. The others stay, because a user's query may rely on them.
    // The replacement is a comma, because the second mode turns an empty string into NULL.
    "sql_mode = REPLACE(REPLACE(@@sql_mode, \
     'PAD_CHAR_TO_FULL_LENGTH', ','), 'EMPTY_STRING_IS_NULL', ',')",
];
/// Hides uncommitted rows. The variable for this has no name that all servers know.
const SET_ISOLATION_SQL: &str = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";

/// Returns the options for connecting to `server`.
///
/// On such a connection, TIMESTAMP values are in UTC, text is in UTF-8, and each query sees the
/// latest commit.
pub fn options(server: &Server) -> mysql_async::Result<OptsBuilder> {
    init_tls();
    // The driver accepts only the scheme `mysql`, and the URL may have `mariadb`.
    let after_scheme = &server.url.as_str()[server.url.scheme().len()..];
    let url_options = Opts::from_url(&format!("mysql{after_scheme}"))?;

    let mut tls = url_options.ssl_opts().cloned();
    if let Some(ca) = &server.ca {
        let with_ca = tls.unwrap_or_default().with_root_certs(vec![ca.clone().into()]);
        tls = Some(with_ca.with_disable_built_in_roots(true));
    }
    Ok(OptsBuilder::from_opts(url_options)
        // By default, the driver would switch from the given address to the server's Unix socket.
        .prefer_socket(false)
        .ssl_opts(tls)
        .init(vec![format!("SET {}", SESSION_SETTINGS.join(", ")), SET_ISOLATION_SQL.into()]))
}

/// How the values of a column are written in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonEncoding {
    /// A number with the same digits.
    Number,
    /// The bits of a BIT column, as an unsigned number.
    Bits,
    /// A string.
    Text,
    /// A string in Base64.
    Binary,
    /// The JSON value itself.
    Json,
    /// `"2026-01-31"`.
    Date,
    /// `"2026-01-31T12:00:00"`, with this many digits after the seconds.
    DateTime(u8),
    /// `"2026-01-31T12:00:00Z"`, with this many digits after the seconds.
    Timestamp(u8),
    /// `"-838:59:59"`, with this many digits after the seconds.
    Time(u8),
}

impl JsonEncoding {
    /// Returns the encoding for a column of a query's result.
    pub fn for_column(column: &Column) -> Self {
        let fraction_digits = column.decimals().min(MAX_FRACTION_DIGITS);
        match column.column_type() {
            ColumnType::MYSQL_TYPE_BIT => Self::Bits,
            ColumnType::MYSQL_TYPE_JSON => Self::Json,
            ColumnType::MYSQL_TYPE_DATE | ColumnType::MYSQL_TYPE_NEWDATE => Self::Date,
            ColumnType::MYSQL_TYPE_DATETIME => Self::DateTime(fraction_digits),
            ColumnType::MYSQL_TYPE_TIMESTAMP => Self::Timestamp(fraction_digits),
            ColumnType::MYSQL_TYPE_TIME => Self::Time(fraction_digits),
            ColumnType::MYSQL_TYPE_YEAR => Self::Number,
            other if other.is_numeric_type() => Self::Number,
            _ if column.character_set() == BINARY_CHARSET_ID => Self::Binary,
            _ => Self::Text,
        }
    }

    /// Appends `value` to `out` as JSON.
    pub fn write(self, value: &Value, out: &mut Vec<u8>) -> Result<(), String> {
        match (value, self) {
            (Value::NULL, _) => out.extend_from_slice(b"null"),
            (Value::Int(number), _) => write_json(number, out),
            (Value::UInt(number), _) => write_json(number, out),
            (Value::Float(number), _) => write_json(number, out),
            (Value::Double(number), _) => write_json(number, out),
            (Value::Bytes(bytes), Self::Binary) => write_binary(bytes, out),
            (Value::Bytes(bytes), Self::Bits) => {
                // The most significant byte comes first.
                let number = bytes.iter().fold(0, |number, &byte| (number << 8) | u64::from(byte));
                write_json(&number, out);
            }
            (Value::Bytes(bytes), Self::Number) => {
                write_cell(&String::from_utf8_lossy(bytes), CellType::Number, out)?;
            }
            (Value::Bytes(bytes), Self::Json) => {
                write_cell(&String::from_utf8_lossy(bytes), CellType::Json, out)?;
            }
            (Value::Bytes(bytes), _) => write_text(bytes, out)?,
            (&Value::Date(year, month, day, hour, minute, second, micros), _) => {
                write_two_digits("\"", (year / 100) as u8, out);
                write_two_digits("", (year % 100) as u8, out);
                write_two_digits("-", month, out);
                write_two_digits("-", day, out);
                if self != Self::Date {
                    write_two_digits("T", hour, out);
                    write_two_digits(":", minute, out);
                    write_two_digits(":", second, out);
                }
                self.write_time_suffix(micros, out);
            }
            (&Value::Time(is_negative, days, hours, minutes, seconds, micros), _) => {
                let sign = if is_negative { "-" } else { "" };
                let total_hours = days * 24 + u32::from(hours);
                // Writing to a `Vec` cannot fail.
                let _ = write!(out, "\"{sign}{total_hours:02}:{minutes:02}:{seconds:02}");
                self.write_time_suffix(micros, out);
            }
        }
        Ok(())
    }

    /// Appends the end of a date or time: any fraction of a second, any `Z`, and the closing quote.
    fn write_time_suffix(self, micros: u32, out: &mut Vec<u8>) {
        let fraction_digits = match self {
            Self::DateTime(digits) | Self::Timestamp(digits) | Self::Time(digits) => digits,
            _ => 0,
        };
        if fraction_digits > 0 {
            let fraction = format!(".{micros:06}");
            let length = ".".len() + usize::from(fraction_digits);
            out.extend_from_slice(&fraction.as_bytes()[..length]);
        }
        if matches!(self, Self::Timestamp(_)) {
            out.push(b'Z');
        }
        out.push(b'"');
    }
}

/// Appends `prefix`, and then `number` as two digits.
///
/// It avoids `write!`, which would take a tenth of the time of a table scan.
#[inline]
fn write_two_digits(prefix: &str, number: u8, out: &mut Vec<u8>) {
    out.extend_from_slice(prefix.as_bytes());
    out.extend([b'0' + number / 10, b'0' + number % 10]);
}
