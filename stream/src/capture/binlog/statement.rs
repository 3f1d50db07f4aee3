//! What a statement in the binlog does, and to which tables. In doubt, it names too many.

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    Begin,
    Commit,
    /// It is logged only if something could not be undone, and does not say what.
    Rollback {
        is_whole: bool,
    },
    /// `XA` and one of its verbs, with the transaction's id.
    Xa(String, String),
    Empties(Vec<String>),
    /// Creates, renames or alters tables in a way that may change their rows.
    Reshapes(Vec<String>),
    /// Changes rows without saying how.
    Writes(Vec<String>),
    Harmless,
}

/// The starts of the clauses of an ALTER TABLE that leave every row as it is.
const HARMLESS: [&str; 19] = [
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

/// `database` is the one that was in use.
pub(crate) fn classify(sql: &str, database: &str) -> Statement {
    let tokens = tokens(sql);
    let words: Vec<_> = tokens.iter().map(|token| token.to_ascii_uppercase()).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    // MariaDB's `SET STATEMENT … FOR` may stand before any statement.
    let start = words
        .iter()
        .position(|&word| word == "FOR")
        .filter(|_| words.starts_with(&["SET", "STATEMENT"]));
    let start = start.map_or(0, |at| at + 1);
    let (tokens, words) = (&tokens[start..], &words[start..]);
    let after = |word: &str| words.iter().take(5).position(|&found| found == word).map(|at| at + 1);
    let past_guard = |at: usize| {
        at + words[at..].iter().take_while(|word| ["IF", "NOT", "EXISTS"].contains(word)).count()
    };
    let names_from = |at: usize| names(&tokens[past_guard(at)..], database);
    let first_from = |at: usize| names_from(at).into_iter().take(1).collect();

    match (words, after("TABLE").or(after("TABLES"))) {
        (["BEGIN", ..], _) => Statement::Begin,
        (["COMMIT"], _) => Statement::Commit,
        (["ROLLBACK", to @ ..], _) => Statement::Rollback { is_whole: to.is_empty() },
        (["XA", verb, ..], _) => Statement::Xa((*verb).into(), tokens[2..].concat()),
        (["INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "LOAD" | "WITH", ..], _) => {
            Statement::Writes(names_from(1))
        }
        ([_, "TEMPORARY", ..], _) => Statement::Harmless,
        (["TRUNCATE", ..], table) => Statement::Empties(first_from(table.unwrap_or(1))),
        (["DROP", "DATABASE" | "SCHEMA", .., _], _) => {
            Statement::Empties(vec![format!("{}.*", unquoted(tokens[tokens.len() - 1]))])
        }
        (["DROP", ..], Some(at)) => Statement::Empties(names_from(at)),
        (["CREATE", ..], Some(at)) => Statement::Reshapes(first_from(at)),
        (["RENAME", ..], Some(at)) => Statement::Reshapes(names_from(at)),
        (["ALTER", ..], Some(at)) => {
            // With IGNORE, a new unique index deletes rows.
            let (is_lossy, at) = (words[..at].contains(&"IGNORE"), past_guard(at));
            let clauses = words
                .get(at + if words.get(at + 1) == Some(&".") { 3 } else { 1 }..)
                .unwrap_or_default();
            let moves_rows =
                clauses.iter().any(|word| ["RENAME", "EXCHANGE", "CONVERT"].contains(word));
            match (is_harmless(clauses) && !is_lossy, moves_rows) {
                (true, _) => Statement::Harmless,
                (false, true) => Statement::Reshapes(names_from(at)),
                (false, false) => Statement::Reshapes(first_from(at)),
            }
        }
        _ => Statement::Harmless,
    }
}

fn is_harmless(clauses: &[&str]) -> bool {
    let mut depth = 0;
    let mut clauses = clauses.split(|&word| {
        depth += i32::from(word == "(") - i32::from(word == ")");
        word == "," && depth == 0
    });
    let starts =
        |clause: &[&str], start: &str| clause.starts_with(&start.split(' ').collect::<Vec<_>>());
    clauses.all(|clause| HARMLESS.iter().any(|start| starts(clause, start)))
}

/// Every word that could be the name of a table, as `DATABASE.TABLE`.
fn names(mut tokens: &[&str], database: &str) -> Vec<String> {
    let mut names = Vec::new();
    loop {
        tokens = match tokens {
            [database, ".", table, rest @ ..] => {
                names.push(format!("{}.{}", unquoted(database), unquoted(table)));
                rest
            }
            [word, rest @ ..] => {
                let is_name =
                    word.starts_with(|first| is_in_word(first) || first == '`' || first == '"');
                if is_name {
                    names.push(format!("{database}.{}", unquoted(word)));
                }
                rest
            }
            [] => return names,
        };
    }
}

fn unquoted(token: &str) -> String {
    let inside = |quote: &str| {
        Some(token.strip_prefix(quote)?.strip_suffix(quote)?.replace(&quote.repeat(2), quote))
    };
    inside("`").or_else(|| inside("\"")).unwrap_or(token.into())
}

fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$') || !letter.is_ascii()
}

/// Words, quoted texts and single signs. Comments are dropped, except those that the server runs.
fn tokens(mut sql: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = sql.chars().next() {
        let end_of = |mark: &str| sql.find(mark).map_or(sql.len(), |at| at + mark.len());
        let (length, is_token) = match first {
            '/' if sql.starts_with("/*!") || sql.starts_with("/*M!") => (
                sql.len()
                    - sql[end_of("!")..]
                        .trim_start_matches(|digit: char| digit.is_ascii_digit())
                        .len(),
                false,
            ),
            '/' if sql.starts_with("/*") => (end_of("*/"), false),
            '*' if sql.starts_with("*/") => (2, false),
            '#' | '-' if first == '#' || sql.starts_with("-- ") => (end_of("\n"), false),
            '\'' | '"' | '`' => (quoted_length(sql.as_bytes()), true),
            _ if is_in_word(first) => {
                (sql.find(|letter| !is_in_word(letter)).unwrap_or(sql.len()), true)
            }
            _ => (1, !first.is_whitespace() && first != ';'),
        };
        if is_token {
            tokens.push(&sql[..length]);
        }
        sql = &sql[length..];
    }
    tokens
}

fn quoted_length(sql: &[u8]) -> usize {
    let (quote, mut at) = (sql[0], 1);
    while let Some(&byte) = sql.get(at) {
        let is_escape =
            byte == b'\\' && quote != b'`' || byte == quote && sql.get(at + 1) == Some(&quote);
        if byte == quote && !is_escape {
            return at + 1;
        }
        at += 1 + usize::from(is_escape);
    }
    sql.len()
}

#[cfg(test)]
mod tests {
    use super::{Statement::*, *};

    #[test]
    fn finds_the_tables_whose_rows_a_statement_may_change() {
        let names = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
        for (sql, expected) in [
            ("/* by a tool */ truncate `a``b`", Empties(names(&["d.a`b"]))),
            (
                "DROP TABLE IF EXISTS a, e.b /* generated by server */",
                Empties(names(&["d.a", "e.b"])),
            ),
            ("DROP /*!40005 TEMPORARY */ TABLE IF EXISTS a", Harmless),
            ("drop database if exists `e`", Empties(names(&["e.*"]))),
            ("CREATE TABLE _a_new LIKE a", Reshapes(names(&["d._a_new"]))),
            ("ALTER TABLE e.a ADD INDEX i (x, y), ALGORITHM=INPLACE, COMMENT 'a, b'", Harmless),
            ("ALTER TABLE a ADD INDEX (x), ADD `key` INT", Reshapes(names(&["d.a"]))),
            ("SET STATEMENT x=1 FOR ALTER TABLE a DROP PARTITION p", Reshapes(names(&["d.a"]))),
            ("RENAME TABLE _a_new TO a", Reshapes(names(&["d._a_new", "d.TO", "d.a"]))),
            ("DELETE FROM a -- 'b", Writes(names(&["d.FROM", "d.a"]))),
            ("ROLLBACK TO s", Rollback { is_whole: false }),
            ("ALTER IGNORE TABLE a ADD UNIQUE (x)", Reshapes(names(&["d.a"]))),
            ("XA COMMIT X'61',X'',1", Xa("COMMIT".into(), "X'61',X'',1".into())),
        ] {
            assert_eq!(classify(sql, "d"), expected, "{sql}");
        }
    }
}
