//! Reading rows: a whole table in short queries, or those of some keys.

use futures_util::{Stream, stream};
use mysql_async::{Conn, Value, prelude::Queryable};
use snapsync_collector::sql::mysql::JsonEncoding;
use tokio_util::task::AbortOnDropHandle;

use super::{Column, Database, Kind, Table, quote};
use crate::{
    Error,
    error::{Result, joined},
    row::{Header, Key, Row, splits},
};

/// How many rows of a table are read at a time.
const CHUNK: usize = 2000;

/// A part of a table.
#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    /// If there are any, only these.
    pub(crate) columns: Vec<String>,
    /// A condition, and its parameters.
    pub(crate) filter: Option<(String, Vec<Value>)>,
}

impl Table {
    /// The list for a SELECT: `columns`, or all of them, invisible ones too.
    pub(crate) fn select(&self, columns: &[String]) -> String {
        let all = self.columns.iter().map(|column| &column.name).filter(|_| columns.is_empty());
        all.chain(columns).map(|name| quote(name)).collect::<Vec<_>>().join(", ")
    }

    pub(crate) fn key_columns(&self, key: &[String]) -> Result<Vec<&Column>> {
        key.iter().map(|name| self.column(name)).collect()
    }
}

impl Database {
    /// The selected rows, in the order of the primary key, or of `key` if the table has none.
    ///
    /// No transaction or lock outlasts a chunk, so rows that change meanwhile may be missed.
    pub(crate) fn scan(
        &self,
        table: std::sync::Arc<Table>,
        key: &[String],
        selection: Selection,
    ) -> impl Stream<Item = Result<Vec<Row>>> + Send + use<'_> {
        let order = table.indexes.get("PRIMARY").map_or(key, |index| &index.columns).to_vec();
        let start = (Some(Vec::new()), table, order, selection);
        stream::try_unfold(start, move |(after, table, order, selection)| async move {
            let Some(after) = after else { return Ok(None) };
            let (query, params) = chunk_query(&table, &order, &selection, after)?;
            let read = async {
                // In a task of its own, so that two scans can use two cores.
                let chunk = read_chunk(self.borrow().await?, query, params, order.len());
                joined(AbortOnDropHandle::new(tokio::spawn(chunk)).await)
            };
            let (rows, after) = self.within(read).await?;
            Ok(Some((rows, (after, table, order, selection))))
        })
    }

    /// The rows of `table` that have `keys`. A collation may add some whose keys only resemble them.
    pub(crate) async fn find(
        &self,
        table: &Table,
        key: &[String],
        keys: &[Key],
        columns: &[String],
    ) -> Result<Vec<Row>> {
        let find = async { find(&mut self.borrow().await?, table, key, keys, columns).await };
        rows_of(&self.within(find).await?, 0)
    }
}

/// A chunk's rows and, if more may follow, the last one's `cursor` columns, which the query has at its end.
async fn read_chunk(
    mut connection: Conn,
    query: String,
    params: Vec<Value>,
    cursor: usize,
) -> Result<(Vec<Row>, Option<Vec<Value>>)> {
    let found: Vec<mysql_async::Row> = connection.exec(query, params).await?;
    let values = |last: &mysql_async::Row| {
        (last.len() - cursor..last.len()).map(|at| last[at].clone()).collect()
    };
    Ok((rows_of(&found, cursor)?, found.last().filter(|_| found.len() == CHUNK).map(values)))
}

async fn find(
    connection: &mut Conn,
    table: &Table,
    key: &[String],
    keys: &[Key],
    columns: &[String],
) -> Result<Vec<mysql_async::Row>> {
    let Some((filter, params)) = key_filter(&table.key_columns(key)?, keys) else {
        return Ok(Vec::new());
    };
    let query = format!("SELECT {} FROM {} WHERE {filter}", table.select(columns), table.quoted);
    Ok(connection.exec(query, params).await?)
}

fn chunk_query(
    table: &Table,
    order: &[String],
    selection: &Selection,
    after: Vec<Value>,
) -> Result<(String, Vec<Value>)> {
    let (mut filter, mut params) = selection.filter.clone().unwrap_or(("TRUE".into(), Vec::new()));
    let names: Vec<_> = order.iter().map(|name| quote(name)).collect();
    // Spelled out, because `(a, b) > (?, ?)` makes MySQL read the index from its start.
    let past = |last: usize| {
        let equal =
            names[..last].iter().map(|name| format!("{name} <=> ? AND ")).collect::<String>();
        format!("({equal}{} > ?)", names[last])
    };
    if !after.is_empty() {
        filter = format!(
            "({filter}) AND ({})",
            (0..after.len()).map(past).collect::<Vec<_>>().join(" OR ")
        );
        params.extend((0..after.len()).flat_map(|last| after[..=last].to_vec()));
    }
    // These sort by their numbers, and would compare with a string as text.
    let cursor = |column: &Column| match column.kind {
        Kind::Enum(_) | Kind::Set(_) | Kind::Bits => {
            format!(", CAST({} + 0 AS UNSIGNED)", quote(&column.name))
        }
        _ => format!(", {}", quote(&column.name)),
    };
    let cursor: String = table.key_columns(order)?.into_iter().map(cursor).collect();
    let (select, from, order) = (table.select(&selection.columns), &table.quoted, names.join(", "));
    Ok((
        format!(
            "SELECT {select}{cursor} FROM {from} WHERE {filter} ORDER BY {order} LIMIT {CHUNK}"
        ),
        params,
    ))
}

/// A condition that picks the rows with `keys`, and its parameters; `None` if no row can have one.
pub(crate) fn key_filter(columns: &[&Column], keys: &[Key]) -> Option<(String, Vec<Value>)> {
    let (list, params) = key_params(columns, keys)?;
    let names: Vec<_> = columns.iter().map(|column| quote(&column.name)).collect();
    Some((format!("({}) IN ({list})", names.join(", ")), params))
}

/// The list for an IN, and its parameters. Its length is rounded up, to keep the statements few.
pub(crate) fn key_params(columns: &[&Column], keys: &[Key]) -> Option<(String, Vec<Value>)> {
    let values = |parts: Vec<&str>| -> Option<Vec<_>> {
        columns.iter().zip(parts).map(|(column, part)| column.kind.param(part)).collect()
    };
    let mut tuples: Vec<_> =
        keys.iter().flat_map(|key| splits(key, columns.len())).filter_map(values).collect();
    let last = tuples.last()?.clone();
    tuples.resize(tuples.len().next_power_of_two(), last);
    let one = if columns.len() == 1 {
        "?".into()
    } else {
        format!("({})", vec!["?"; columns.len()].join(","))
    };
    Some((vec![one; tuples.len()].join(","), tuples.concat()))
}

/// The rows of a result as JSON, without their last `skipped` columns.
pub(crate) fn rows_of(found: &[mysql_async::Row], skipped: usize) -> Result<Vec<Row>> {
    let Some(columns) = found.first().map(mysql_async::Row::columns_ref) else {
        return Ok(Vec::new());
    };
    let header =
        Header::new(columns[..columns.len() - skipped].iter().map(|column| column.name_str()));
    let shapes: Vec<_> = columns.iter().map(JsonEncoding::of).collect();
    let row = |row: &mysql_async::Row| {
        Row::build(&header, |index, out| shapes[index].write(&row[index], out))
    };
    found.iter().map(row).collect::<Result<_, _>>().map_err(Error::Setup)
}
