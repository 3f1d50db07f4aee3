//! Writing rows to their shards, in one transaction on each server.

use std::collections::{BTreeMap, btree_map::Entry};

use foldhash::{HashMap, HashSet};
use mysql_async::{IsolationLevel, Transaction, Value, prelude::Queryable};

use super::Tables;
use crate::{
    Error,
    error::Result,
    origin::{Table, key_filter, quote, rows_of},
    row::{Key, Row},
    targets::{Held, Order, Setback},
};

/// A value that does not fit is an error, and every value that a source may hold fits.
const SQL_MODE: &str = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES";
/// Errors that a row's values cause: NULL, range, length, syntax, JSON and CHECK.
const UNFIT: [u16; 12] = [1048, 1264, 1265, 1292, 1364, 1366, 1367, 1406, 1416, 3140, 3819, 4025];
/// A foreign key, which another route's delivery may yet satisfy.
const UNREFERENCED: [u16; 2] = [1216, 1452];
const DUPLICATE: u16 = 1062;

/// A row, as the parameters for the columns that it has.
type Bound<'a> = (&'a Key, Vec<Value>);

pub(crate) struct Writer<'a> {
    tables: &'a Tables,
    isolation: IsolationLevel,
    open: BTreeMap<usize, Transaction<'static>>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(tables: &'a Tables, isolation: IsolationLevel) -> Self {
        Self { tables, isolation, open: BTreeMap::new() }
    }

    /// Runs a statement on a shard's server. A refusal is the inner error.
    pub(crate) async fn run(
        &mut self,
        shard: u32,
        statement: &str,
        params: Vec<Value>,
    ) -> Result<Result<Vec<mysql_async::Row>, mysql_async::ServerError>> {
        let (database, isolation) = (self.tables.database(shard), self.isolation);
        let entry = self.open.entry(self.tables.shards.server(shard));
        database
            .within(async {
                let transaction = match entry {
                    Entry::Occupied(open) => open.into_mut(),
                    Entry::Vacant(none) => {
                        let transaction = none.insert(database.begin(isolation).await?);
                        // It gives way soon, since applications may wait for the locks that it holds.
                        let session =
                            format!("SET sql_mode = '{SQL_MODE}', innodb_lock_wait_timeout = 1");
                        transaction.query_drop(session).await?;
                        transaction
                    }
                };
                match transaction.exec(statement, params).await {
                    Err(mysql_async::Error::Server(refusal)) => Ok(Err(refusal)),
                    rows => Ok(Ok(rows?)),
                }
            })
            .await
    }

    pub(crate) async fn must(
        &mut self,
        shard: u32,
        statement: &str,
        params: Vec<Value>,
    ) -> Result<Vec<mysql_async::Row>> {
        self.run(shard, statement, params).await?.map_err(|refusal| self.failed(shard, refusal))
    }

    fn failed(&self, shard: u32, refusal: mysql_async::ServerError) -> Error {
        Error::from(mysql_async::Error::Server(refusal)).about(self.tables.database(shard))
    }

    /// Locks the rows of one shard that have exactly `keys`, and gives them.
    pub(crate) async fn lock(&mut self, shard: u32, keys: &[Key]) -> Result<Vec<Held>> {
        self.find(shard, keys, &[], "FOR UPDATE").await
    }

    async fn find(
        &mut self,
        shard: u32,
        keys: &[Key],
        columns: &[String],
        lock: &str,
    ) -> Result<Vec<Held>> {
        let table = self.tables.table(shard).await?;
        let Some((filter, params)) = key_filter(&table.key_columns(&self.tables.key)?, keys) else {
            return Ok(Vec::new());
        };
        let query =
            format!("SELECT {} FROM {} WHERE {filter} {lock}", table.select(columns), table.quoted);
        let mut held =
            self.tables.held(shard, rows_of(&self.must(shard, &query, params).await?, 0)?);
        let wanted: HashSet<_> = keys.iter().collect();
        held.retain(|held| wanted.contains(&held.key));
        Ok(held)
    }

    /// Puts each row in its shard, and then removes it from those that it has left.
    pub(crate) async fn write(&mut self, orders: &[Order<'_>]) -> Result<Vec<Setback>> {
        let (shards, mut setbacks) = (&self.tables.shards, Vec::new());
        let (mut puts, mut leavers) =
            (BTreeMap::<u32, Vec<_>>::new(), BTreeMap::<u32, Vec<_>>::new());
        for order in orders {
            let placed = order
                .json
                .as_deref()
                .map(|json| Row::parse(json).and_then(|row| Ok((shards.of(&row)?, row))));
            let Ok(placed) = placed
                .transpose()
                .map_err(|cause| setbacks.push(Setback::refusal(order.key, cause)))
            else {
                continue;
            };
            let former: Vec<u32> = match order.former {
                Some(places) => places
                    .iter()
                    .filter_map(|place| place.parse().ok())
                    .filter(|shard| *shard < shards.count)
                    .collect(),
                None => (0..shards.count).collect(),
            };
            let left = former
                .into_iter()
                .filter(|shard| placed.as_ref().is_none_or(|(home, _)| home != shard));
            left.for_each(|shard| leavers.entry(shard).or_default().push(order.key.clone()));
            placed
                .into_iter()
                .for_each(|(home, row)| puts.entry(home).or_default().push((order.key, row)));
        }
        for (shard, rows) in puts {
            self.put(shard, rows, &mut setbacks).await?;
        }
        let staying: HashSet<_> = setbacks.iter().map(|setback| &setback.key).collect();
        for (shard, mut keys) in leavers {
            keys.retain(|key| !staying.contains(key));
            for keys in keys.chunks(1024) {
                self.delete(shard, keys).await?;
            }
        }
        Ok(setbacks)
    }

    async fn put(
        &mut self,
        shard: u32,
        rows: Vec<(&Key, Row)>,
        setbacks: &mut Vec<Setback>,
    ) -> Result<()> {
        let (table, mut shapes) =
            (self.tables.table(shard).await?, HashMap::<Vec<&str>, Vec<Bound<'_>>>::default());
        for (key, row) in &rows {
            let fields = row.fields().map(|(name, json)| Ok((table.column(name)?, json)));
            let mut fields: Vec<_> = fields
                .collect::<Result<_>>()
                .map_err(|error| error.about("add the column to the target"))?;
            fields.retain(|(column, _)| !column.is_generated);
            match fields.iter().map(|(column, json)| column.value(json)).collect() {
                Ok(values) => shapes
                    .entry(fields.iter().map(|(column, _)| &*column.name).collect())
                    .or_default()
                    .push((key, values)),
                Err(cause) => setbacks.push(Setback::refusal(key, cause)),
            }
        }
        for (columns, rows) in shapes {
            // Powers of two keep the statements few, and a statement takes 65,535 parameters.
            let (most, mut rest) = ((65_535 / columns.len().max(1)).min(256), &rows[..]);
            while !rest.is_empty() {
                let part = rest.split_off(..1 << rest.len().min(most).ilog2()).unwrap_or_default();
                self.upsert(shard, &table, &columns, part, setbacks).await?;
            }
        }
        Ok(())
    }

    async fn upsert(
        &mut self,
        shard: u32,
        table: &Table,
        columns: &[&str],
        rows: &[Bound<'_>],
        setbacks: &mut Vec<Setback>,
    ) -> Result<()> {
        let names: Vec<_> = columns.iter().map(|name| quote(name)).collect();
        let updates: Vec<_> = names.iter().map(|name| format!("{name} = VALUES({name})")).collect();
        let tuple = format!("({})", vec!["?"; names.len()].join(","));
        let mut parts = vec![rows];
        while let Some(part) = parts.pop() {
            let into = format!(
                "INTO {} ({}) VALUES {}",
                table.quoted,
                names.join(","),
                vec![&*tuple; part.len()].join(",")
            );
            let params = || part.iter().flat_map(|(_, values)| values.clone()).collect();
            let insert = format!("INSERT {into} ON DUPLICATE KEY UPDATE {}", updates.join(","));
            let Err(refusal) = self.run(shard, &insert, params()).await? else { continue };
            match (refusal.code, part) {
                // Another row has one of its unique values. That row has changed too, and will follow.
                (DUPLICATE, [_]) => {
                    _ = self.must(shard, &format!("REPLACE {into}"), params()).await?
                }
                (code, [(key, _)]) if UNFIT.contains(&code) => {
                    setbacks.push(Setback::refusal(key, refusal.message))
                }
                (code, [(key, _)]) if UNREFERENCED.contains(&code) => {
                    setbacks.push(Setback::delay(key, refusal.message))
                }
                (code, _)
                    if code == DUPLICATE
                        || UNFIT.contains(&code)
                        || UNREFERENCED.contains(&code) =>
                {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
                _ => return Err(self.failed(shard, refusal)),
            }
        }
        Ok(())
    }

    /// It looks first, because a collation takes `a` for `A`, and one may just have become the other.
    async fn delete(&mut self, shard: u32, keys: &[Key]) -> Result<()> {
        let (table, key) = (self.tables.table(shard).await?, &self.tables.key);
        let keys: Vec<_> =
            self.find(shard, keys, key, "").await?.into_iter().map(|held| held.key).collect();
        if let Some((filter, params)) = key_filter(&table.key_columns(key)?, &keys) {
            self.must(shard, &format!("DELETE FROM {} WHERE {filter}", table.quoted), params)
                .await?;
        }
        Ok(())
    }

    pub(crate) async fn commit(self) -> Result<()> {
        for (server, transaction) in self.open {
            self.tables.databases[server].within(async { Ok(transaction.commit().await?) }).await?;
        }
        Ok(())
    }
}
