//! Kafka. Offsets are committed to the consumer group once their changes are settled.

use std::{collections::BTreeMap, convert::Infallible, future::ready, time::Duration};

use futures_util::{StreamExt, TryStreamExt};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer, StreamConsumer},
    error::KafkaError,
};
use tokio::task::spawn_blocking;

use super::{Outlet, backoff, receipts::Receipts};
use crate::{Error, config::Dialect, error::Result};

type Properties = BTreeMap<String, String>;

pub(super) async fn read(
    topic: &str,
    (group, properties): (String, Properties),
    prefetch: u16,
    dialect: &Dialect,
    outlet: Outlet,
) -> Result<()> {
    let (mut receipts, mut backoff) = (Receipts::default(), backoff());
    loop {
        let consume = async {
            probe(topic, &properties).await?;
            let consumer: StreamConsumer =
                settings(&group, &properties).create().map_err(refused)?;
            consumer.subscribe(&[topic]).map_err(failed)?;
            outlet.connected(&mut backoff);
            let messages = consumer.stream().map_err(failed).map_ok(|message| {
                (
                    message.payload().unwrap_or_default().to_vec(),
                    (message.partition(), message.offset()),
                )
            });
            let acknowledge = |places| ready(commit(&consumer, topic, places));
            receipts.relay(messages.boxed(), acknowledge, prefetch, dialect, &outlet).await
        };
        let Err(error): Result<Infallible> = consume.await;
        outlet.endure(error.about("Kafka"), &mut backoff).await?;
    }
}

/// A commit that is lost only means that its messages come again.
fn commit(consumer: &StreamConsumer, topic: &str, places: Vec<(i32, i64)>) -> Result<()> {
    let mut offsets = TopicPartitionList::new();
    for (partition, offset) in BTreeMap::from_iter(places) {
        offsets
            .add_partition_offset(topic, partition, Offset::Offset(offset + 1))
            .map_err(failed)?;
    }
    if offsets.count() == 0 {
        Ok(())
    } else {
        consumer.commit(&offsets, CommitMode::Async).map_err(failed)
    }
}

pub(super) async fn probe(topic: &str, properties: &Properties) -> Result<()> {
    let (settings, topic) = (settings("check", properties), topic.to_owned());
    let look = move || {
        let consumer: BaseConsumer = settings.create().map_err(refused)?;
        let found =
            consumer.fetch_metadata(Some(&topic), Duration::from_secs(5)).map_err(failed)?;
        match found.topics().first().and_then(|topic| topic.error()) {
            Some(error) => {
                Err(Error::Unavailable(format!("the topic {topic:?} cannot be read: {error:?}")))
            }
            None => Ok(()),
        }
    };
    spawn_blocking(look).await.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))
}

fn settings(group: &str, properties: &Properties) -> ClientConfig {
    let defaults = [
        ("group.id", group),
        ("auto.offset.reset", "earliest"),
        ("session.timeout.ms", "10000"),
        ("queued.max.messages.kbytes", "16384"),
        ("fetch.queue.backoff.ms", "10"),
    ];
    let own = properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let all = defaults.into_iter().chain(own).chain([("enable.auto.commit", "false")]);
    all.map(|(name, value)| (name.into(), value.into())).collect()
}

/// The library's own message would repeat the value, which may be a password.
fn refused(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, _, name, _) => {
            Error::Setup(format!("the property {name:?} is unknown, invalid, or not built in"))
        }
        _ => Error::Setup(error.to_string()),
    }
}

fn failed(error: KafkaError) -> Error {
    Error::Unavailable(error.to_string())
}
