//! MySQL and MariaDB: connecting, and the one mapping of their values to JSON.
//!
//! Rows come by the binary protocol, since the text one rounds a FLOAT to six digits.

use std::io::Write;

use mysql_async::{
    Column, Conn, Opts, OptsBuilder, Value,
    consts::ColumnType::{
        *, {self},
    },
    prelude::Queryable,
};
use snapsync_common::net::http::init_tls;

use super::{
    QueryError, Reading, Server, Sink,
    row_writer::{RowWriter, write_binary, write_json, write_text},
};
use crate::{CellType, formats::write_cell};

/// The number of the character set `binary`.
const BINARY: u16 = 63;

/// The options for connections on which TIMESTAMP values are in UTC, and text is in UTF-8.
pub fn options(server: &Server) -> mysql_async::Result<OptsBuilder> {
    init_tls();
    let url = server.url.as_str();
    let options = Opts::from_url(&format!("mysql{}", &url[server.url.scheme().len()..]))?;
    let tls = server.ca.as_ref().map(|ca| {
        let tls = options.ssl_opts().cloned().unwrap_or_default();
        tls.with_root_certs(vec![ca.clone().into()]).with_disable_built_in_roots(true)
    });
    let tls = tls.or_else(|| options.ssl_opts().cloned());
    // By default the driver would leave the given address for the server's Unix socket.
    let options = OptsBuilder::from_opts(options).prefer_socket(false).ssl_opts(tls);
    Ok(options.init(vec!["SET NAMES utf8mb4, time_zone = '+00:00'"]))
}

pub(super) async fn read(
    server: &Server,
    query: &str,
    reading: &Reading,
    mut sink: Sink,
) -> Result<(), QueryError> {
    let mut connection = Conn::new(options(server)?).await?;
    connection.query_drop("SET SESSION TRANSACTION READ ONLY").await?;
    // MariaDB reads the first comment, and MySQL the second.
    let limit = reading.server_timeout();
    let limit = format!(
        "SET @_ = 0 /*M!, max_statement_time = {limit} / 1000 */ /*!50708, max_execution_time = {limit} */"
    );
    connection.query_drop(limit).await?;
    let mut result = connection.exec_iter(query, ()).await?;
    let names = result.columns_ref().iter().map(|column| column.name_str().into()).collect();
    let shapes: Vec<_> = result.columns_ref().iter().map(JsonEncoding::of).collect();
    let writer = RowWriter::new(names, &reading.rules.types).map_err(QueryError::Unusable)?;
    while let Some(row) = result.next().await? {
        let value = |index: usize, out: &mut _| shapes[index].write(&row[index], out);
        writer.write(&mut sink.lines, value).map_err(QueryError::Unusable)?;
        if sink.is_full() {
            sink.flush().await;
        }
    }
    sink.flush().await;
    result.drop_result().await?;
    let _the_rows_are_whole = connection.disconnect().await;
    Ok(())
}

/// What a column's values become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonEncoding {
    /// A number with the same digits.
    Number,
    /// BIT: the number that its bits spell.
    Bits,
    /// A string.
    Text,
    /// A string in Base64.
    Binary,
    /// The JSON value itself.
    Json,
    /// `"2026-01-31"`.
    Date,
    /// `"2026-01-31T12:00:00"`, with this many digits of a second.
    DateTime(u8),
    /// `"2026-01-31T12:00:00Z"`, with this many digits of a second.
    Timestamp(u8),
    /// `"-838:59:59"`, with this many digits of a second.
    Time(u8),
}

impl JsonEncoding {
    /// The shape of a column in a query's result.
    pub fn of(column: &Column) -> Self {
        let (kind, digits): (ColumnType, _) = (column.column_type(), column.decimals().min(6));
        match kind {
            MYSQL_TYPE_BIT => Self::Bits,
            MYSQL_TYPE_JSON => Self::Json,
            MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE => Self::Date,
            MYSQL_TYPE_DATETIME => Self::DateTime(digits),
            MYSQL_TYPE_TIMESTAMP => Self::Timestamp(digits),
            MYSQL_TYPE_TIME => Self::Time(digits),
            _ if kind.is_numeric_type() || kind == MYSQL_TYPE_YEAR => Self::Number,
            _ if column.character_set() == BINARY => Self::Binary,
            _ => Self::Text,
        }
    }

    /// Appends `value` as JSON.
    pub fn write(self, value: &Value, out: &mut Vec<u8>) -> Result<(), String> {
        match (value, self) {
            (Value::NULL, _) => out.extend_from_slice(b"null"),
            (Value::Int(number), _) => write_json(number, out),
            (Value::UInt(number), _) => write_json(number, out),
            (Value::Float(number), _) => write_json(number, out),
            (Value::Double(number), _) => write_json(number, out),
            (Value::Bytes(bytes), Self::Binary) => write_binary(bytes, out),
            (Value::Bytes(bytes), Self::Bits) => {
                write_json(&bytes.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte)), out);
            }
            (Value::Bytes(bytes), Self::Number) => {
                write_cell(&String::from_utf8_lossy(bytes), CellType::Number, out)?;
            }
            (Value::Bytes(bytes), Self::Json) => {
                write_cell(&String::from_utf8_lossy(bytes), CellType::Json, out)?;
            }
            (Value::Bytes(bytes), _) => write_text(bytes, out)?,
            (&Value::Date(year, month, day, hour, minute, second, micros), _) => {
                let [century, year] = [year / 100, year % 100].map(|part| part as u8);
                write_pairs([("\"", century), ("", year), ("-", month), ("-", day)], out);
                if self != Self::Date {
                    write_pairs([("T", hour), (":", minute), (":", second)], out);
                }
                self.end_time(micros, out);
            }
            (&Value::Time(is_negative, days, hours, minutes, seconds, micros), _) => {
                let (sign, hours) =
                    (if is_negative { "-" } else { "" }, days * 24 + u32::from(hours));
                let _ = write!(out, "\"{sign}{hours:02}:{minutes:02}:{seconds:02}");
                self.end_time(micros, out);
            }
        }
        Ok(())
    }

    fn end_time(self, micros: u32, out: &mut Vec<u8>) {
        if let Self::DateTime(digits @ 1..)
        | Self::Timestamp(digits @ 1..)
        | Self::Time(digits @ 1..) = self
        {
            out.extend_from_slice(&format!(".{micros:06}").as_bytes()[..=digits.into()]);
        }
        out.extend_from_slice(if matches!(self, Self::Timestamp(_)) { b"Z\"" } else { b"\"" });
    }
}

/// Writes each text, and then its number in two digits. `write!` would be a tenth of a table's scan.
fn write_pairs<const N: usize>(parts: [(&str, u8); N], out: &mut Vec<u8>) {
    for (text, number) in parts {
        out.extend_from_slice(text.as_bytes());
        out.extend([b'0' + number / 10, b'0' + number % 10]);
    }
}
