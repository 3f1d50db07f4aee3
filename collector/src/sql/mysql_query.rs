//! Makes sure that the result of a user's query on MySQL or MariaDB is exact and complete.
//!
//! Call [`prepare`] first, [`check_columns`] on the result, and [`incomplete_result_cause`] after
//! its last row.

use mysql_async::{
    Column, Conn, Error, Statement,
    consts::{ColumnFlags, ColumnType},
    prelude::Queryable,
};

use crate::quoting::Quoted;

/// The warnings with which a server says that it has left out a part of the result.
const INCOMPLETE_RESULT_CODES: [u16; 3] = [
    1260, // GROUP_CONCAT has cut a value.
    1301, // A function has returned NULL in place of a value above `max_allowed_packet`.
    1931, // MariaDB has stopped at a limit, such as `max_recursive_iterations`.
];

/// Quotes the name of a database, table or column for use in SQL.
pub fn quote_identifier(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

/// Prepares `query`, with each BIT column of its result converted to an integer.
///
/// A server sends a BIT value either as bits or as decimal digits. That depends on the expression
/// and on the query plan, and the description of the column does not say which it is.
pub async fn prepare(connection: &mut Conn, query: &str) -> Result<Statement, Error> {
    let statement = connection.prep(query).await?;
    if !statement.columns().iter().any(is_bit_column) {
        return Ok(statement);
    }
    for end in possible_statement_ends(query) {
        match connection.prep(with_bits_as_integers(&query[..end], &statement.columns())).await {
            Err(Error::Server(_)) => {}
            result => return result,
        }
    }
    // Not every statement can be a subquery. `check_columns` then decides.
    Ok(statement)
}

/// Returns the index of each semicolon that only line comments follow, and then the query's length.
///
/// Such a semicolon may be inside a string. The server refuses the query if it is cut there.
fn possible_statement_ends(query: &str) -> Vec<usize> {
    let is_blank_or_comment = |line: &str| {
        let line = line.trim_start_matches(|first: char| first == ';' || first.is_whitespace());
        line.is_empty() || line.starts_with("-- ") || line.starts_with('#')
    };
    let semicolons = query.match_indices(';').map(|(index, _)| index);
    let ends = semicolons.filter(|&index| query[index..].lines().all(is_blank_or_comment));
    ends.chain([query.len()]).collect()
}

fn with_bits_as_integers(query: &str, columns: &[Column]) -> String {
    let to_expression = |column: &Column| {
        let name = quote_identifier(&column.name_str());
        if is_bit_column(column) { format!("CAST({name} AS UNSIGNED) AS {name}") } else { name }
    };
    let expressions: Vec<_> = columns.iter().map(to_expression).collect();
    // The query may end with a `--` comment, so a line break comes before the closing parenthesis.
    format!("SELECT {} FROM ({query}\n) result", expressions.join(", "))
}

fn is_bit_column(column: &Column) -> bool {
    column.column_type() == ColumnType::MYSQL_TYPE_BIT
}

/// Fails if a result has a BIT column that was computed, and that [`prepare`] could not convert.
pub fn check_columns(columns: &[Column]) -> Result<(), String> {
    let is_computed = |column: &Column| {
        column.schema_ref().is_empty() || column.flags().contains(ColumnFlags::BINARY_FLAG)
    };
    match columns.iter().find(|column| is_bit_column(column) && is_computed(column)) {
        Some(column) => Err(format!(
            "column {} is a computed BIT value, which cannot be read exactly: \
             select it with CAST(… AS UNSIGNED)",
            Quoted(&column.name_str())
        )),
        None => Ok(()),
    }
}

/// Returns the cause if the server has warned that the result of the last query is incomplete.
pub async fn incomplete_result_cause(connection: &mut Conn) -> Result<Option<String>, Error> {
    if connection.get_warnings() == 0 {
        return Ok(None);
    }
    let warnings: Vec<(String, u16, Vec<u8>)> = connection.query("SHOW WARNINGS").await?;
    let warning = warnings.iter().find(|(_, code, _)| INCOMPLETE_RESULT_CODES.contains(code));
    Ok(warning.map(|(_, _, message)| {
        format!("the server has cut the result short: {}", String::from_utf8_lossy(message))
    }))
}
