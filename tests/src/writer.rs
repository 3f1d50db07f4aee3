//! An application in a migration, through the Rust module. It speaks as the Java example does.

use std::time::Duration;

use clap::Args;
use mysql_async::{Conn, prelude::Queryable};
use snapsync_node::{
    Node,
    migration::{Phase, Side},
};
use tokio::time::sleep;

/// Who it is, and where it writes.
#[derive(Args, Debug)]
pub struct Options {
    redis: String,
    name: String,
    old: String,
    new: String,
}

/// Carries out `add ID AMOUNT` and `delete ID` from standard input, and answers each with `ok`.
pub async fn run(options: Options) {
    let node = Node::connect(&options.redis).unwrap();
    let migration =
        crate::harness::found("a switch", async || node.join("points", &options.name).await.ok())
            .await;
    let mut sides = Vec::new();
    for url in [options.old, options.new] {
        let side = sides.push_mut(Conn::from_url(url + "?prefer_socket=false").await.unwrap());
        side.query_drop("SET autocommit = 0, innodb_lock_wait_timeout = 2").await.unwrap();
    }
    println!("ready");
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let numbers: Vec<i64> = line.split(' ').skip(1).map(|word| word.parse().unwrap()).collect();
        let switch = match migration.pin() {
            Ok(switch) => switch,
            Err(refusal) => {
                println!("failed: {refusal}");
                continue;
            }
        };
        while let Err(error) =
            write(&mut sides, switch.phase, numbers[0], numbers.get(1).copied()).await
        {
            assert!(
                matches!(&error, mysql_async::Error::Server(error) if [1205, 1213].contains(&error.code)),
                "{error}"
            );
            for side in &mut sides {
                side.query_drop("ROLLBACK").await.unwrap();
            }
        }
        let truth = switch.phase.truth() as usize;
        sides[truth].query_drop("COMMIT").await.unwrap();
        // It lingers where a kill does most harm.
        sleep(Duration::from_millis(5)).await;
        sides[1 - truth].query_drop("COMMIT").await.unwrap();
        println!("ok");
    }
    migration.leave().await.unwrap();
}

async fn write(
    sides: &mut [Conn],
    phase: Phase,
    id: i64,
    amount: Option<i64>,
) -> mysql_async::Result<()> {
    let table = |side: Side| {
        if side == Side::Old { "points".into() } else { format!("points_{}", id % 16) }
    };
    let mut balance = 0;
    for &side in phase.writes() {
        let found = sides[side as usize]
            .query_first(format!("SELECT balance FROM {} WHERE id = {id} FOR UPDATE", table(side)))
            .await?;
        balance = if side == phase.truth() { found.unwrap_or(0) } else { balance };
    }
    for &side in phase.writes() {
        let statement = match amount {
            Some(amount) => {
                format!("REPLACE INTO {} VALUES ({id}, {})", table(side), balance + amount)
            }
            None => format!("DELETE FROM {} WHERE id = {id}", table(side)),
        };
        sides[side as usize].query_drop(statement).await?;
    }
    Ok(())
}
