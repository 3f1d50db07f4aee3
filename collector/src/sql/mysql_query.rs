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
    match connection.prep(with_bits_as_integers(query, &statement.columns())).await {
        // Not every statement can be a subquery. `check_columns` then decides.
        Err(Error::Server(_)) => Ok(statement),
        result => result,
    }
}

fn with_bits_as_integers(query: &str, columns: &[Column]) -> String {
    let to_expression = |column: &Column| {
        let name = quote_identifier(&column.name_str());
        if is_bit_column(column) { format!("CAST({name} AS UNSIGNED) AS {name}") } else { name }
    };
    let expressions: Vec<_> = columns.iter().map(to_expression).collect();
    let query = query.trim_end_matches(|last: char| last == ';' || last.is_whitespace());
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
