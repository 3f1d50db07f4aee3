//! Writing rows to their shards, in one transaction on each server.

use std::collections::{BTreeMap, btree_map::Entry};

use foldhash::HashSet;
use mysql_async::{IsolationLevel, Transaction, Value, prelude::Queryable};

use super::Tables;
use crate::{
    Error,
    error::Result,
    origin::{key_filter, rows_of},
    row::{Key, Row},
    targets::{Held, Order, Setback},
};

/// A value that does not fit is an error, and every value that a source may hold fits.
const SQL_MODE: &str = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES";
/// The most keys in one statement.
const LOOKUP: usize = 1024;

pub(crate) struct Writer<'a> {
    pub(super) tables: &'a Tables,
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

    /// Runs a statement that cannot be prepared, in the transaction that is open for a shard.
    pub(super) async fn say(&mut self, shard: u32, statement: &str) -> Result<()> {
        let Some(open) = self.open.get_mut(&self.tables.shards.server(shard)) else {
            return Ok(());
        };
        self.tables.database(shard).within(async { Ok(open.query_drop(statement).await?) }).await
    }

    pub(super) fn failed(&self, shard: u32, refusal: mysql_async::ServerError) -> Error {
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

    /// Those of `keys` that a shard has in exactly that spelling: a collation takes `a` for `A`.
    pub(super) async fn present(&mut self, shard: u32, keys: &[Key]) -> Result<HashSet<Key>> {
        let (mut present, key) = (HashSet::default(), &self.tables.key);
        for keys in keys.chunks(LOOKUP) {
            present.extend(self.find(shard, keys, key, "").await?.into_iter().map(|held| held.key));
        }
        Ok(present)
    }

    /// Deletes go first, since they free unique values. A row leaves a shard once it is in the next.
    pub(crate) async fn write(&mut self, orders: &[Order<'_>]) -> Result<Vec<Setback>> {
        let (shards, mut setbacks) = (&self.tables.shards, Vec::new());
        let mut puts = BTreeMap::<u32, Vec<_>>::new();
        let [mut deleted, mut moved] = [const { BTreeMap::<u32, Vec<Key>>::new() }; 2];
        for order in orders {
            let place = |json| Row::parse(json).and_then(|row| Ok((shards.of(&row)?, row)));
            let (home, leavers) = match order.json.as_deref().map(place) {
                None => (None, &mut deleted),
                Some(Ok((home, row))) => {
                    puts.entry(home).or_default().push((order.key, row));
                    (Some(home), &mut moved)
                }
                Some(Err(cause)) => {
                    setbacks.push(Setback::refusal(order.key, cause));
                    continue;
                }
            };
            let former: Vec<u32> = match order.former {
                Some(places) => places.iter().filter_map(|place| place.parse().ok()).collect(),
                None => (0..shards.count).collect(),
            };
            for shard in
                former.into_iter().filter(|&shard| shard < shards.count && Some(shard) != home)
            {
                leavers.entry(shard).or_default().push(order.key.clone());
            }
        }
        for (shard, keys) in deleted {
            self.delete(shard, &keys).await?;
        }
        for (shard, rows) in puts {
            setbacks.extend(self.put(shard, rows).await?);
        }
        let staying: HashSet<_> = setbacks.iter().map(|setback| &setback.key).collect();
        for (shard, mut keys) in moved {
            keys.retain(|key| !staying.contains(key));
            self.delete(shard, &keys).await?;
        }
        Ok(setbacks)
    }

    pub(super) async fn delete(&mut self, shard: u32, keys: &[Key]) -> Result<()> {
        let table = self.tables.table(shard).await?;
        let columns = table.key_columns(&self.tables.key)?;
        for keys in Vec::from_iter(self.present(shard, keys).await?).chunks(LOOKUP) {
            if let Some((filter, params)) = key_filter(&columns, keys) {
                let delete = format!("DELETE FROM {} WHERE {filter}", table.quoted);
                self.must(shard, &delete, params).await?;
            }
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
