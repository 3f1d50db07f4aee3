//! MySQL or MariaDB tables, which the user has created. `shards` places rows, and `writer` writes them.

mod shards;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use mysql_async::IsolationLevel;
use parking_lot::Mutex;

pub(crate) use self::{
    shards::{Hash, Shards},
    writer::Writer,
};
use super::{Delivery, Held, Setback, Target};
use crate::{
    Error,
    error::Result,
    origin::{Database, Selection, Table},
    row::{Key, Row},
};

pub(crate) struct Tables {
    pub(crate) shards: Shards,
    pub(crate) databases: Vec<Database>,
    key: Vec<String>,
    known: Mutex<HashMap<u32, Arc<Table>>>,
}

impl Tables {
    pub(crate) fn new(shards: Shards, key: &[String]) -> Result<Self> {
        let databases = shards.servers.iter().map(Database::new).collect::<Result<_>>()?;
        Ok(Self { shards, databases, key: key.into(), known: Mutex::default() })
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
