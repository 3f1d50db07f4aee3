//! Spells the values in Debezium's and Maxwell's messages as a query of the origin does.
//!
//! The messages do not declare their columns' SQL types, so the origin is asked for them. A value
//! that cannot be converted with certainty is marked as inexact, and its row is then fetched.

use std::{sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use foldhash::{HashMap, HashSet};
use serde_json::json;
use tokio::time::Instant;

use super::{ParsedMessage, canal::split_fraction, debezium::format_date, format_fraction};
use crate::{
    config::{MessageFormat, TablePattern},
    error::Result,
    model::{Column, ColumnType, Event, Row, TableSchema, json_to_text},
    origin::Origin,
};

/// How long a table's types are used. A schema change need not appear among the messages.
const SCHEMA_LIFETIME: Duration = Duration::from_secs(10);
/// A double keeps every decimal number that has at most this many digits.
const DOUBLE_DIGITS: usize = 15;
/// Debezium sends this for a large value that an update in PostgreSQL has left unchanged.
const UNAVAILABLE_VALUE: &str = r#""__debezium_unavailable_value""#;

/// Converts the rows of the tables that a stream follows.
pub(super) struct OriginTypes {
    origin: Arc<dyn Origin>,
    followed: Vec<TablePattern>,
    format: MessageFormat,
    tables: HashMap<Arc<str>, CachedTable>,
}

struct CachedTable {
    /// This is `None` if the origin lacks the table.
    schema: Option<Arc<TableSchema>>,
    /// The columns of the table, and of the row for which it was read.
    known_columns: HashSet<String>,
    read_at: Instant,
}

/// How a message encodes its values.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Encoding {
    Maxwell,
    Debezium { lacks_schema: bool },
}

impl OriginTypes {
    pub(super) fn new(
        origin: Arc<dyn Origin>,
        followed: Vec<TablePattern>,
        format: MessageFormat,
    ) -> Self {
        Self { origin, followed, format, tables: HashMap::default() }
    }

    pub(super) async fn convert(&mut self, message: &mut ParsedMessage) -> Result<()> {
        let encoding = match self.format {
            MessageFormat::Debezium => Encoding::Debezium { lacks_schema: message.lacks_schema },
            _ => Encoding::Maxwell,
        };
        for event in &mut message.events {
            match event {
                Event::Row(change)
                    if self.followed.iter().any(|table| table.matches(&change.table)) =>
                {
                    if let Some(row) = &mut change.before
                        && let Some(schema) = self.schema(&change.table, row).await?
                    {
                        *row = convert_old_row(row, &schema, encoding);
                    }
                    if let Some(row) = &mut change.after
                        && let Some(schema) = self.schema(&change.table, row).await?
                    {
                        *row =
                            convert_row(&with_generated_columns(row, &schema), &schema, encoding);
                    }
                }
                Event::ResyncRequired(_) | Event::ColumnsChanged(_) => self.tables.clear(),
                _ => {}
            }
        }
        Ok(())
    }

    /// Returns the schema of the table `name`. It is read again if `row` has a new column.
    async fn schema(&mut self, name: &Arc<str>, row: &Row) -> Result<Option<Arc<TableSchema>>> {
        if let Some(cached) = self.tables.get(name)
            && cached.read_at.elapsed() < SCHEMA_LIFETIME
            && row.fields().all(|(column, _)| cached.known_columns.contains(column))
        {
            return Ok(cached.schema.clone());
        }
        let pattern = Vec::from_iter(TablePattern::try_from(name.to_string()));
        let tables = self.origin.tables(&pattern).await?;
        let schema = tables.iter().find(|table| table.name == *name).or(tables.first()).cloned();
        let table_columns =
            schema.iter().flat_map(|table| &table.columns).map(|column| column.name.clone());
        let known_columns =
            table_columns.chain(row.fields().map(|(name, _)| name.into())).collect();
        let cached = CachedTable { schema: schema.clone(), known_columns, read_at: Instant::now() };
        self.tables.insert(name.clone(), cached);
        Ok(schema)
    }
}

/// Does the same as [`convert_row`], without the values that Debezium has made up because the log
/// lacked them.
fn convert_old_row(row: &Row, schema: &TableSchema, encoding: Encoding) -> Row {
    let unknown = &schema.columns_without_old_values;
    let known = row.without_columns(unknown);
    convert_row(&known, schema, encoding).with_inexact_columns(unknown.clone())
}

/// Adds a placeholder for each generated column that the message lacks, as PostgreSQL's do.
fn with_generated_columns(row: &Row, schema: &TableSchema) -> Row {
    let generated = schema.columns.iter().filter(|column| column.is_generated);
    let missing = generated.filter(|column| row.get(&column.name).is_none());
    Row::from_fields(row.fields().chain(missing.map(|column| (&*column.name, UNAVAILABLE_VALUE))))
}

fn convert_row(row: &Row, schema: &TableSchema, encoding: Encoding) -> Row {
    let mut inexact_columns = Vec::new();
    let mut fields = Vec::new();
    for (name, json) in row.fields() {
        let converted = match schema.column(name) {
            Ok(column) => convert_value(json, column, encoding),
            Err(_) => Some(json.to_owned()),
        };
        if converted.is_none() {
            inexact_columns.push(name.to_owned());
        }
        fields.push((name, converted.unwrap_or_else(|| json.to_owned())));
    }
    let row = Row::from_fields(fields.iter().map(|(name, json)| (*name, json.as_str())));
    row.with_inexact_columns(inexact_columns)
}

/// Returns the JSON that a query gives for a value, or `None` if the message does not determine it.
fn convert_value(json: &str, column: &Column, encoding: Encoding) -> Option<String> {
    let is_json_column = column.column_type == ColumnType::Json;
    let Some(text) = json_to_text(json) else {
        // Maxwell writes both NULL and the JSON value null as `null`.
        let is_ambiguous = is_json_column && encoding == Encoding::Maxwell;
        return (!is_ambiguous).then(|| json.to_owned());
    };
    let is_string = json.starts_with('"');
    let declared_type = column.declared_type.as_str();
    let value = match &column.column_type {
        _ if json == UNAVAILABLE_VALUE => return None,
        ColumnType::Unknown => return None,
        // Each tool writes the numbers in a document, and orders its fields, in its own way.
        ColumnType::Json => return None,
        // By default, Debezium sends a BIGINT UNSIGNED from 2^63 upwards as a negative number.
        ColumnType::Integer { is_unsigned: true } if json.starts_with('-') => return None,
        ColumnType::Integer { .. } => return json.parse::<i128>().is_ok().then(|| json.to_owned()),
        ColumnType::Bits if matches!(json, "true" | "false") => json!(u8::from(json == "true")),
        ColumnType::Bits => json!(json.parse::<u64>().ok()?),
        ColumnType::Number if declared_type.starts_with("float") => {
            return serde_json::to_string(&(json.parse::<f64>().ok()? as f32)).ok();
        }
        ColumnType::Number if declared_type.starts_with("double") => {
            json!(json.parse::<f64>().ok()?)
        }
        ColumnType::Number => return convert_decimal(&text, is_string, declared_type, encoding),
        ColumnType::Date if !is_string => json!(format_date(json.parse().ok()?).ok()?),
        ColumnType::Set(_) if !is_string => {
            json!(serde_json::from_str::<Vec<String>>(json).ok()?.join(","))
        }
        // The unit of a time that is sent as a number depends on the connector's settings.
        _ if !is_string => return None,
        ColumnType::Date => json!(text.trim_end_matches('Z')),
        ColumnType::DateTime | ColumnType::Time => json!(convert_time(&text, declared_type)),
        // Maxwell writes a TIMESTAMP in UTC, and Debezium adds the zone.
        ColumnType::Timestamp if encoding == Encoding::Maxwell || text.ends_with('Z') => {
            json!(convert_time(&text, declared_type) + "Z")
        }
        ColumnType::Timestamp => return None,
        ColumnType::Binary(padded_length) => {
            let mut bytes = STANDARD.decode(&*text).ok()?;
            bytes.resize(bytes.len().max(*padded_length), 0);
            json!(STANDARD.encode(bytes))
        }
        _ => json!(text),
    };
    Some(value.to_string())
}

/// Gives a time the separator and the digits after the point that a query gives it.
fn convert_time(text: &str, declared_type: &str) -> String {
    let (whole, fraction) = split_fraction(text.trim_end_matches('Z'), declared_type);
    whole.replace(' ', "T") + &fraction
}

/// Gives a DECIMAL or a YEAR as many digits after the point as its type declares.
fn convert_decimal(
    text: &str,
    is_string: bool,
    declared_type: &str,
    encoding: Encoding,
) -> Option<String> {
    let mut sizes =
        declared_type.split(['(', ',', ')']).skip(1).map(|size| size.parse().unwrap_or(0));
    let precision: usize = sizes.next().unwrap_or(0);
    let scale = sizes.next().unwrap_or(0);
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = whole.strip_prefix('-').unwrap_or(whole);
    let is_plain = !digits.is_empty()
        && (digits == "0" || !digits.starts_with('0'))
        && digits.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());

    // Debezium sends a decimal as Base64, as text or as a double, depending on a setting.
    let may_be_base64 = is_string
        && encoding == Encoding::Debezium { lacks_schema: true }
        && STANDARD.decode(text).is_ok();
    let may_be_rounded =
        encoding != Encoding::Maxwell && precision > DOUBLE_DIGITS && fraction.len() != scale;
    let fits = fraction.trim_end_matches('0').len() <= scale;
    (is_plain && fits && !may_be_base64 && !may_be_rounded)
        .then(|| whole.to_owned() + &format_fraction(fraction, scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_converted_only_if_the_message_determines_it() {
        let with_schema = Encoding::Debezium { lacks_schema: false };
        let no_schema = Encoding::Debezium { lacks_schema: true };
        for (encoding, declared_type, sent, expected) in [
            (Encoding::Maxwell, "decimal(30,2)", "-12", Some("-12.00")),
            (Encoding::Maxwell, "decimal(8,1)", "1.25", None),
            (Encoding::Maxwell, "year", "2026", Some("2026")),
            (Encoding::Maxwell, "json", "null", None),
            (Encoding::Maxwell, "point", r#""POINT (1 1)""#, None),
            (with_schema, "decimal(8,0)", r#""1234""#, Some("1234")),
            (with_schema, "decimal(30,2)", "12.5", None),
            (
                with_schema,
                "datetime(3)",
                r#""2026-03-04T05:06:07.5""#,
                Some(r#""2026-03-04T05:06:07.500""#),
            ),
            (with_schema, "tinyint(1)", "true", None),
            (with_schema, "bigint", "-1", Some("-1")),
            (with_schema, "bigint unsigned", "-1", None),
            (no_schema, "decimal(8,0)", r#""1234""#, None),
            (no_schema, "decimal(8,2)", r#""12.50""#, Some("12.50")),
            (no_schema, "date", "20516", Some(r#""2026-03-04""#)),
            (no_schema, "datetime", "1772600767000", None),
            (no_schema, "datetime", "null", Some("null")),
        ] {
            let column = Column {
                column_type: ColumnType::parse(declared_type),
                declared_type: declared_type.into(),
                ..Column::untyped("v")
            };
            let converted = convert_value(sent, &column, encoding);
            assert_eq!(converted.as_deref(), expected, "{encoding:?} {declared_type} {sent}");
        }
    }
}
