use std::fmt;

use serde::Deserialize;
use snapsync_collector::KeyFields;
use wildmatch::WildMatch;

/// Tables that a route follows, and how their rows lead to its keys.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct TableConfig {
    pub(crate) table: TablePattern,
    pub(crate) key: KeyFields,
    /// If there are any, an update that changes none of them is dropped.
    #[serde(default)]
    pub(crate) columns: Vec<String>,
}

/// `DATABASE.TABLE`, where `*` and `?` stand for any characters and any one. Letter case is ignored.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct TablePattern(WildMatch);

impl TablePattern {
    pub(crate) fn matches(&self, table: &str) -> bool {
        self.0.matches(table)
    }

    pub(crate) fn is_glob(&self) -> bool {
        self.0.pattern_chars().iter().any(|letter| matches!(letter, '*' | '?'))
    }

    /// A pattern for SQL's LIKE that matches at least as much.
    pub(crate) fn like(&self) -> String {
        self.to_string().replace(['*', '\\'], "%").replace('?', "_").to_lowercase()
    }
}

impl TryFrom<String> for TablePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_once('.') {
            Some((database, table)) if !database.is_empty() && !table.is_empty() => {
                if text.contains('\\') {
                    return Err(format!(
                        "{text:?} is a regular expression: write a glob, like \"shop.product_*\""
                    ));
                }
                Ok(Self(WildMatch::new_case_insensitive(&text)))
            }
            _ => Err(format!(
                "{text:?} must be DATABASE.TABLE, like \"shop.product\" or \"shop.product_*\""
            )),
        }
    }
}

impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.pattern())
    }
}
