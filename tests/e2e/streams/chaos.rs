//! Random changes, while the streams, Redis, the database and the broker are killed at random.
//!
//! The environment variable `SEED` chooses another run, and `ROUNDS` makes it longer.

use std::{collections::BTreeSet, time::Duration};

use fastrand::Rng;
use serde_json::{Value, json};
use snapsync_tests::harness::{DatabaseKind, Process, RabbitMq, Redis, TestEnv, wait_until};
use tokio::time::sleep;

use super::support::{Rows, STREAM, Shop, canal_message, env_number, wait_for_dataset};
use crate::support::expire_lease;

/// `shop` reads the database's log, and `relayed` reads the same changes from RabbitMQ.
const STREAMS: [&str; 2] = ["shop", "relayed"];
const ID_COUNT: u32 = 300;

#[derive(Clone, Copy)]
enum Fault {
    RestartDatabase,
    RestartBroker,
    /// Makes later restarts of Redis load this old state. Before it, Redis comes back empty.
    SaveRedis,
    RestartRedis,
    RestartRedisAndStreams,
    RestartStreams,
}

const FAULTS: [Fault; 7] = [
    Fault::RestartDatabase,
    Fault::RestartBroker,
    Fault::SaveRedis,
    Fault::RestartRedis,
    Fault::RestartRedisAndStreams,
    Fault::RestartStreams,
    Fault::RestartStreams,
];

/// A change to one row of the table `item`.
struct Change {
    sql: String,
    before: Option<Value>,
    after: Option<Value>,
}

impl Change {
    /// Chooses a random change, and applies it to `rows`.
    fn apply_random(random: &mut Rng, rows: &mut Rows) -> Self {
        let id = random.u32(..ID_COUNT);
        let other_id = random.u32(..ID_COUNT);
        let price = random.u32(..1 << 30);
        let row = |id: u32| json!({ "id": id, "shop": id % 4, "name": "n", "price": price });
        let update = |new_id: u32| {
            let values = format!("id = {new_id}, shop = {}, price = {price}", new_id % 4);
            (format!("UPDATE item SET {values} WHERE id = {id}"), Some(row(new_id)))
        };

        let before = rows.remove(&id.to_string());
        let (sql, after) = match random.u8(..4) {
            _ if before.is_none() => {
                (format!("INSERT INTO item VALUES ({id}, {}, 'n', {price})", id % 4), Some(row(id)))
            }
            0 => (format!("DELETE FROM item WHERE id = {id}"), None),
            1 if !rows.contains_key(&other_id.to_string()) => update(other_id),
            _ => update(id),
        };
        if let Some(row) = &after {
            rows.insert(row["id"].to_string(), row.clone());
        }
        Self { sql, before, after }
    }

    /// Returns the row's ids before and after the change.
    fn ids(&self) -> impl Iterator<Item = String> {
        self.before.iter().chain(&self.after).map(|row| row["id"].to_string())
    }

    /// Returns the message for a table with PostgreSQL's default replica identity. It has no old
    /// row, except the key of a deleted one, so a changed key takes two messages.
    fn to_debezium_messages(&self) -> Vec<String> {
        let message = |op: &str, before: Value, after: &Value| {
            let source = json!({ "db": "db", "schema": "shop", "table": "item" });
            json!({ "op": op, "before": before, "after": after, "source": source }).to_string()
        };
        let new_id = self.after.as_ref().map(|row| &row["id"]);
        let removed = self.before.iter().filter(|row| Some(&row["id"]) != new_id);
        let deletes =
            removed.map(|row| message("d", json!({ "id": row["id"], "shop": 0 }), &Value::Null));
        deletes.chain(self.after.iter().map(|row| message("u", Value::Null, row))).collect()
    }

    fn to_canal_message(&self) -> String {
        match (&self.before, &self.after) {
            (Some(before), Some(after)) => canal_message("UPDATE", after, Some(before)),
            (None, Some(after)) => canal_message("INSERT", after, None),
            (Some(before), None) => canal_message("DELETE", before, None),
            (None, None) => unreachable!("a missing row is always inserted"),
        }
    }
}

/// Returns two routes: one to a dataset that is named after the stream, and one to the cache.
fn routes_config(stream: &str, cache_url: &str) -> String {
    format!(
        "[streams.{stream}.routes.items]\ntable = 'shop.item'\nkey = 'id'\n\
         target.dataset = '{stream}'\n\
         [streams.{stream}.routes.cache]\ntable = 'shop.item'\nkey = 'id'\n\
         target = {{ invalidate = '{cache_url}', keys = ['{stream}:{{id}}'] }}\n\
         window.time = '200ms'\n"
    )
}

async fn restart_streams(env: &TestEnv, process: &mut Process) {
    process.kill();
    for stream in STREAMS {
        expire_lease(env, &format!(".stream.{stream}")).await;
    }
    *process = env.spawn(STREAM);
}

#[tokio::test]
async fn targets_converge_to_a_mariadb_table_despite_random_crashes() {
    targets_converge(DatabaseKind::Mariadb).await;
}

#[tokio::test]
async fn targets_converge_to_a_postgres_table_despite_random_crashes() {
    targets_converge(DatabaseKind::Postgres).await;
}

async fn targets_converge(kind: DatabaseKind) {
    let is_postgres = kind == DatabaseKind::Postgres;
    let format = if is_postgres { "debezium" } else { "canal" };
    let (mut shop, mut rabbitmq, cache) =
        tokio::join!(Shop::start_with(kind, ""), RabbitMq::start(), Redis::start(""));
    let relayed_stream = format!(
        "[streams.relayed]\nsource = {{ amqp = '{}', queue = 'canal', format = '{format}' }}\n\
         origin = '{}'\n",
        rabbitmq.url(),
        shop.database.url()
    );
    let [shop_routes, relayed_routes] = STREAMS.map(|stream| routes_config(stream, &cache.url()));
    shop.configure(&format!("{shop_routes}{relayed_stream}{relayed_routes}"));
    let mut process = shop.start_stream().await;
    process.wait_for_log_count("streaming", STREAMS.len()).await;
    wait_until("each cache route has written its marker", async || {
        cache.query("DBSIZE").await == Ok(STREAMS.len())
    })
    .await;
    let _node = shop.env.start_node("").await;

    let mut random = Rng::with_seed(env_number("SEED", 1));
    let rounds = env_number("ROUNDS", 14) as usize;
    let mut faults: Vec<_> = FAULTS.into_iter().cycle().take(rounds).collect();
    random.shuffle(&mut faults);
    let mut rows = Rows::new();
    let mut changed_ids = BTreeSet::new();
    for fault in faults {
        let mut messages = Vec::new();
        for _ in 0..random.u32(10..60) {
            let change = Change::apply_random(&mut random, &mut rows);
            // Each key is cached just before its row changes, so a key that remains was missed.
            for id in change.ids() {
                cache.execute(&format!("MSET shop:{id} stale relayed:{id} stale")).await;
                changed_ids.insert(id);
            }
            shop.execute(&change.sql).await;
            if is_postgres {
                messages.extend(change.to_debezium_messages());
            } else {
                messages.push(change.to_canal_message());
            }
        }
        rabbitmq.publish(messages).await;

        // This delay makes the fault hit a random stage of the delivery.
        sleep(Duration::from_millis(random.u64(..400))).await;
        match fault {
            Fault::RestartDatabase => shop.database.restart().await,
            Fault::RestartBroker => rabbitmq.restart().await,
            Fault::SaveRedis => shop.env.redis.execute("SAVE").await,
            Fault::RestartRedis => shop.env.redis.restart().await,
            Fault::RestartRedisAndStreams => {
                shop.env.redis.restart().await;
                restart_streams(&shop.env, &mut process).await;
            }
            Fault::RestartStreams => restart_streams(&shop.env, &mut process).await,
        }
    }

    assert!(changed_ids.len() > 100);
    assert!(shop.items().await == rows);
    for stream in STREAMS {
        wait_for_dataset(&shop.env, stream, &rows).await;
        wait_until("no stale key is left", async || {
            cache.query::<Vec<String>>(&format!("KEYS {stream}:*")).await.unwrap().is_empty()
        })
        .await;
    }
}
