//! MySQL or MariaDB tables, which the user has created. `shards` places rows, and `writer` and `puts` write them.

mod puts;
mod shards;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use mysql_async::{IsolationLevel, prelude::Queryable};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

pub(crate) use self::{
    shards::{Hash, Shards},
    writer::Writer,
};
use super::{Delivery, Held, Setback, Target};
use crate::{
    Error,
    error::Result,
    origin::{Database, Selection, Table, quote},
    row::{Key, Row},
};

/// The table in which migrations keep their records, in the database of their first shard.
pub(crate) const MIGRATIONS: &str = "snapsync_migrations";

pub(crate) struct Tables {
    pub(crate) shards: Shards,
    pub(crate) databases: Vec<Database>,
    key: Vec<String>,
    known: Mutex<HashMap<u32, Arc<Table>>>,
    is_unclaimed: OnceCell<()>,
}

impl Tables {
    pub(crate) fn new(shards: Shards, key: &[String]) -> Result<Self> {
        let databases = shards.servers.iter().map(Database::new).collect::<Result<_>>()?;
        Ok(Self {
            shards,
            databases,
            key: key.into(),
            known: Mutex::default(),
            is_unclaimed: OnceCell::new(),
        })
    }

    fn database(&self, shard: u32) -> &Database {
        &self.databases[self.shards.server(shard)]
    }

    pub(crate) async fn table(&self, shard: u32) -> Result<Arc<Table>> {
        if let Some(table) = self.known.lock().get(&shard) {
            return Ok(table.clone());
        }
        let ((database, name), server) = (self.shards.name(shard), self.database(shard));
        let unfit = |cause: String| Error::Setup(cause).about(server);
        let table = server.table(&database, &name).await?;
        let table = table.ok_or_else(|| {
            unfit(format!("the table {database}.{name} does not exist: create it"))
        })?;
        table.key_columns(&self.key)?;
        if !table.is_unique(&self.key) {
            return Err(unfit(format!(
                "run ALTER TABLE {} ADD UNIQUE ({});",
                table.quoted,
                table.select(&self.key)
            )));
        }
        self.known.lock().insert(shard, table.clone());
        Ok(table)
    }

    /// Has the tables looked up again, since someone may have mended them.
    pub(crate) fn forget(&self) {
        self.known.lock().clear();
    }

    /// A route that outlived its migration would overwrite the new tables with the stale old one.
    async fn refuse_if_claimed(&self) -> Result<()> {
        let ((database, table), server) = (self.shards.name(0), self.database(0));
        let query =
            format!("SELECT name FROM {}.{MIGRATIONS} WHERE first_table = ?", quote(&database));
        let look = async {
            match server.borrow().await?.exec_first::<String, _, _>(query, (table,)).await {
                Ok(Some(name)) => Err(Error::Setup(format!(
                    "these tables belong to the migration {name}, so no route may write them"
                ))),
                // There is no such table, or none for this user.
                Err(mysql_async::Error::Server(error)) if [1146, 1142].contains(&error.code) => {
                    Ok(())
                }
                none => Ok(none.map(drop)?),
            }
        };
        server.within(look).await
    }

    fn held(&self, shard: u32, rows: Vec<Row>) -> Vec<Held> {
        let held = |row: Row| {
            let is_misplaced = self.shards.of(&row).is_ok_and(|home| home != shard);
            Some(Held { key: row.key(&self.key).ok()??, json: row.into_json(), is_misplaced })
        };
        rows.into_iter().filter_map(held).collect()
    }
}

#[async_trait]
impl Target for Tables {
    async fn deliver(&self, delivery: Delivery<'_>) -> Result<Vec<Setback>> {
        self.is_unclaimed.get_or_try_init(|| self.refuse_if_claimed()).await?;
        let mut writer = Writer::new(self, IsolationLevel::RepeatableRead);
        let setbacks = writer.write(&delivery.orders).await.inspect_err(|_| self.forget())?;
        writer.commit().await.map(|()| setbacks)
    }

    async fn read(&self, keys: &[Key]) -> Result<Vec<Held>> {
        let (mut held, wanted): (_, foldhash::HashSet<_>) = (Vec::new(), keys.iter().collect());
        for shard in 0..self.shards.count {
            let rows =
                self.database(shard).find(&*self.table(shard).await?, &self.key, keys, &[]).await;
            held.extend(
                self.held(shard, rows.inspect_err(|_| self.forget())?)
                    .into_iter()
                    .filter(|held| wanted.contains(&held.key)),
            );
        }
        Ok(held)
    }

    fn scan(&self, values: bool) -> BoxStream<'_, Result<Vec<Held>>> {
        self.forget();
        let rows = move |shard| async move {
            let selection = Selection {
                columns: if values { Vec::new() } else { self.key.clone() },
                filter: None,
            };
            let rows = self.database(shard).scan(self.table(shard).await?, &self.key, selection);
            Ok::<_, Error>(rows.map_ok(move |rows| self.held(shard, rows)))
        };
        stream::iter(0..self.shards.count).then(rows).try_flatten().boxed()
    }

    async fn probe(&self) -> Result<()> {
        for shard in 0..self.shards.count {
            self.table(shard).await?;
        }
        Ok(())
    }
}
