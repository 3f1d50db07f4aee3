//! Parses MySQL's column types, and converts values to statement parameters of those types.

use base64::{Engine, engine::general_purpose::STANDARD};
use mysql_async::Value;

use crate::model::{Column, ColumnType, JSON_NULL, json_to_text};

impl ColumnType {
    /// Parses a type as it is written in CREATE TABLE, in any letter case.
    pub(crate) fn parse(declared_type: &str) -> Self {
        let name_length = declared_type.find(['(', ' ']).unwrap_or(declared_type.len());
        let (name, options) = declared_type.split_at(name_length);
        match name.to_ascii_lowercase().as_str() {
            "tinyint" | "smallint" | "mediumint" | "int" | "integer" | "bigint" | "serial"
            | "bool" | "boolean" => {
                Self::Integer { is_unsigned: options.to_ascii_lowercase().contains("unsigned") }
            }
            "decimal" | "numeric" | "fixed" | "float" | "double" | "real" | "year" => Self::Number,
            "bit" => Self::Bits,
            "binary" => Self::Binary(options.trim_matches(['(', ')']).parse().unwrap_or(0)),
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "vector"
            | "geometry" | "point" | "linestring" | "polygon" | "multipoint"
            | "multilinestring" | "multipolygon" | "geomcollection" | "geometrycollection" => {
                Self::Binary(0)
            }
            "json" => Self::Json,
            "enum" => Self::Enum(parse_members(options)),
            "set" => Self::Set(parse_members(options)),
            "date" => Self::Date,
            "datetime" => Self::DateTime,
            "timestamp" => Self::Timestamp,
            "time" => Self::Time,
            "uuid" => Self::Uuid,
            "inet4" => Self::Inet4,
            "inet6" => Self::Inet6,
            _ => Self::Text,
        }
    }

    /// Converts a value, in the form that it has in a row's JSON, to a statement parameter.
    ///
    /// Returns `None` if `text` cannot be a value of this type.
    fn to_param(&self, text: &str) -> Option<Value> {
        match self {
            Self::Integer { .. } | Self::Bits => parse_integer(text),
            // A YEAR column would read the string "0" as the year 2000.
            Self::Number if text == "0" => Some(Value::Int(0)),
            Self::Binary(_) => STANDARD.decode(text).ok().map(Value::Bytes),
            Self::DateTime | Self::Timestamp => {
                // PostgreSQL writes UTC as an offset.
                let utc_time = text.trim_end_matches('Z').trim_end_matches("+00:00");
                Some(utc_time.replacen('T', " ", 1).into())
            }
            _ => Some(text.into()),
        }
    }
}

impl Column {
    /// Returns the placeholder for a parameter that is compared with this column.
    pub(super) fn placeholder(&self) -> String {
        match self.decimal_scale() {
            // A DECIMAL is sent as a string, and a server would compare the two as doubles.
            Some(scale) => format!("CAST(? AS DECIMAL(65, {scale}))"),
            None => "?".into(),
        }
    }

    /// Converts a part of a key to a parameter. Returns `None` if this column cannot have it.
    pub(super) fn key_to_param(&self, text: &str) -> Option<Value> {
        // A server would read any text that is no number as zero.
        if self.column_type == ColumnType::Number && !text.parse().is_ok_and(f64::is_finite) {
            return None;
        }
        self.column_type.to_param(text)
    }

    /// Returns the number of digits after the point, if this is a DECIMAL column.
    fn decimal_scale(&self) -> Option<&str> {
        let (size, _) = self.declared_type.strip_prefix("decimal(")?.split_once(')')?;
        Some(size.split_once(',').map_or("0", |(_, scale)| scale))
    }

    /// Returns the statement parameter that stores `json` in this column.
    pub(crate) fn json_to_param(&self, json: &str) -> Result<Value, String> {
        match (json_to_text(json), &self.column_type) {
            _ if json == JSON_NULL => Ok("null".into()),
            (None, _) if self.is_nullable => Ok(Value::NULL),
            // In a JSON column that is NOT NULL, `null` is stored as the JSON value null.
            (_, ColumnType::Json) => Ok(json.into()),
            (None, _) => Ok(Value::NULL),
            (Some(text), column_type) => column_type.to_param(&text).ok_or_else(|| {
                format!("the value of {:?} is no {}", self.name, self.declared_type)
            }),
        }
    }
}

fn parse_integer(text: &str) -> Option<Value> {
    match text {
        "true" => Some(Value::Int(1)),
        "false" => Some(Value::Int(0)),
        _ => match text.parse() {
            Ok(signed) => Some(Value::Int(signed)),
            Err(_) => text.parse().ok().map(Value::UInt),
        },
    }
}

/// Parses the members of an ENUM or SET from a list such as `('a','it''s')`.
fn parse_members(list: &str) -> Vec<String> {
    let mut members = Vec::new();
    let mut chars = list.chars().peekable();
    while let Some(outside_quotes) = chars.next() {
        if outside_quotes != '\'' {
            continue;
        }
        let mut member = String::new();
        while let Some(character) = chars.next() {
            match character {
                // Two quotes stand for one quote. A single quote ends the member.
                '\'' => match chars.next_if_eq(&'\'') {
                    Some(quote) => member.push(quote),
                    None => break,
                },
                '\\' => member.push(unescape(chars.next())),
                _ => member.push(character),
            }
        }
        members.push(member);
    }
    members
}

/// Returns the character that a backslash and the character after it stand for.
fn unescape(after_backslash: Option<char>) -> char {
    match after_backslash {
        Some('n') => '\n',
        Some('r') => '\r',
        Some('0') => '\0',
        Some(other) => other,
        None => '\\',
    }
}

/// Returns the text that a query shows for an ENUM or SET value that is stored as `number`.
///
/// An ENUM stores the position of its member, starting at 1, and 0 for the empty string. A SET
/// stores one bit for each member. Returns `None` if `number` refers to a member that does not
/// exist.
pub(crate) fn member_labels(column_type: &ColumnType, number: u64) -> Option<String> {
    match column_type {
        ColumnType::Enum(_) if number == 0 => Some(String::new()),
        ColumnType::Enum(members) => members.get(number as usize - 1).cloned(),
        ColumnType::Set(members) => {
            let unknown_bits = number.checked_shr(members.len() as u32).unwrap_or(0);
            if unknown_bits != 0 {
                return None;
            }
            let selected = members.iter().enumerate().filter(|(bit, _)| number >> bit & 1 == 1);
            let labels: Vec<_> = selected.map(|(_, member)| member.as_str()).collect();
            Some(labels.join(","))
        }
        _ => None,
    }
}
