//! The plain method: one ZSET member per record, scored by version, and one moka entry per record.
//!
//! Its publisher does not even parse the file, which favours it.

use std::{path::Path, sync::Arc, time::Instant};

use futures_util::{StreamExt, stream};
use moka::sync::Cache;
use redis::{AsyncConnectionConfig, Client, aio::MultiplexedConnection, cmd};
use serde::Deserialize;

const RECORDS: &str = "plain:records";
const VERSION: &str = "plain:version";
const MEMBERS_PER_COMMAND: usize = 1000;
const COMMANDS_IN_FLIGHT: usize = 16;

pub(super) type Records = Cache<Box<str>, Arc<[u8]>>;

async fn connect(url: &str) -> MultiplexedConnection {
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    Client::open(url).unwrap().get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

/// Scores every line of `file` with `version`, and gives the moment at which it committed.
pub(super) async fn publish(url: &str, file: &Path, version: u64) -> Instant {
    let (mut redis, text) = (connect(url).await, std::fs::read_to_string(file).unwrap());
    let (lines, score): (Vec<_>, _) = (text.lines().collect(), version.to_string());
    let add = |members: &[&str]| {
        let (mut redis, mut command) = (redis.clone(), cmd("ZADD"));
        members
            .iter()
            .fold(command.arg(RECORDS), |command, member| command.arg(&score).arg(member));
        async move { command.exec_async(&mut redis).await.unwrap() }
    };
    let commands = stream::iter(lines.chunks(MEMBERS_PER_COMMAND)).map(add);
    commands.buffered(COMMANDS_IN_FLIGHT).count().await;
    let committed = Instant::now();
    let mut commit = redis::pipe();
    commit.set(VERSION, version).publish(VERSION, version).exec_async(&mut redis).await.unwrap();
    committed
}

/// Pulls the newest version into `records`, and gives its number.
pub(super) async fn pull(url: &str, records: &Records) -> u64 {
    #[derive(Deserialize)]
    struct Keyed<'a> {
        id: &'a str,
    }
    let mut redis = connect(url).await;
    let version: u64 = cmd("GET").arg(VERSION).query_async(&mut redis).await.unwrap();
    let mut range = cmd("ZRANGEBYSCORE");
    range.arg(RECORDS).arg(version).arg(version);
    for member in range.query_async::<Vec<Vec<u8>>>(&mut redis).await.unwrap() {
        let key = serde_json::from_slice::<Keyed<'_>>(&member).unwrap().id.into();
        records.insert(key, member.into());
    }
    version
}

/// Pulls at the start, and after every notice.
pub(super) async fn follow(url: &str) {
    let mut notices = Client::open(url).unwrap().get_async_pubsub().await.unwrap();
    notices.subscribe(VERSION).await.unwrap();
    let (records, mut notices) = (Records::builder().build(), notices.into_on_message());
    loop {
        println!("serving version={} ", pull(url, &records).await);
        if notices.next().await.is_none() {
            return;
        }
    }
}
