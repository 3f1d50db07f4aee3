//! Finds the offset at which each partition starts, and makes a consumer start there.

use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::{
    ClientConfig, ClientContext, Offset, TopicPartitionList,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance},
    error::{KafkaError, RDKafkaErrorCode},
};

use super::{config_error, unavailable};
use crate::{Error, error::Result};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a client that has failed is asked for the reason.
const ERROR_POLL_TIME: Duration = Duration::from_millis(100);

/// The first offset to read from a partition.
#[derive(Debug, PartialEq)]
pub(super) struct PartitionStart {
    pub(super) partition: i32,
    pub(super) offset: i64,
    pub(super) reason: StartReason,
}

#[derive(Debug, PartialEq)]
pub(super) enum StartReason {
    /// The group has no offset for the partition.
    New,
    Resumed,
    /// The group's offset was deleted, or lies past the end of a topic that has lost messages.
    Gap {
        committed: i64,
    },
}

/// Chooses the start of a partition that has the offsets from `low` to just before `high`.
fn choose_start(
    partition: i32,
    committed: Offset,
    (low, high): (i64, i64),
    starts_at_end: bool,
) -> PartitionStart {
    let (offset, reason) = match committed {
        Offset::Offset(next) if (low..=high).contains(&next) => (next, StartReason::Resumed),
        Offset::Offset(committed) => (low, StartReason::Gap { committed }),
        _ if starts_at_end => (high, StartReason::New),
        _ => (low, StartReason::New),
    };
    PartitionStart { partition, offset, reason }
}

/// Asks the brokers where each partition of `topic` starts. It blocks the thread.
pub(super) fn read_partition_starts(
    config: &ClientConfig,
    topic: &str,
    starts_at_end: bool,
) -> Result<Vec<PartitionStart>> {
    let consumer: BaseConsumer<ErrorContext> =
        config.create_with_context(ErrorContext::default()).map_err(config_error)?;
    let metadata = consumer.fetch_metadata(Some(topic), REQUEST_TIMEOUT).map_err(|error| {
        // The error says only that no broker answered. Polling reports why, such as a certificate
        // that is not trusted.
        while consumer.poll(ERROR_POLL_TIME).is_some() && consumer.context().reason.lock().is_none()
        {
        }
        consumer
            .context()
            .reason
            .lock()
            .take()
            .map_or_else(|| unavailable(error), Error::Unavailable)
    })?;
    let mut partitions = TopicPartitionList::new();
    for found in metadata.topics() {
        if let Some(error) = found.error() {
            let cause = format!("the topic {topic:?} cannot be read: {error:?}");
            return Err(Error::Unavailable(cause));
        }
        for partition in found.partitions() {
            partitions.add_partition(topic, partition.id());
        }
    }
    let committed = consumer.committed_offsets(partitions, REQUEST_TIMEOUT).map_err(unavailable)?;
    let mut starts = Vec::new();
    for entry in committed.elements() {
        entry.error().map_err(unavailable)?;
        let partition = entry.partition();
        let range =
            consumer.fetch_watermarks(topic, partition, REQUEST_TIMEOUT).map_err(unavailable)?;
        starts.push(choose_start(partition, entry.offset(), range, starts_at_end));
    }
    Ok(starts)
}

/// Keeps the reason for a client's first failure to connect.
#[derive(Default)]
struct ErrorContext {
    reason: Mutex<Option<String>>,
}

impl ClientContext for ErrorContext {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            self.reason.lock().get_or_insert_with(|| reason.to_owned());
        }
    }
}

impl ConsumerContext for ErrorContext {}

/// Sets the offset of each partition that cannot resume, when the group first assigns it.
pub(super) struct StartContext {
    /// The starts that have not been applied yet.
    starts: Mutex<Vec<PartitionStart>>,
}

impl StartContext {
    pub(super) fn new(mut starts: Vec<PartitionStart>) -> Self {
        starts.retain(|start| start.reason != StartReason::Resumed);
        Self { starts: Mutex::new(starts) }
    }
}

impl ClientContext for StartContext {}

impl ConsumerContext for StartContext {
    fn pre_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(assigned) = rebalance else { return };
        let mut starts = self.starts.lock();
        let mut new_partitions = TopicPartitionList::new();
        // If a call fails here, the partition has no valid offset, and the consumer starts again.
        for mut entry in assigned.elements() {
            let partition = entry.partition();
            for start in starts.extract_if(.., |start| start.partition == partition) {
                let offset = Offset::Offset(start.offset);
                let _ = entry.set_offset(offset);
                if start.reason == StartReason::New {
                    let _ = new_partitions.add_partition_offset(entry.topic(), partition, offset);
                }
            }
        }
        // Without an offset, the loss of a partition's first messages could not be noticed.
        if new_partitions.count() > 0 {
            let _ = consumer.commit(&new_partitions, CommitMode::Async);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{StartReason::*, *};

    #[test]
    fn an_offset_outside_the_partition_is_a_gap() {
        for (committed, starts_at_end, offset, reason) in [
            (Offset::Offset(10), false, 10, Resumed),
            (Offset::Offset(20), true, 20, Resumed),
            (Offset::Offset(9), true, 10, Gap { committed: 9 }),
            (Offset::Offset(21), false, 10, Gap { committed: 21 }),
            (Offset::Invalid, false, 10, New),
            (Offset::Invalid, true, 20, New),
        ] {
            let start = choose_start(0, committed, (10, 20), starts_at_end);
            assert_eq!(start, PartitionStart { partition: 0, offset, reason });
        }
    }
}
