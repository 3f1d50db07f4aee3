//! The store in a real Redis.

use snapsync_common::{
    Namespace,
    store::{RedisStore, contract},
};
use snapsync_tests::rig::Redis;

#[tokio::test]
async fn redis_keeps_the_contract() {
    let redis = Redis::start("").await;
    contract::run(&RedisStore::new(redis.url().parse().unwrap(), Namespace::default())).await;
}
