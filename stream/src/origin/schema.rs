//! Tables and their columns, as `information_schema` describes them now.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use mysql_async::{Value, prelude::Queryable};
use xxhash_rust::xxh3::Xxh3;

use super::Database;
use crate::{
    config::TablePattern,
    error::Result,
    row::{Header, text},
};

#[derive(Debug, PartialEq)]
pub(crate) struct Table {
    /// `DATABASE.TABLE`.
    pub(crate) name: Arc<str>,
    /// The same, for a statement.
    pub(crate) quoted: String,
    pub(crate) columns: Vec<Column>,
    pub(crate) header: Arc<Header>,
    pub(crate) indexes: BTreeMap<String, Index>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Index {
    pub(crate) columns: Vec<String>,
    pub(crate) is_unique: bool,
    /// MariaDB keeps such an index in a hidden column, which the binlog shows.
    pub(crate) is_hashed: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Column {
    pub(crate) name: String,
    pub(crate) kind: Kind,
    /// As in CREATE TABLE: `decimal(10,2) unsigned`.
    pub(crate) declared: String,
    pub(crate) charset: Option<String>,
    pub(crate) is_generated: bool,
    pub(crate) is_nullable: bool,
}

/// What sets a column's values apart from those of another type.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Integer {
        is_unsigned: bool,
    },
    /// DECIMAL, FLOAT, DOUBLE and YEAR.
    Number,
    Bits,
    Text,
    /// Bytes, padded with zeros to this length.
    Binary(usize),
    Json,
    Enum(Vec<String>),
    Set(Vec<String>),
    Date,
    DateTime,
    Timestamp,
    Time,
    /// The types of MariaDB that are stored as bytes and shown as text.
    Uuid,
    Inet4,
    Inet6,
}

impl Kind {
    /// The kind of a type as it is `declared`, in any letter case.
    pub(crate) fn of(declared: &str) -> Self {
        let (name, rest) = declared.split_at(declared.find(['(', ' ']).unwrap_or(declared.len()));
        match &*name.to_ascii_lowercase() {
            "tinyint" | "smallint" | "mediumint" | "int" | "integer" | "bigint" | "serial"
            | "bool" | "boolean" => {
                Self::Integer { is_unsigned: rest.to_ascii_lowercase().contains("unsigned") }
            }
            "decimal" | "numeric" | "fixed" | "float" | "double" | "real" | "year" => Self::Number,
            "bit" => Self::Bits,
            "binary" => Self::Binary(rest.trim_matches(['(', ')']).parse().unwrap_or(0)),
            "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "vector"
            | "geometry" | "point" | "linestring" | "polygon" | "multipoint"
            | "multilinestring" | "multipolygon" | "geomcollection" | "geometrycollection" => {
                Self::Binary(0)
            }
            "json" => Self::Json,
            "enum" => Self::Enum(members(rest)),
            "set" => Self::Set(members(rest)),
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

    /// The parameter for a value that a row shows as `text`; `None` if no value of this kind is.
    pub(crate) fn param(&self, text: &str) -> Option<Value> {
        Some(match self {
            Self::Integer { .. } | Self::Bits => match text {
                "true" | "false" => Value::Int((text == "true").into()),
                _ => text.parse().map(Value::Int).or(text.parse().map(Value::UInt)).ok()?,
            },
            // As a string, "0" would be the year 2000.
            Self::Number if text == "0" => Value::Int(0),
            Self::Binary(_) => Value::Bytes(STANDARD.decode(text).ok()?),
            Self::DateTime | Self::Timestamp => {
                text.trim_end_matches('Z').replacen('T', " ", 1).into()
            }
            _ => text.into(),
        })
    }
}

impl Column {
    /// A column of which nothing is known but its name.
    pub(crate) fn text(name: &str) -> Self {
        let (name, declared) = (name.into(), "text".into());
        Self {
            name,
            kind: Kind::Text,
            declared,
            charset: None,
            is_generated: false,
            is_nullable: true,
        }
    }

    /// The parameter that stores `json` in this column.
    pub(crate) fn value(&self, json: &str) -> Result<Value, String> {
        match (text(json), &self.kind) {
            (None, _) if self.is_nullable => Ok(Value::NULL),
            (_, Kind::Json) => Ok(json.into()),
            (None, _) => Ok(Value::NULL),
            (Some(text), kind) => kind
                .param(&text)
                .ok_or_else(|| format!("the value of {:?} is no {}", self.name, self.declared)),
        }
    }
}

/// The members in `('a','it''s')`.
fn members(list: &str) -> Vec<String> {
    let (mut members, mut letters) = (Vec::new(), list.chars().peekable());
    while letters.any(|letter| letter == '\'') {
        let mut member = String::new();
        while let Some(letter) = letters.next() {
            member.push(match letter {
                '\'' if letters.next_if_eq(&'\'').is_none() => break,
                '\\' => match letters.next() {
                    Some('n') => '\n',
                    Some('r') => '\r',
                    Some('0') => '\0',
                    other => other.unwrap_or('\\'),
                },
                _ => letter,
            });
        }
        members.push(member);
    }
    members
}

/// What a query shows for an ENUM with this number, or a SET with these bits.
pub(crate) fn labels(kind: &Kind, number: u64) -> Option<String> {
    match kind {
        Kind::Enum(_) if number == 0 => Some(String::new()),
        Kind::Enum(members) => members.get(number as usize - 1).cloned(),
        Kind::Set(members) if number.checked_shr(members.len() as u32).unwrap_or(0) == 0 => {
            let chosen = members.iter().enumerate().filter(|(bit, _)| number >> bit & 1 == 1);
            Some(chosen.map(|(_, member)| member.as_str()).collect::<Vec<_>>().join(","))
        }
        _ => None,
    }
}

impl Table {
    pub(crate) fn column(&self, name: &str) -> Result<&Column> {
        let found = self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| crate::Error::Setup(format!("{} has no column {name:?}", self.name)))
    }

    /// The indexes that start with `columns`, in any order.
    pub(crate) fn indexes_on(&self, columns: &[String]) -> impl Iterator<Item = &Index> {
        let is_among =
            |name: &String| columns.iter().any(|column| column.eq_ignore_ascii_case(name));
        self.indexes
            .values()
            .filter(move |index| index.columns.iter().take(columns.len()).all(is_among))
    }

    pub(crate) fn is_unique(&self, columns: &[String]) -> bool {
        self.indexes_on(columns)
            .any(|index| index.is_unique && index.columns.len() <= columns.len())
    }
}

impl Database {
    /// The tables that any of `patterns` match, by name.
    pub(crate) async fn tables<'a>(
        &self,
        patterns: impl IntoIterator<Item = &'a TablePattern>,
    ) -> Result<Vec<Arc<Table>>> {
        const LIST: &str = "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES \
            WHERE TABLE_TYPE = 'BASE TABLE' AND LOWER(CONCAT(TABLE_SCHEMA, '.', TABLE_NAME)) LIKE ? \
            AND TABLE_SCHEMA NOT IN ('mysql', 'sys', 'performance_schema')";
        let (patterns, mut tables): (Vec<_>, _) = (patterns.into_iter().collect(), BTreeMap::new());
        for pattern in patterns {
            let list = async { Ok(self.borrow().await?.exec(LIST, (pattern.like(),)).await?) };
            let names: Vec<(String, String)> = self.within(list).await?;
            for (database, table) in names {
                let name = format!("{database}.{table}");
                if pattern.matches(&name) && !tables.contains_key(&name) {
                    tables.extend(self.table(&database, &table).await?.map(|table| (name, table)));
                }
            }
        }
        Ok(tables.into_values().collect())
    }

    /// One table, if it exists.
    pub(crate) async fn table(&self, database: &str, table: &str) -> Result<Option<Arc<Table>>> {
        const COLUMNS: &str = "SELECT COLUMN_NAME, COLUMN_TYPE, CHARACTER_SET_NAME, EXTRA, IS_NULLABLE \
            FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION";
        const INDEXES: &str = "SELECT INDEX_NAME, COLUMN_NAME, NON_UNIQUE = 0, INDEX_TYPE = 'HASH' \
            FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY SEQ_IN_INDEX";
        self.within(async {
            let (mut connection, mut indexes) = (self.borrow().await?, BTreeMap::<_, Index>::new());
            let column =
                |(name, declared, charset, extra, nullable): (_, String, _, String, String)| {
                    Column {
                        name,
                        kind: Kind::of(&declared),
                        declared,
                        charset,
                        is_generated: extra.contains("VIRTUAL") || extra.contains("STORED"),
                        is_nullable: nullable == "YES",
                    }
                };
            let columns = connection.exec_map(COLUMNS, (database, table), column).await?;
            let parts: Vec<(String, Option<String>, bool, bool)> =
                connection.exec(INDEXES, (database, table)).await?;
            for (name, column, is_unique, is_hashed) in parts {
                let index = indexes.entry(name).or_default();
                (index.is_unique, index.is_hashed) = (is_unique, is_hashed);
                index.columns.push(column.unwrap_or_default());
            }
            let header = Header::new(columns.iter().map(|column| &column.name));
            let (name, quoted) = (
                format!("{database}.{table}").into(),
                format!("{}.{}", quote(database), quote(table)),
            );
            Ok((!columns.is_empty())
                .then(|| Arc::new(Table { name, quoted, columns, header, indexes })))
        })
        .await
    }
}

/// A hash of what is needed to read the rows of `tables` from a binlog. Checkpoints store it.
pub(crate) fn fingerprint<'a>(tables: impl Iterator<Item = &'a Arc<Table>>) -> String {
    let mut hash = Xxh3::new();
    for table in tables {
        for Column { name, declared, charset, .. } in &table.columns {
            hash.update(
                format!("{} {name} {declared} {}\n", table.name, charset.as_deref().unwrap_or(""))
                    .as_bytes(),
            );
        }
    }
    format!("{:016x}", hash.digest())
}

/// A name, for a statement.
pub(crate) fn quote(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}
