//! Streams from PostgreSQL.
//!
//! - `values`: each type gives the JSON of a query, and a value that the log lacks is fetched.
//! - `setup`: `check`, logging in, the publication, and `retire`.
//! - `slots`: what is acknowledged, and what happens when the slot or the primary is lost.
//! - `tables`: partitions, and statements that change a table.
//! - `origin`: documents, lookup tables, tenants, replicas and Debezium's messages.

mod origin;
mod setup;
mod slots;
mod tables;
mod values;

use serde_json::Value;
use snapsync_tests::harness::{DatabaseKind, Redis, wait_until};

use super::support::{Shop, mirrored_items, wait_for_rows};

async fn start_shop(server_args: &str) -> Shop {
    Shop::start_with(DatabaseKind::Postgres, server_args).await
}

/// Returns the value of an SQL expression.
async fn value_of(shop: &Shop, expression: &str) -> Value {
    shop.query(&format!("SELECT 1 AS id, ({expression}) AS value")).await["1"]["value"].clone()
}

/// Waits until an SQL condition is true.
async fn wait_until_true(shop: &Shop, condition: &str) {
    wait_until(condition, async || value_of(shop, condition).await == true).await;
}

/// Waits until the hash `items` has the rows of `query`.
async fn wait_for_mirror(shop: &Shop, redis: &Redis, query: &str) {
    wait_for_rows(&shop.query(query).await, async || mirrored_items(redis).await).await;
}
