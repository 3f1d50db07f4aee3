//! A migration's state, as a row in the first new database. So no loss of Redis can reset a phase.

use mysql_async::{IsolationLevel, Transaction, prelude::Queryable};
use snapsync_common::{Timestamp, format::Document};

use super::phases::State;
use crate::{
    Error,
    config::Name,
    error::Result,
    origin::{Database, quote},
    targets::{MIGRATIONS, Shards},
};

const NO_SUCH_TABLE: u16 = 1146;

pub(super) struct Record {
    database: Database,
    table: String,
    name: Name,
    /// The name of shard 0, by which a stray route finds that the tables are taken.
    first_table: String,
    /// The tables on both sides. With others, the phase would stand for copies that were never made.
    layout: String,
}

/// The state under its row's lock, with the server's time.
pub(super) struct Locked<'a> {
    record: &'a Record,
    transaction: Transaction<'static>,
    pub(super) state: State,
    pub(super) now: Timestamp,
}

impl Record {
    pub(super) fn new(name: Name, old: &Shards, new: &Shards, key: &[String]) -> Result<Self> {
        let ((schema, first_table), (from, table)) = (new.name(0), old.name(0));
        Ok(Self {
            database: Database::new(&new.servers[0])?,
            table: format!("{}.{MIGRATIONS}", quote(&schema)),
            name,
            first_table,
            layout: format!("{from}.{table} by {} to {}", key.join(","), new.layout()),
        })
    }

    /// The query for the state and the time, and its parameters.
    pub(super) fn query(&self, lock: &str) -> (String, Vec<mysql_async::Value>) {
        let columns = "state, CAST(UNIX_TIMESTAMP(SYSDATE(3)) * 1000 AS UNSIGNED), layout";
        (
            format!("SELECT {columns} FROM {} WHERE name = ? {lock}", self.table),
            vec![self.name.as_str().into()],
        )
    }

    pub(super) fn decode(&self, rows: Vec<mysql_async::Row>) -> Result<Option<(State, Timestamp)>> {
        let decode = |row: &mysql_async::Row| {
            let layout: String = row.get(2).unwrap_or_default();
            if layout != self.layout {
                return Err(Error::Setup(format!(
                    "the migration {} began as {layout:?}, and the config now says {:?}: restore that, or choose another name",
                    self.name, self.layout
                )));
            }
            let state = State::decode(&row.get::<Vec<u8>, _>(0).unwrap_or_default())?;
            Ok((state, Timestamp(row.get(1).unwrap_or(0))))
        };
        rows.first().map(decode).transpose()
    }

    /// `None` if the migration has not begun.
    pub(super) async fn read(&self) -> Result<Option<(State, Timestamp)>> {
        let (query, params) = self.query("");
        let read = async {
            match self.database.borrow().await?.exec(query, params).await {
                Err(mysql_async::Error::Server(error)) if error.code == NO_SUCH_TABLE => Ok(None),
                rows => self.decode(rows?),
            }
        };
        self.database.within(read).await
    }

    pub(super) async fn create(&self) -> Result<()> {
        let table = &self.table;
        let columns = "name VARBINARY(128) PRIMARY KEY, state MEDIUMTEXT CHARSET utf8mb4 NOT NULL, \
            first_table VARBINARY(256) NOT NULL, layout BLOB NOT NULL";
        let create = async {
            let mut connection = self.database.borrow().await?;
            connection
                .query_drop(format!("CREATE TABLE IF NOT EXISTS {table} ({columns}) ENGINE InnoDB"))
                .await?;
            let first =
                (self.name.as_str(), State::first().encode(), &self.first_table, &self.layout);
            Ok(connection
                .exec_drop(format!("INSERT IGNORE INTO {table} VALUES (?, ?, ?, ?)"), first)
                .await?)
        };
        self.database.within(create).await
    }

    /// Waits for the copies under way, which hold the same row.
    pub(super) async fn lock(&self) -> Result<Locked<'_>> {
        let (query, params) = self.query("FOR UPDATE");
        let lock = async {
            let mut transaction = self.database.begin(IsolationLevel::ReadCommitted).await?;
            let (state, now) =
                self.decode(transaction.exec(query, params).await?)?.ok_or_else(not_begun)?;
            Ok(Locked { record: self, transaction, state, now })
        };
        self.database.within(lock).await
    }
}

impl Locked<'_> {
    pub(super) async fn save(mut self) -> Result<State> {
        let Record { database, table, name, .. } = self.record;
        let save = async {
            let update = format!("UPDATE {table} SET state = ? WHERE name = ?");
            self.transaction.exec_drop(update, (self.state.encode(), name.as_str())).await?;
            Ok(self.transaction.commit().await?)
        };
        database.within(save).await.map(|()| self.state)
    }
}

pub(super) fn not_begun() -> Error {
    Error::Blocked("the migration has not begun: start its `run`".into())
}
