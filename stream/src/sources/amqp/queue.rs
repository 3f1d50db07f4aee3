//! Finds out what kind of queue the user has created, and subscribes to it.
//!
//! AMQP has no command that describes a queue. RabbitMQ does name a queue's properties when it
//! refuses a request, so this file makes such requests. Each closes its own channel.

use lapin::{
    Channel, Connection, Consumer,
    options::{BasicConsumeOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};

use super::unavailable;
use crate::{Error, error::Result};

const SINGLE_ACTIVE_CONSUMER: &str = "x-single-active-consumer";
/// Consumers have the priority 0 by default, and then get a message only if this one has no room.
const CONSUMER_PRIORITY: i32 = 1000;

/// A classic queue or a quorum queue.
pub(super) struct Queue<'a> {
    connection: &'a Connection,
    /// The channel on which the consumers are counted.
    channel: Channel,
    name: &'a str,
    is_quorum: bool,
}

pub(super) struct Subscription {
    pub(super) channel: Channel,
    pub(super) consumer: Consumer,
    /// True if the queue may also deliver to another consumer.
    pub(super) can_be_shared: bool,
}

impl<'a> Queue<'a> {
    /// Fails if the queue does not exist, or is a stream queue.
    pub(super) async fn open(connection: &'a Connection, name: &'a str) -> Result<Self> {
        let channel = connection.create_channel().await.map_err(unavailable)?;
        let mut queue = Self { connection, channel, name, is_quorum: false };
        queue.consumer_count().await?;

        // A stream queue refuses a consumer with no prefetch limit. The others refuse an offset.
        let offset = arguments([("x-stream-offset", AMQPValue::LongString("next".into()))]);
        if let Err(refusal) = queue.consume(0, false, offset).await {
            let refusal = refusal.to_string();
            if refusal.contains("prefetch count is not set") {
                return Err(Error::Setup(format!(
                    "{name:?} is a stream queue, which does not remember what was acknowledged: \
                     use a classic queue or a quorum queue"
                )));
            }
            queue.is_quorum = refusal.contains("rabbit_quorum_queue");
        }
        Ok(queue)
    }

    /// Subscribes so that, as far as the queue allows, no other consumer gets any message.
    pub(super) async fn subscribe(&self, prefetch: u16) -> Result<Subscription> {
        let has_others = self.consumer_count().await? > 0;
        if self.is_quorum {
            // Behind a single active consumer, this one would wait and never learn of it.
            if has_others && self.has_single_active_consumer().await? != Some(false) {
                return Err(self.other_consumer_error());
            }
            // A quorum queue ignores the request to be its only consumer.
            let priority = arguments([("x-priority", AMQPValue::LongInt(CONSUMER_PRIORITY))]);
            return self.consume(prefetch, false, priority).await.map_err(unavailable);
        }
        if has_others {
            return Err(self.other_consumer_error());
        }
        match self.consume(prefetch, true, FieldTable::default()).await {
            Err(refusal) if refusal.to_string().contains("in exclusive use") => {
                if self.consumer_count().await? > 0 {
                    return Err(self.other_consumer_error());
                }
                // The queue has a single active consumer, which is as good as an exclusive one.
                self.consume(prefetch, false, FieldTable::default()).await.map_err(unavailable)
            }
            result => result.map_err(unavailable),
        }
    }

    async fn consume(
        &self,
        prefetch: u16,
        exclusive: bool,
        arguments: FieldTable,
    ) -> lapin::Result<Subscription> {
        let channel = self.connection.create_channel().await?;
        channel.basic_qos(prefetch, Default::default()).await?;
        let options = BasicConsumeOptions { exclusive, ..Default::default() };
        let consumer =
            channel.basic_consume(self.name.into(), "snapsync".into(), options, arguments).await?;
        Ok(Subscription { channel, consumer, can_be_shared: self.is_quorum })
    }

    /// Returns the number of consumers. A passive declaration only looks the queue up.
    pub(super) async fn consumer_count(&self) -> Result<u32> {
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let declared = self.channel.queue_declare(self.name.into(), options, FieldTable::default());
        Ok(declared.await.map_err(unavailable)?.consumer_count())
    }

    /// Returns whether a quorum queue delivers to only one of its consumers, if the server tells.
    ///
    /// Declaring a queue that exists changes nothing, and fails if the arguments differ. The server
    /// may refuse for another reason first, such as another argument or a missing permission.
    pub(super) async fn has_single_active_consumer(&self) -> Result<Option<bool>> {
        let channel = self.connection.create_channel().await.map_err(unavailable)?;
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        let expected = arguments([
            ("x-queue-type", AMQPValue::LongString("quorum".into())),
            (SINGLE_ACTIVE_CONSUMER, AMQPValue::Boolean(true)),
        ]);
        Ok(match channel.queue_declare(self.name.into(), options, expected).await {
            Ok(_) => Some(true),
            Err(refusal) => refusal.to_string().contains(SINGLE_ACTIVE_CONSUMER).then_some(false),
        })
    }

    pub(super) fn other_consumer_error(&self) -> Error {
        Error::Unavailable(format!(
            "the queue {:?} has another consumer, which can take changes away: \
             give each consumer a queue of its own",
            self.name
        ))
    }
}

fn arguments<const N: usize>(pairs: [(&str, AMQPValue); N]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in pairs {
        table.insert(name.into(), value);
    }
    table
}
