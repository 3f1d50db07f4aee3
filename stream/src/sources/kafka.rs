//! Consumes messages from Kafka.
//!
//! An offset is committed to the consumer group only after its changes are delivered or parked.

use std::{collections::BTreeMap, convert::Infallible, future::ready, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer, StreamConsumer},
    error::KafkaError,
};
use snapsync_common::runtime::{Backoff, propagate_panic};
use tokio::task::spawn_blocking;

use super::{
    ChangeSource, SourceChannels, StartPoint,
    ack_tracker::{AckTracker, BrokerMessage},
    reconnect_backoff,
};
use crate::{Error, config::DecodingOptions, error::Result, model::Finding};

const METADATA_TIMEOUT: Duration = Duration::from_secs(5);

/// Consumes messages from a Kafka topic, as a member of a consumer group.
pub(super) struct KafkaSource {
    pub(super) topic: String,
    pub(super) group: String,
    /// The user's settings for librdkafka.
    pub(super) properties: BTreeMap<String, String>,
    pub(super) prefetch: u16,
    pub(super) decoding: DecodingOptions,
}

/// The location of a message in the topic.
struct PartitionOffset {
    partition: i32,
    offset: i64,
}

#[async_trait]
impl ChangeSource for KafkaSource {
    async fn check(&self) -> Result<Vec<Finding>> {
        self.check_topic().await?;
        Ok(Vec::new())
    }

    async fn run(self: Box<Self>, _: Option<StartPoint>, channels: SourceChannels) -> Result<()> {
        let mut ack_tracker = AckTracker::default();
        let mut backoff = reconnect_backoff();
        loop {
            let Err(error) = self.consume(&mut ack_tracker, &channels, &mut backoff).await;
            channels.wait_before_retry(error.context("Kafka"), &mut backoff).await?;
        }
    }
}

impl KafkaSource {
    /// Joins the consumer group, and consumes the topic until the consumer fails.
    async fn consume(
        &self,
        ack_tracker: &mut AckTracker,
        channels: &SourceChannels,
        backoff: &mut Backoff,
    ) -> Result<Infallible> {
        self.check_topic().await?;
        let consumer: StreamConsumer =
            self.client_config(&self.group).create().map_err(config_error)?;
        consumer.subscribe(&[self.topic.as_str()]).map_err(unavailable)?;
        channels.report_connected(backoff);

        let messages = consumer.stream().map_err(unavailable).map_ok(|message| BrokerMessage {
            body: message.payload().unwrap_or_default().to_vec(),
            tag: PartitionOffset { partition: message.partition(), offset: message.offset() },
        });
        let ack = |tags| ready(self.commit(&consumer, tags));
        ack_tracker.forward(messages.boxed(), ack, self.prefetch, &self.decoding, channels).await
    }

    /// Commits, for each partition, the offset after the last of the `delivered` messages.
    ///
    /// It does not wait for the broker, because a lost commit only makes the messages come again.
    fn commit(&self, consumer: &StreamConsumer, delivered: Vec<PartitionOffset>) -> Result<()> {
        if delivered.is_empty() {
            return Ok(());
        }
        let mut last_offsets = BTreeMap::new();
        for PartitionOffset { partition, offset } in delivered {
            last_offsets.insert(partition, offset);
        }
        let mut next_offsets = TopicPartitionList::new();
        for (partition, offset) in last_offsets {
            let next = Offset::Offset(offset + 1);
            next_offsets.add_partition_offset(&self.topic, partition, next).map_err(unavailable)?;
        }
        consumer.commit(&next_offsets, CommitMode::Async).map_err(unavailable)
    }

    /// Fails unless a broker answers, and reports no error for the topic.
    async fn check_topic(&self) -> Result<()> {
        let config = self.client_config("check");
        let topic = self.topic.clone();
        let task = spawn_blocking(move || {
            let consumer: BaseConsumer = config.create().map_err(config_error)?;
            let metadata =
                consumer.fetch_metadata(Some(&topic), METADATA_TIMEOUT).map_err(unavailable)?;
            if let Some(error) = metadata.topics().first().and_then(|topic| topic.error()) {
                let cause = format!("the topic {topic:?} cannot be read: {error:?}");
                return Err(Error::Unavailable(cause));
            }
            Ok(())
        });
        propagate_panic(task.await)
    }

    /// Returns the default settings, overridden by the user's properties.
    fn client_config(&self, group: &str) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("group.id", group);
        config.set("auto.offset.reset", "earliest");
        config.set("session.timeout.ms", "10000");
        config.set("queued.max.messages.kbytes", "16384");
        config.set("fetch.queue.backoff.ms", "10");
        for (name, value) in &self.properties {
            config.set(name, value);
        }
        // The user cannot override this, because it would commit changes before their delivery.
        config.set("enable.auto.commit", "false");
        config
    }
}

/// Converts an error from creating a client.
///
/// For a bad property, the library's message is not used, because it repeats the value, which may
/// be a password.
fn config_error(error: KafkaError) -> Error {
    match error {
        KafkaError::ClientConfig(_, _, name, _) => {
            Error::Setup(format!("the property {name:?} is unknown, invalid, or not built in"))
        }
        _ => Error::Setup(error.to_string()),
    }
}

fn unavailable(error: KafkaError) -> Error {
    Error::Unavailable(error.to_string())
}
