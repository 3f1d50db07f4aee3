//! Batches a broker's messages, and acknowledges them once the engine has committed their changes.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt};
use tokio::time::sleep;

use super::{FULL_BATCH_BYTES, FULL_BATCH_EVENTS, SourceChannels, messages};
use crate::{
    Error,
    config::DecodingOptions,
    error::Result,
    model::{Event, EventBatch},
};

/// How often the engine is told that the prefetch limit stops further messages.
const PREFETCH_FULL_INTERVAL: Duration = Duration::from_secs(1);

/// A message from RabbitMQ or Kafka.
pub(super) struct BrokerMessage<Tag> {
    pub(super) body: Vec<u8>,
    /// What the broker needs to acknowledge this message.
    pub(super) tag: Tag,
}

/// A message that was read, but is not yet acknowledged.
struct PendingAck<Tag> {
    /// The sequence number of the batch that contains the message.
    sequence: u64,
    tag: Tag,
}

/// Gives each batch a sequence number, by which the engine reports what it has committed.
///
/// One tracker serves all connections of a source, so the numbers keep rising after a reconnect.
#[derive(Debug, Default)]
pub(super) struct AckTracker {
    last_sequence: u64,
}

impl AckTracker {
    /// Sends one connection's messages to the engine, until the connection fails.
    ///
    /// Calls `ack` with the tags of committed messages, in order. Stops reading while `prefetch`
    /// messages wait for their acknowledgement.
    pub(super) async fn forward<Tag, AckFuture: Future<Output = Result<()>>>(
        &mut self,
        mut incoming: impl Stream<Item = Result<BrokerMessage<Tag>>> + Unpin,
        ack: impl Fn(Vec<Tag>) -> AckFuture,
        prefetch: u16,
        decoding: &DecodingOptions,
        channels: &SourceChannels,
    ) -> Result<Infallible> {
        let mut pending = VecDeque::<PendingAck<Tag>>::new();
        let mut committed = channels.committed.clone();
        let mut unsent: Option<EventBatch> = None;
        loop {
            let has_room = pending.len() < prefetch.into();
            tokio::select! {
                Ok(()) = committed.changed() => {
                    let sequence = committed.borrow_and_update().sequence;
                    let count = pending.partition_point(|message| message.sequence <= sequence);
                    let tags = pending.drain(..count).map(|message| message.tag).collect();
                    ack(tags).await?;
                }
                Ok(permit) = channels.batches.reserve(), if unsent.is_some() => {
                    permit.send(unsent.take().unwrap_or_default());
                }
                first = incoming.next(), if has_room && unsent.is_none() => {
                    unsent = Some(self.read_batch(first, &mut incoming, decoding, &mut pending)?);
                }
                () = sleep(PREFETCH_FULL_INTERVAL), if !has_room && unsent.is_none() => {
                    let events = vec![Event::PrefetchFull];
                    let sequence = self.last_sequence;
                    unsent = Some(EventBatch { events, sequence, ..EventBatch::default() });
                }
            }
        }
    }

    /// Decodes `first`, and the messages that have already arrived after it, into the next batch.
    ///
    /// `first` is the item that `incoming` has just returned, so `None` means that it has ended.
    fn read_batch<Tag>(
        &mut self,
        first: Option<Result<BrokerMessage<Tag>>>,
        incoming: &mut (impl Stream<Item = Result<BrokerMessage<Tag>>> + Unpin),
        decoding: &DecodingOptions,
        pending: &mut VecDeque<PendingAck<Tag>>,
    ) -> Result<EventBatch> {
        self.last_sequence += 1;
        let sequence = self.last_sequence;
        let mut batch = EventBatch { sequence, ..EventBatch::default() };
        let mut bytes = 0;
        let mut item = first;
        loop {
            let Some(message) = item else {
                return Err(Error::Unavailable("the broker ended the subscription".into()));
            };
            let BrokerMessage { body, tag } = message?;
            messages::decode(&body, decoding, &mut batch);
            pending.push_back(PendingAck { sequence, tag });
            bytes += body.len();
            if batch.events.len() >= FULL_BATCH_EVENTS || bytes >= FULL_BATCH_BYTES {
                return Ok(batch);
            }
            match incoming.next().now_or_never() {
                Some(next) => item = next,
                None => return Ok(batch),
            }
        }
    }
}
