//! Reads the rows of some keys, from a table or with the user's query.
//!
//! The server writes the JSON, as it does for a query source.

use foldhash::HashSet;
use postgres_protocol::escape::escape_identifier;
use snapsync_collector::sql::postgres::without_terminator;
use tokio_postgres::error::DbError;

use crate::{
    Error,
    error::Result,
    model::{Column, ColumnType, Key, Row, TableSchema, split_key},
    origin::{KEYS_PLACEHOLDER, route_checks::check_result_columns},
    postgres::{database::Database, types::on_one_line},
};

const UUID_LENGTH: usize = 36;
/// The error codes for a value that does not fit its type start with this.
const DATA_EXCEPTION_CLASS: &str = "22";
/// The error codes for a mistake in the text of a statement start with this.
const SYNTAX_ERROR_CLASS: &str = "42";

/// The values of some keys, with one entry for each key column.
pub(super) type KeyValues<'a> = Vec<Vec<&'a str>>;

impl Database {
    /// Returns the rows of `table` that have `keys`. Empty `columns` select all columns.
    pub(super) async fn get_rows(
        &self,
        table: &TableSchema,
        key_columns: &[String],
        keys: &[Key],
        columns: &[String],
    ) -> Result<Vec<Row>> {
        let key_columns = table.key_columns(key_columns)?;
        let sql = format!(
            "SELECT {} FROM {} t WHERE {}",
            json_expression(table, columns)?,
            table.quoted_name,
            key_condition(table, &key_columns),
        );
        parse_rows(&self.query_keys(&sql, &[], key_values(&key_columns, keys)).await?)
    }

    /// Runs a route's `fetch` query, with `keys` in the place of `{keys}`.
    pub(super) async fn run_fetch_query(
        &self,
        sql: &str,
        key_table: Option<&TableSchema>,
        key_columns: &[String],
        keys: &[Key],
    ) -> Result<Vec<Row>> {
        let untyped: Vec<_> = key_columns.iter().map(|name| Column::untyped(name)).collect();
        let columns = match key_table {
            Some(table) => table.key_columns(key_columns)?,
            None => untyped.iter().collect(),
        };
        let subquery = to_subquery(sql);
        check_result_columns(self.result_names(&subquery, columns.len()).await?, key_columns)?;
        let sql = format!("SELECT row_to_json(result.*)::text FROM {subquery} result");
        parse_rows(&self.query_keys(&sql, &[], key_values(&columns, keys)).await?)
    }

    /// Returns the names of the columns of a user's query, without running it.
    pub(super) async fn result_names(&self, subquery: &str, width: usize) -> Result<Vec<String>> {
        let no_key = format!("({})", vec!["NULL"; width].join(","));
        let sql = format!(
            "SELECT json_object_keys(row_to_json(nulls.*)) FROM (\
             SELECT result.* FROM (SELECT) AS one LEFT JOIN {} result ON false) nulls",
            subquery.replace(KEYS_PLACEHOLDER, &no_key)
        );
        match self.try_query(&sql, &[]).await? {
            Ok(rows) => Ok(rows.iter().map(|row| row.get(0)).collect()),
            Err(error) => Err(match error.as_db_error() {
                Some(error) if error.code().code().starts_with(SYNTAX_ERROR_CLASS) => {
                    Error::Setup(error.message().into()).context(self)
                }
                _ => self.describe(&error),
            }),
        }
    }

    /// Runs `sql` with `keys` in the place of `{keys}`. Their parameters follow `first_params`.
    ///
    /// A key that does not fit its column's type is left out, because no row can have it.
    pub(super) async fn query_keys(
        &self,
        sql: &str,
        first_params: &[&str],
        mut keys: KeyValues<'_>,
    ) -> Result<Vec<tokio_postgres::Row>> {
        while let Some(width) = keys.first().map(Vec::len) {
            let list = placeholder_list(first_params.len() + 1, keys.len(), width);
            let params = [first_params, &keys.concat()].concat();
            let error = match self.try_query(&sql.replace(KEYS_PLACEHOLDER, &list), &params).await?
            {
                Ok(rows) => return Ok(rows),
                Err(error) => error,
            };
            let number = error.as_db_error().and_then(invalid_parameter);
            match number.and_then(|number| number.checked_sub(first_params.len() + 1)) {
                Some(index) if index / width < keys.len() => keys.swap_remove(index / width),
                _ => return Err(self.describe(&error)),
            };
        }
        Ok(Vec::new())
    }
}

/// Returns the condition that a row of `table` has one of `{keys}`.
///
/// Keys of several columns go into a VALUES list, which the server plans as one join. The first row
/// of that list matches nothing, and gives the parameters their types.
fn key_condition(table: &TableSchema, key_columns: &[&Column]) -> String {
    let names = column_list(key_columns.iter().copied());
    if key_columns.len() == 1 {
        return format!("{names} IN ({KEYS_PLACEHOLDER})");
    }
    let typed_null = |column: &&Column| {
        format!("(NULL::{}).{}", table.quoted_name, escape_identifier(&column.name))
    };
    let nulls: Vec<_> = key_columns.iter().map(typed_null).collect();
    format!("({names}) IN (VALUES ({}), {KEYS_PLACEHOLDER})", nulls.join(", "))
}

/// Returns the number of the parameter that the server could not read, if that is the error.
///
/// The last line of the context is then `unnamed portal parameter $3`, in the server's language.
fn invalid_parameter(error: &DbError) -> Option<usize> {
    if !error.code().code().starts_with(DATA_EXCEPTION_CLASS) {
        return None;
    }
    let (_, rest) = error.where_()?.lines().last()?.split_once('$')?;
    rest.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

/// Returns `($1,$2),($3,$4)` for two keys of two columns, if `first` is 1.
pub(super) fn placeholder_list(first: usize, count: usize, width: usize) -> String {
    let numbers: Vec<_> =
        (first..first + count * width).map(|number| format!("${number}")).collect();
    let keys: Vec<_> = numbers.chunks(width).map(|key| format!("({})", key.join(","))).collect();
    keys.join(",")
}

/// Splits each key into the values of `columns`, in every way that may fit their types.
pub(super) fn key_values<'a>(columns: &[&Column], keys: &'a [Key]) -> KeyValues<'a> {
    let fits =
        |values: &Vec<&str>| columns.iter().zip(values).all(|(column, text)| may_fit(column, text));
    let mut seen = HashSet::default();
    let splits = keys.iter().flat_map(|key| split_key(key, columns.len()));
    splits.filter(fits).filter(|values| seen.insert(values.clone())).collect()
}

/// Returns false if `text` is plainly no value of `column`. Each such value would make a query
/// fail, and the whole query would be sent again without it.
fn may_fit(column: &Column, text: &str) -> bool {
    let is_timestamp = column.declared_type.starts_with("timestamp");
    let is_date = column.declared_type == "date";
    match column.column_type {
        ColumnType::Integer { .. } => text.parse::<i64>().is_ok(),
        ColumnType::Uuid => text.len() == UUID_LENGTH,
        _ if (is_timestamp || is_date) && matches!(text, "infinity" | "-infinity") => true,
        _ if is_timestamp => starts_with_year(text) && text.matches(':').count() >= 2,
        _ if is_date => starts_with_year(text) && !text.contains(':'),
        _ => !text.contains('\0'),
    }
}

fn starts_with_year(text: &str) -> bool {
    text.split_once('-').is_some_and(|(year, _)| year.len() >= 4 && year.parse::<u32>().is_ok())
}

/// Puts a user's query in parentheses. The line break ends any comment at its end.
pub(super) fn to_subquery(sql: &str) -> String {
    format!("({}\n)", without_terminator(sql))
}

/// Returns the expression for the JSON of a row of `table`, which the query calls `t`.
pub(super) fn json_expression(table: &TableSchema, columns: &[String]) -> Result<String> {
    if columns.is_empty() {
        return Ok("row_to_json(t.*)::text".into());
    }
    Ok(json_of_columns(table.key_columns(columns)?))
}

pub(super) fn json_of_columns<'a>(columns: impl IntoIterator<Item = &'a Column>) -> String {
    format!("(SELECT row_to_json(result.*) FROM (SELECT {}) result)::text", column_list(columns))
}

/// Returns `t."a", t."b"`.
pub(super) fn column_list<'a>(columns: impl IntoIterator<Item = &'a Column>) -> String {
    let names: Vec<_> = columns.into_iter().map(qualified_name).collect();
    names.join(", ")
}

pub(super) fn qualified_name(column: &Column) -> String {
    format!("t.{}", escape_identifier(&column.name))
}

/// Reads the JSON object in the first column of each row.
pub(super) fn parse_rows(result: &[tokio_postgres::Row]) -> Result<Vec<Row>> {
    let mut rows = Vec::with_capacity(result.len());
    for row in result {
        let json = on_one_line(row.get(0));
        rows.push(Row::parse_like(&json, rows.last()).map_err(Error::Setup)?);
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_in_a_text_is_not_taken_for_the_start_of_a_time_or_a_date() {
        let page = Column::untyped("page");
        for (declared_type, value) in [
            ("timestamp with time zone", "2026-01-01T10:00:00+00:00"),
            ("timestamp without time zone", "-infinity"),
            ("date", "2026-01-01"),
        ] {
            let at = Column { declared_type: declared_type.into(), ..Column::untyped("at") };
            let keys = [format!("http://shop:80/a:{value}").into()];
            assert_eq!(key_values(&[&page, &at], &keys), [["http://shop:80/a", value]]);
        }
    }
}
