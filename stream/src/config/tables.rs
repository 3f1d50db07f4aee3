//! The tables that a route follows.

use std::fmt;

use serde::Deserialize;
use snapsync_collector::KeyFields;
use snapsync_common::config::one_or_many;
use wildmatch::WildMatch;

/// The table that has the markers of SQL targets.
pub(crate) const MARKERS_TABLE: &str = "snapsync_targets";
/// The table in which a migration keeps its state row.
pub(crate) const MIGRATIONS_TABLE: &str = "snapsync_migrations";
/// The table in which a migration keeps the rows that were written on one side only.
pub(crate) const ONE_SIDED_TABLE: &str = "snapsync_one_sided_rows";
/// The tables that snapsync creates among the user's, in the database of a first shard.
const OWN_TABLES: [&str; 3] = [MARKERS_TABLE, MIGRATIONS_TABLE, ONE_SIDED_TABLE];

/// A table, or all tables that match a pattern, that a route follows.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "TableSection")]
pub(crate) struct TableConfig {
    pub(crate) table: TablePattern,
    /// The columns whose values form the key in the target.
    pub(crate) key: KeyFields,
    /// If this is not empty, an update that changes none of these columns is dropped.
    pub(crate) columns: Vec<String>,
    /// For a lookup table, the query that turns its keys into those of the documents.
    pub(crate) affects: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TableSection {
    pub(super) table: TablePattern,
    #[serde(default, deserialize_with = "one_or_many")]
    pub(super) exclude: Vec<String>,
    pub(super) key: KeyFields,
    #[serde(default)]
    pub(super) columns: Vec<String>,
    pub(super) affects: Option<String>,
}

impl TryFrom<TableSection> for TableConfig {
    type Error = String;

    fn try_from(section: TableSection) -> Result<Self, String> {
        let TableSection { mut table, exclude, key, columns, affects } = section;
        for text in exclude {
            // A name without a database stands for that table in every database.
            let full_text = if text.contains('.') { text } else { format!("*.{text}") };
            table.excluded.push(TablePattern::try_from(full_text)?.included);
        }
        let affects = affects.map(|query| with_keys_placeholder(query, "`affects`")).transpose()?;
        Ok(Self { table, key, columns, affects })
    }
}

/// Returns a user's query with `{keys}` in it. `IN (?)` is another way to write `IN ({keys})`.
pub(super) fn with_keys_placeholder(query: String, setting: &str) -> Result<String, String> {
    if query.contains("{keys}") {
        Ok(query)
    } else if query.contains("(?)") {
        Ok(query.replace("(?)", "({keys})"))
    } else {
        Err(format!("{setting} must say where the keys go: WHERE id IN ({{keys}})"))
    }
}

impl TableConfig {
    /// Describes the entry. The text is part of a route's identity, so it must not change.
    pub(super) fn identity(&self) -> String {
        let Self { table, key, columns, affects } = self;
        let mut text = format!("{table} {} {}", key.names().join(","), columns.join(","));
        for excluded in &table.excluded {
            text += &format!(" exclude {}", excluded.pattern());
        }
        if let Some(query) = affects {
            text += &format!(" affects {query}");
        }
        text
    }
}

/// A pattern of the form `DATABASE.TABLE`. Letter case is ignored.
///
/// `*` matches any number of characters, and `?` matches exactly one. One of snapsync's own tables
/// matches only if the pattern names it in full.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TablePattern {
    included: WildMatch,
    /// The patterns in `exclude`.
    excluded: Vec<WildMatch>,
}

impl TablePattern {
    pub(crate) fn matches(&self, table: &str) -> bool {
        if !self.included.matches(table) || self.excluded.iter().any(|other| other.matches(table)) {
            return false;
        }
        let (_, name) = table.rsplit_once('.').unwrap_or_default();
        !OWN_TABLES.contains(&name) || self.included.pattern().to_lowercase().ends_with(name)
    }

    /// Returns true if `table` matches without ignoring letter case.
    pub(crate) fn matches_exactly(&self, table: &str) -> bool {
        WildMatch::new(&self.included.pattern()).matches(table)
    }

    /// Returns true if the pattern has a wildcard.
    pub(crate) fn is_glob(&self) -> bool {
        self.included.pattern_chars().iter().any(|character| matches!(character, '*' | '?'))
    }

    /// Returns a lowercase pattern for SQL's LIKE. It matches the same tables, and possibly more.
    pub(crate) fn to_like_pattern(&self) -> String {
        self.to_string().replace(['*', '\\'], "%").replace('?', "_").to_lowercase()
    }
}

impl TryFrom<String> for TablePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (database, table) = text.split_once('.').unwrap_or_default();
        if database.is_empty() || table.is_empty() {
            return Err(format!(
                "{text:?} must be DATABASE.TABLE, like \"shop.product\" or \"shop.product_*\""
            ));
        }
        if text.contains('\\') {
            return Err(format!(
                "{text:?} is a regular expression: write a glob, like \"shop.product_*\""
            ));
        }
        Ok(Self { included: WildMatch::new_case_insensitive(&text), excluded: Vec::new() })
    }
}

/// Writes the pattern. The text is part of a route's identity, so it must not change.
impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.included.pattern())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_leaves_out_the_tables_that_snapsync_creates() {
        let matches = |pattern: &str, table: &str| {
            TablePattern::try_from(pattern.to_owned()).unwrap().matches(table)
        };
        for name in OWN_TABLES {
            let table = format!("shop.{name}");
            assert!(!matches("shop.*", &table) && !matches("*.s*", &table));
            assert!(matches(&table, &table) && matches(&format!("*.{name}"), &table));
        }
        assert!(matches("shop.*", "shop.snapsync_test"));
    }
}
