//! Tells what an SQL statement from the binlog or from a message does, and to which tables.
//!
//! This is not a full parser. When in doubt, it names too many tables, because an unneeded resync
//! is safe and a missed one is not. A statement is harmless only if a rule here says so.

mod alter;

pub(crate) use self::alter::{ColumnChange, ColumnPlace};
use super::tokenizer::{Dialect, can_be_identifier, tokenize, unquote};

/// The effect of a statement. Tables are named as `DATABASE.TABLE`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    Begin,
    Commit,
    /// The server logs a rollback only if it could not undo some change, and does not say which.
    Rollback {
        is_to_savepoint: bool,
    },
    /// A statement such as `XA COMMIT id`. The verb is in upper case.
    Xa {
        verb: String,
        id: String,
    },
    /// Truncates or drops tables. `DATABASE.*` stands for all tables of a dropped database.
    RemovesAllRows(Vec<String>),
    /// Creates a table that has no rows, unless it exists.
    CreatesEmptyTable(String),
    /// Adds, drops or redefines columns, and changes the values of no other column.
    ChangesColumns {
        table: String,
        changes: Vec<ColumnChange>,
    },
    /// Creates, renames or alters tables in a way that may change their rows.
    ChangesSchema(Vec<String>),
    /// May change rows of the tables that it names. Through triggers, views and stored functions,
    /// it may also change any other table. A statement that is not understood counts as this.
    WritesRows(Vec<String>),
    /// Changes no row of any table that can be followed.
    Harmless,
}

/// The table options with which a new table shows rows that are stored elsewhere.
const FOREIGN_ROWS_OPTIONS: [&str; 4] = ["UNION", "CONNECTION", "CONNECT", "SPIDER"];

/// The first words of the statements that change no row.
const HARMLESS_STATEMENTS: [&str; 10] = [
    "FLUSH",
    "GRANT",
    "INSTALL",
    "OPTIMIZE",
    "RELEASE",
    "REVOKE",
    "SAVEPOINT",
    "SET",
    "UNINSTALL",
    "USE",
];

/// The kinds of object that can be created, altered, renamed and dropped without changing a row.
const HARMLESS_OBJECTS: [&str; 16] = [
    "EVENT",
    "FUNCTION",
    "INDEX",
    "INSTANCE",
    "LOGFILE",
    "PACKAGE",
    "PROCEDURE",
    "REFERENCE",
    "RESOURCE",
    "ROLE",
    "SEQUENCE",
    "SERVER",
    "TABLESPACE",
    "TRIGGER",
    "USER",
    "VIEW",
];

/// Returns the effect of `sql`. `database` was the default database when the statement ran.
pub(crate) fn classify(sql: &str, database: &str) -> Statement {
    let readings = Dialect::candidates(sql).into_iter();
    let effects = readings.map(|dialect| classify_tokens(&tokenize(sql, dialect), database));
    effects.reduce(Statement::or).unwrap_or(Statement::Harmless)
}

fn classify_tokens(tokens: &[&str], database: &str) -> Statement {
    let uppercase: Vec<_> = tokens.iter().map(|token| token.to_ascii_uppercase()).collect();
    let words: Vec<_> = uppercase.iter().map(String::as_str).collect();
    let start = statement_start(&words);
    Classifier { tokens: &tokens[start..], words: &words[start..], database }.classify()
}

impl Statement {
    /// Returns an effect that covers two possible readings of one statement.
    pub(crate) fn or(self, other: Self) -> Self {
        use Statement::{ChangesSchema, Harmless, RemovesAllRows, WritesRows};
        let union = |mut names: Vec<String>, more: Vec<String>| {
            names.extend(more);
            names.sort_unstable();
            names.dedup();
            names
        };
        if self == other {
            return self;
        }
        match (self.without_details(), other.without_details()) {
            (Harmless, effect) | (effect, Harmless) => effect,
            (
                ChangesSchema(first) | RemovesAllRows(first),
                ChangesSchema(second) | RemovesAllRows(second),
            ) => ChangesSchema(union(first, second)),
            (
                ChangesSchema(first) | RemovesAllRows(first) | WritesRows(first),
                ChangesSchema(second) | RemovesAllRows(second) | WritesRows(second),
            ) => WritesRows(union(first, second)),
            (first, _) => first,
        }
    }

    /// Returns an effect that only names the table, for when the details are in doubt.
    fn without_details(self) -> Self {
        match self {
            Self::CreatesEmptyTable(table) | Self::ChangesColumns { table, .. } => {
                Self::ChangesSchema(vec![table])
            }
            other => other,
        }
    }
}

/// Returns the index after MariaDB's `SET STATEMENT … FOR`, which may precede any statement.
fn statement_start(words: &[&str]) -> usize {
    if !words.starts_with(&["SET", "STATEMENT"]) {
        return 0;
    }
    words.iter().position(|&word| word == "FOR").map_or(0, |index| index + 1)
}

/// Finds the effect of one statement from its tokens.
struct Classifier<'a> {
    /// The tokens as they are written. Names are taken from these.
    tokens: &'a [&'a str],
    /// The same tokens in upper case. Keywords are compared with these.
    words: &'a [&'a str],
    /// The database of a table whose name does not include one.
    database: &'a str,
}

impl Classifier<'_> {
    fn classify(&self) -> Statement {
        match self.words {
            [] => Statement::Harmless,
            ["BEGIN", ..] => Statement::Begin,
            ["COMMIT"] => Statement::Commit,
            ["ROLLBACK", rest @ ..] => Statement::Rollback { is_to_savepoint: !rest.is_empty() },
            ["XA", verb, ..] => {
                Statement::Xa { verb: (*verb).into(), id: self.tokens[2..].concat() }
            }
            ["TRUNCATE", "TABLE", ..] => Statement::RemovesAllRows(self.first_name(2)),
            ["TRUNCATE", ..] => Statement::RemovesAllRows(self.first_name(1)),
            // A repair removes the rows that it cannot save.
            ["REPAIR", ..] => Statement::ChangesSchema(self.all_names(1)),
            ["CREATE" | "ALTER" | "RENAME" | "DROP", ..] => self.classify_definition(),
            // On MariaDB, ANALYZE can also precede a write, which it then runs.
            ["ANALYZE", "TABLE" | "TABLES", ..] => Statement::Harmless,
            [first, ..] if HARMLESS_STATEMENTS.contains(first) => Statement::Harmless,
            _ if self.writes_one_system_table() => Statement::Harmless,
            _ => Statement::WritesRows(self.all_names(1)),
        }
    }

    /// Classifies a CREATE, ALTER, RENAME or DROP.
    fn classify_definition(&self) -> Statement {
        let is_object = |word: &&str| {
            matches!(*word, "TABLE" | "TABLES" | "DATABASE" | "SCHEMA")
                || HARMLESS_OBJECTS.contains(word)
        };
        let Some(object_index) = self.words.iter().position(is_object) else {
            return Statement::WritesRows(self.all_names(1));
        };
        let start = object_index + 1;
        match (&self.words[..object_index], self.words[object_index]) {
            (["DROP"] | ["CREATE", "OR", "REPLACE"], "DATABASE" | "SCHEMA") => {
                let database = self.tokens.get(self.skip_if_exists(start));
                let all_tables = database.map(|database| format!("{}.*", unquote(database)));
                Statement::RemovesAllRows(Vec::from_iter(all_tables))
            }
            (_, object) if !matches!(object, "TABLE" | "TABLES") => Statement::Harmless,
            // The query that fills the new table may call a stored function.
            (["CREATE", ..], _) if self.words.contains(&"SELECT") => {
                Statement::WritesRows(self.all_names(start))
            }
            ([.., "TEMPORARY"], _) => Statement::Harmless,
            (["CREATE"], _)
                if !self.words.iter().any(|word| FOREIGN_ROWS_OPTIONS.contains(word)) =>
            {
                self.first_name(start)
                    .pop()
                    .map_or(Statement::Harmless, Statement::CreatesEmptyTable)
            }
            (["CREATE", ..], _) => Statement::ChangesSchema(self.first_name(start)),
            (["DROP", ..], _) => Statement::RemovesAllRows(self.all_names(start)),
            (["ALTER", ..], _) => self.classify_alter_table(start),
            _ => Statement::ChangesSchema(self.all_names(start)),
        }
    }

    /// Returns true for a write to one table of the database `mysql`, which can have no triggers.
    ///
    /// Managed services log their heartbeats as such statements.
    fn writes_one_system_table(&self) -> bool {
        let start = match self.words {
            ["INSERT" | "REPLACE", "INTO", ..] | ["DELETE", "FROM", ..] => 2,
            ["UPDATE", ..] => 1,
            _ => return false,
        };
        let after_name = self.words.get(start + self.name_length(start));
        after_name.is_none_or(|word| matches!(*word, "(" | "VALUES" | "SET" | "WHERE"))
            && self.first_name(start).iter().any(|name| name.starts_with("mysql."))
    }

    /// Classifies an ALTER TABLE. `start` is the index after the keyword TABLE.
    fn classify_alter_table(&self, start: usize) -> Statement {
        let name_start = self.skip_if_exists(start);
        let name_length = self.name_length(name_start);
        let clauses = self.words.get(name_start + name_length..).unwrap_or_default();
        let tokens = self.tokens.get(name_start + name_length..).unwrap_or_default();

        // With IGNORE, a new unique index deletes the rows that violate it.
        let may_delete_rows = self.words[..start].contains(&"IGNORE");
        if !may_delete_rows
            && let Some(changes) = alter::column_changes(tokens, clauses)
            && let Some(table) = self.first_name(name_start).pop()
        {
            if changes.is_empty() {
                return Statement::Harmless;
            }
            return Statement::ChangesColumns { table, changes };
        }
        let may_affect_other_table =
            clauses.iter().any(|word| ["RENAME", "EXCHANGE", "CONVERT"].contains(word));
        if may_affect_other_table {
            Statement::ChangesSchema(self.all_names(name_start))
        } else {
            Statement::ChangesSchema(self.first_name(name_start))
        }
    }

    /// Returns how many tokens the table name at `start` has.
    fn name_length(&self, start: usize) -> usize {
        let has_database = self.words.get(start + 1) == Some(&".");
        if has_database { 3 } else { 1 }
    }

    /// Returns the index after any `IF EXISTS` or `IF NOT EXISTS` that begins at `start`.
    fn skip_if_exists(&self, start: usize) -> usize {
        let is_skipped = |word: &&&str| matches!(**word, "IF" | "NOT" | "EXISTS");
        start + self.words[start..].iter().take_while(is_skipped).count()
    }

    /// Returns every word from `start` onwards that could name a table, even if it is a keyword.
    fn all_names(&self, start: usize) -> Vec<String> {
        let mut names = Vec::new();
        let mut remaining = &self.tokens[self.skip_if_exists(start)..];
        loop {
            match remaining {
                [database, ".", table, rest @ ..] => {
                    names.push(format!("{}.{}", unquote(database), unquote(table)));
                    remaining = rest;
                }
                [token, rest @ ..] => {
                    if can_be_identifier(token) {
                        names.push(format!("{}.{}", self.database, unquote(token)));
                    }
                    remaining = rest;
                }
                [] => return names,
            }
        }
    }

    /// Returns a list that has only the first table name from `start` onwards.
    fn first_name(&self, start: usize) -> Vec<String> {
        let mut names = self.all_names(start);
        names.truncate(1);
        names
    }
}

#[cfg(test)]
mod tests;
