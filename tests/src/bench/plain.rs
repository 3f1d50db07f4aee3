//! The plain method, which is the simple design that snapsync is compared with.
//!
//! Redis has one ZSET member for each record, with the version as its score. A node has one moka
//! entry for each record. The publisher does not parse the file, which favours this method.

use std::{path::Path, sync::Arc, time::Instant};

use futures_util::{StreamExt, stream};
use moka::sync::Cache;
use redis::{AsyncConnectionConfig, Client, aio::MultiplexedConnection, cmd};
use serde::Deserialize;

pub(super) const RECORDS_KEY: &str = "plain:records";
/// The key that has the newest version's number. The channel for notices has the same name.
const VERSION_KEY: &str = "plain:version";
const MEMBERS_PER_COMMAND: usize = 1000;
const COMMANDS_IN_FLIGHT: usize = 16;

/// A plain node's records, by key.
pub(super) type RecordCache = Cache<Box<str>, Arc<[u8]>>;

async fn connect(url: &str) -> MultiplexedConnection {
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    let client = Client::open(url).unwrap();
    client.get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

/// Adds every line of `file` to the ZSET with the score `version`, and then commits that version.
/// Returns when the commit was sent.
pub(super) async fn publish(url: &str, file: &Path, version: u64) -> Instant {
    let mut redis = connect(url).await;
    let text = std::fs::read_to_string(file).unwrap();
    let lines: Vec<_> = text.lines().collect();
    let score = version.to_string();

    let add_members = |members: &[&str]| {
        let mut redis = redis.clone();
        let mut command = cmd("ZADD");
        command.arg(RECORDS_KEY);
        for member in members {
            command.arg(&score).arg(member);
        }
        async move { command.exec_async(&mut redis).await.unwrap() }
    };
    let commands = stream::iter(lines.chunks(MEMBERS_PER_COMMAND)).map(add_members);
    commands.buffered(COMMANDS_IN_FLIGHT).collect::<()>().await;

    let committed_at = Instant::now();
    let mut commit = redis::pipe();
    commit.set(VERSION_KEY, version).publish(VERSION_KEY, version);
    commit.exec_async(&mut redis).await.unwrap();
    committed_at
}

/// Loads the newest version into `records`, and returns its number.
pub(super) async fn load(url: &str, records: &RecordCache) -> u64 {
    #[derive(Deserialize)]
    struct RecordKey<'a> {
        id: &'a str,
    }

    let mut redis = connect(url).await;
    let version: u64 = cmd("GET").arg(VERSION_KEY).query_async(&mut redis).await.unwrap();
    let mut range = cmd("ZRANGEBYSCORE");
    range.arg(RECORDS_KEY).arg(version).arg(version);
    let members: Vec<Vec<u8>> = range.query_async(&mut redis).await.unwrap();
    for member in members {
        let key = serde_json::from_slice::<RecordKey<'_>>(&member).unwrap().id.into();
        records.insert(key, member.into());
    }
    version
}

/// Runs a plain node, which loads the newest version when it starts and after every notice.
pub(super) async fn follow(url: &str) {
    let mut pubsub = Client::open(url).unwrap().get_async_pubsub().await.unwrap();
    pubsub.subscribe(VERSION_KEY).await.unwrap();
    let records = RecordCache::builder().build();
    let mut notices = pubsub.into_on_message();
    loop {
        let version = load(url, &records).await;
        // The benchmark searches for the same words as in a snapsync node's log, including the
        // space at the end.
        println!("serving version={version} ");
        if notices.next().await.is_none() {
            return;
        }
    }
}
