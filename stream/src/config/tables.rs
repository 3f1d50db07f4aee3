//! The tables that a route follows.

use std::fmt;

use serde::Deserialize;
use snapsync_collector::KeyFields;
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
#[serde(deny_unknown_fields)]
pub(crate) struct TableConfig {
    pub(crate) table: TablePattern,
    /// The columns whose values form the key in the target.
    pub(crate) key: KeyFields,
    /// If this is not empty, an update that changes none of these columns is dropped.
    #[serde(default)]
    pub(crate) columns: Vec<String>,
}

/// A pattern of the form `DATABASE.TABLE`. Letter case is ignored.
///
/// `*` matches any number of characters, and `?` matches exactly one. One of snapsync's own tables
/// matches only if the pattern names it in full.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TablePattern(WildMatch);

impl TablePattern {
    pub(crate) fn matches(&self, table: &str) -> bool {
        if !self.0.matches(table) {
            return false;
        }
        let (_, name) = table.rsplit_once('.').unwrap_or_default();
        !OWN_TABLES.contains(&name) || self.0.pattern().to_lowercase().ends_with(name)
    }

    /// Returns true if `table` matches without ignoring letter case.
    pub(crate) fn matches_exactly(&self, table: &str) -> bool {
        WildMatch::new(&self.0.pattern()).matches(table)
    }

    /// Returns true if the pattern has a wildcard.
    pub(crate) fn is_glob(&self) -> bool {
        self.0.pattern_chars().iter().any(|character| matches!(character, '*' | '?'))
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
        Ok(Self(WildMatch::new_case_insensitive(&text)))
    }
}

/// Writes the pattern. The text is part of a route's identity, so it must not change.
impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.pattern())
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
