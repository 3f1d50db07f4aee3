//! Tells what an SQL statement from the binlog or from a message does, and to which tables.
//!
//! This is not a full parser. When in doubt, it names too many tables, because an unneeded resync
//! is safe and a missed one is not.

use super::tokenizer::{can_be_identifier, tokenize, unquote};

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
    /// Creates, renames or alters tables in a way that may change their rows.
    ChangesSchema(Vec<String>),
    /// Changes rows, but is logged as a statement, so the changed rows are unknown.
    WritesRows(Vec<String>),
    /// Changes no row of any table that can be followed.
    Harmless,
}

/// The first words of those ALTER TABLE clauses that change no row.
const HARMLESS_ALTER_CLAUSES: [&str; 19] = [
    "ADD INDEX",
    "ADD KEY",
    "ADD UNIQUE",
    "ADD FULLTEXT",
    "ADD SPATIAL",
    "ADD CONSTRAINT",
    "ADD FOREIGN",
    "DROP INDEX",
    "DROP KEY",
    "DROP FOREIGN",
    "RENAME INDEX",
    "ALGORITHM",
    "LOCK",
    "COMMENT",
    "AUTO_INCREMENT",
    "ENGINE",
    "FORCE",
    "DISABLE KEYS",
    "ENABLE KEYS",
];

/// In a statement about tables, the keyword TABLE is among this many first words.
const MAX_LEADING_KEYWORDS: usize = 5;

/// Returns the effect of `sql`. `database` was the default database when the statement ran.
pub(crate) fn classify(sql: &str, database: &str) -> Statement {
    let tokens = tokenize(sql);
    let uppercase: Vec<_> = tokens.iter().map(|token| token.to_ascii_uppercase()).collect();
    let words: Vec<_> = uppercase.iter().map(String::as_str).collect();
    let start = statement_start(&words);
    Classifier { tokens: &tokens[start..], words: &words[start..], database }.classify()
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
        let after_table = self.index_after("TABLE").or_else(|| self.index_after("TABLES"));
        match (self.words, after_table) {
            (["BEGIN", ..], _) => Statement::Begin,
            (["COMMIT"], _) => Statement::Commit,
            (["ROLLBACK", rest @ ..], _) => {
                Statement::Rollback { is_to_savepoint: !rest.is_empty() }
            }
            (["XA", verb, ..], _) => {
                Statement::Xa { verb: (*verb).into(), id: self.tokens[2..].concat() }
            }
            (["INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "LOAD" | "WITH", ..], _) => {
                Statement::WritesRows(self.all_names(1))
            }
            ([_, "TEMPORARY", ..], _) => Statement::Harmless,
            // The keyword TABLE is optional after TRUNCATE.
            (["TRUNCATE", ..], start) => {
                Statement::RemovesAllRows(self.first_name(start.unwrap_or(1)))
            }
            (["DROP", "DATABASE" | "SCHEMA", .., _], _) => {
                let database = unquote(self.tokens[self.tokens.len() - 1]);
                Statement::RemovesAllRows(vec![format!("{database}.*")])
            }
            (["DROP", ..], Some(start)) => Statement::RemovesAllRows(self.all_names(start)),
            (["CREATE", ..], Some(start)) => Statement::ChangesSchema(self.first_name(start)),
            (["RENAME", ..], Some(start)) => Statement::ChangesSchema(self.all_names(start)),
            (["ALTER", ..], Some(start)) => self.classify_alter_table(start),
            _ => Statement::Harmless,
        }
    }

    /// Classifies an ALTER TABLE. `start` is the index after the keyword TABLE.
    fn classify_alter_table(&self, start: usize) -> Statement {
        let name_start = self.skip_if_exists(start);
        let has_database = self.words.get(name_start + 1) == Some(&".");
        let name_length = if has_database { 3 } else { 1 };
        let clauses = self.words.get(name_start + name_length..).unwrap_or_default();

        // With IGNORE, a new unique index deletes the rows that violate it.
        let may_delete_rows = self.words[..start].contains(&"IGNORE");
        if !may_delete_rows && are_all_harmless(clauses) {
            return Statement::Harmless;
        }
        let may_affect_other_table =
            clauses.iter().any(|word| ["RENAME", "EXCHANGE", "CONVERT"].contains(word));
        if may_affect_other_table {
            Statement::ChangesSchema(self.all_names(name_start))
        } else {
            Statement::ChangesSchema(self.first_name(name_start))
        }
    }

    /// Returns the index after `keyword`, if that is among the statement's first words.
    fn index_after(&self, keyword: &str) -> Option<usize> {
        let mut leading_words = self.words.iter().take(MAX_LEADING_KEYWORDS);
        leading_words.position(|&word| word == keyword).map(|index| index + 1)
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

/// Returns true if none of the comma-separated clauses of an ALTER TABLE changes a row.
fn are_all_harmless(words: &[&str]) -> bool {
    let mut clause_start = 0;
    let mut parenthesis_depth = 0;
    for (index, &word) in words.iter().enumerate() {
        match word {
            "(" => parenthesis_depth += 1,
            ")" => parenthesis_depth -= 1,
            "," if parenthesis_depth == 0 => {
                if !is_harmless_clause(&words[clause_start..index]) {
                    return false;
                }
                clause_start = index + 1;
            }
            _ => {}
        }
    }
    is_harmless_clause(&words[clause_start..])
}

fn is_harmless_clause(clause: &[&str]) -> bool {
    HARMLESS_ALTER_CLAUSES.iter().any(|prefix| {
        let prefix: Vec<_> = prefix.split(' ').collect();
        clause.starts_with(&prefix)
    })
}

#[cfg(test)]
mod tests {
    use super::{Statement::*, *};

    #[test]
    fn finds_the_tables_whose_rows_a_statement_may_change() {
        let names = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
        for (sql, expected) in [
            ("/* by a tool */ truncate `a``b`", RemovesAllRows(names(&["d.a`b"]))),
            (
                "DROP TABLE IF EXISTS a, e.b /* generated by server */",
                RemovesAllRows(names(&["d.a", "e.b"])),
            ),
            ("DROP /*!40005 TEMPORARY */ TABLE IF EXISTS a", Harmless),
            ("drop database if exists `e`", RemovesAllRows(names(&["e.*"]))),
            ("CREATE TABLE _a_new LIKE a", ChangesSchema(names(&["d._a_new"]))),
            ("ALTER TABLE e.a ADD INDEX i (x, y), ALGORITHM=INPLACE, COMMENT 'a, b'", Harmless),
            ("ALTER TABLE a ADD INDEX (x), ADD `key` INT", ChangesSchema(names(&["d.a"]))),
            (
                "SET STATEMENT x=1 FOR ALTER TABLE a DROP PARTITION p",
                ChangesSchema(names(&["d.a"])),
            ),
            ("RENAME TABLE _a_new TO a", ChangesSchema(names(&["d._a_new", "d.TO", "d.a"]))),
            ("DELETE FROM a -- 'b", WritesRows(names(&["d.FROM", "d.a"]))),
            ("ROLLBACK TO s", Rollback { is_to_savepoint: true }),
            ("ALTER IGNORE TABLE a ADD UNIQUE (x)", ChangesSchema(names(&["d.a"]))),
            ("XA COMMIT X'61',X'',1", Xa { verb: "COMMIT".into(), id: "X'61',X'',1".into() }),
        ] {
            assert_eq!(classify(sql, "d"), expected, "{sql}");
        }
    }
}
