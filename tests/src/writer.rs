//! An application that writes to a table during a migration, through `snapsync_node::migration`.
//!
//! Its input and output are those of `example/migration/DualWriter.java`, except that it has no
//! `get` command. A test can therefore drive both in the same way.

use std::time::Duration;

use clap::Args;
use mysql_async::{Conn, prelude::Queryable};
use snapsync_node::{
    Node,
    migration::{Phase, Side},
};
use tokio::time::sleep;

use crate::harness::wait_for;

const SHARDS: i64 = 16;
const ER_LOCK_WAIT_TIMEOUT: u16 = 1205;
const ER_LOCK_DEADLOCK: u16 = 1213;
/// A kill does the most harm between the two commits, so the writer spends extra time there.
const PAUSE_BETWEEN_COMMITS: Duration = Duration::from_millis(5);

/// The application's name, and the servers that it uses.
#[derive(Args, Debug)]
pub struct Options {
    /// The URL of Redis
    redis: String,
    /// The application's name in the migration
    name: String,
    /// The URL of the database that has the old table
    old: String,
    /// The URL of the database that has the new tables
    new: String,
}

/// Executes the lines `add ID AMOUNT` and `delete ID` from standard input.
///
/// It answers each line with `ok`, or with `failed: REASON` if it has no switch to follow.
pub async fn run(options: Options) {
    let node = Node::connect(&options.redis).unwrap();
    let migration =
        wait_for("a switch", async || node.join("points", &options.name).await.ok()).await;
    let mut databases =
        Databases { old: connect(&options.old).await, new: connect(&options.new).await };
    println!("ready");

    for line in std::io::stdin().lines() {
        let change = Change::parse(&line.unwrap());
        match migration.pin() {
            Ok(switch) => {
                databases.apply(switch.phase, change).await;
                println!("ok");
            }
            Err(error) => println!("failed: {error}"),
        }
    }
    migration.leave().await.unwrap();
}

async fn connect(url: &str) -> Conn {
    let mut connection = Conn::from_url(format!("{url}?prefer_socket=false")).await.unwrap();
    connection.query_drop("SET autocommit = 0, innodb_lock_wait_timeout = 2").await.unwrap();
    connection
}

/// One line of input.
#[derive(Clone, Copy)]
struct Change {
    id: i64,
    /// The amount to add to the balance, or `None` to delete the row.
    amount: Option<i64>,
}

impl Change {
    fn parse(line: &str) -> Self {
        let mut numbers = line.split(' ').skip(1).map(|word| word.parse().unwrap());
        let id = numbers.next().unwrap();
        let amount = numbers.next();
        Self { id, amount }
    }
}

/// A connection to each side of the migration.
struct Databases {
    old: Conn,
    new: Conn,
}

impl Databases {
    fn connection(&mut self, side: Side) -> &mut Conn {
        match side {
            Side::Old => &mut self.old,
            Side::New => &mut self.new,
        }
    }

    /// Writes and commits `change`. It tries again after a lock conflict, and panics at any other
    /// error.
    async fn apply(&mut self, phase: Phase, change: Change) {
        while let Err(error) = self.write(phase, change).await {
            assert!(is_lock_conflict(&error), "{error}");
            self.old.query_drop("ROLLBACK").await.unwrap();
            self.new.query_drop("ROLLBACK").await.unwrap();
        }
        let (truth, other) = match phase.truth() {
            Side::Old => (&mut self.old, &mut self.new),
            Side::New => (&mut self.new, &mut self.old),
        };
        truth.query_drop("COMMIT").await.unwrap();
        sleep(PAUSE_BETWEEN_COMMITS).await;
        other.query_drop("COMMIT").await.unwrap();
    }

    /// Locks the row on each side that `phase` writes, and then writes it there without committing.
    async fn write(&mut self, phase: Phase, change: Change) -> mysql_async::Result<()> {
        let Change { id, amount } = change;
        let mut balance = 0;
        for &side in phase.writes() {
            let table = table_name(side, id);
            let query = format!("SELECT balance FROM {table} WHERE id = {id} FOR UPDATE");
            let stored: Option<i64> = self.connection(side).query_first(query).await?;
            if side == phase.truth() {
                balance = stored.unwrap_or(0);
            }
        }
        for &side in phase.writes() {
            let table = table_name(side, id);
            let statement = match amount {
                Some(amount) => format!("REPLACE INTO {table} VALUES ({id}, {})", balance + amount),
                None => format!("DELETE FROM {table} WHERE id = {id}"),
            };
            self.connection(side).query_drop(statement).await?;
        }
        Ok(())
    }
}

fn table_name(side: Side, id: i64) -> String {
    match side {
        Side::Old => "points".into(),
        Side::New => format!("points_{}", id % SHARDS),
    }
}

fn is_lock_conflict(error: &mysql_async::Error) -> bool {
    let mysql_async::Error::Server(error) = error else { return false };
    matches!(error.code, ER_LOCK_WAIT_TIMEOUT | ER_LOCK_DEADLOCK)
}
