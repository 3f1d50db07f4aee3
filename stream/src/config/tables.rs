//! The tables that a route follows.

use std::fmt;

use serde::Deserialize;
use snapsync_collector::KeyFields;
use wildmatch::WildMatch;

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
/// `*` matches any number of characters, and `?` matches exactly one.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TablePattern(WildMatch);

impl TablePattern {
    pub(crate) fn matches(&self, table: &str) -> bool {
        self.0.matches(table)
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
