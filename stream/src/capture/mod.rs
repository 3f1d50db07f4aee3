//! Reading changes: from a `binlog`, or as `messages` from a broker or a file.
//!
//! Every source sends [`Batch`]es in order, and mends its own connection.

mod amqp;
mod binlog;
mod file;
#[cfg(feature = "kafka")]
mod kafka;
pub(crate) mod messages;
mod receipts;

use std::{sync::Arc, time::Duration};

use snapsync_common::{Timestamp, runtime::Backoff};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

pub(crate) use self::binlog::{Reader, Start};
use crate::{
    Error,
    config::{Dialect, Transport},
    error::Result,
    position::Position,
    row::Row,
};

/// A batch ends at this many events, or at this many bytes of them.
const BATCH_EVENTS: usize = 256;
const BATCH_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub(crate) struct Batch {
    pub(crate) events: Vec<Event>,
    /// Where in the binlog it ends. If it is partial, the GTID of its transaction is included.
    pub(crate) position: Option<Arc<Position>>,
    /// Whether it ends inside a transaction.
    pub(crate) is_partial: bool,
    /// When its first change was made, if the source says.
    pub(crate) time: Option<Timestamp>,
    /// What to tell a broker's reader once this batch and all before it are settled.
    pub(crate) receipt: u64,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    Row(Change),
    /// The changes do not tell the whole story, so these tables must be read afresh.
    Upheaval(Upheaval),
    /// A message that cannot be read.
    Malformed {
        message: String,
        cause: String,
    },
    /// The transaction that was under way will come again from its start.
    Rewound,
    /// The broker will send no more until messages are settled.
    Crowded,
}

/// An insert, an update or a delete.
#[derive(Debug, PartialEq)]
pub(crate) struct Change {
    /// `DATABASE.TABLE`.
    pub(crate) table: Arc<str>,
    pub(crate) before: Option<Row>,
    pub(crate) after: Option<Row>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Upheaval {
    /// `None` stands for all.
    pub(crate) tables: Option<Vec<String>>,
    pub(crate) cause: String,
    /// Whether the tables are now empty, which can be followed without a database.
    pub(crate) is_emptied: bool,
    /// The binlog's tables as they are now, if they were looked at again.
    pub(crate) schema: Option<Vec<Arc<crate::origin::Table>>>,
}

/// A source's end of its connection with the engine.
pub(crate) struct Outlet {
    pub(crate) batches: mpsc::Sender<Batch>,
    /// The highest receipt up to which all is delivered or parked.
    pub(crate) settled: watch::Receiver<u64>,
    /// Why the source cannot be read, while it cannot.
    pub(crate) trouble: watch::Sender<Option<String>>,
}

impl Outlet {
    async fn send(&self, batch: Batch) {
        let _the_engine_is_stopping = self.batches.send(batch).await;
    }

    fn connected(&self, backoff: &mut Backoff) {
        backoff.reset();
        if self.trouble.send_replace(None).is_some() {
            tracing::info!("the source is back");
        }
    }

    /// Waits before the next attempt, unless only a person can mend `error`.
    async fn endure(&self, error: Error, backoff: &mut Backoff) -> Result<()> {
        if let Error::Setup(_) = error {
            return Err(error);
        }
        if self.trouble.send_replace(Some(error.to_string())).is_none() {
            tracing::warn!("{error}");
        }
        sleep(backoff.next_wait()).await;
        Ok(())
    }
}

fn backoff() -> Backoff {
    Backoff::up_to(Duration::from_secs(2))
}

/// Reads messages. Only a file comes to an end.
pub(crate) async fn read_messages(
    transport: Transport,
    dialect: Dialect,
    group: String,
    outlet: Outlet,
) -> Result<()> {
    match transport {
        Transport::Amqp { url, queue, prefetch } => {
            amqp::read(&url.0, &queue, prefetch, &dialect, outlet).await
        }
        #[cfg(feature = "kafka")]
        Transport::Kafka { topic, properties, prefetch } => {
            kafka::read(&topic, (group, properties.0), prefetch, &dialect, outlet).await
        }
        Transport::File(path) => file::read(path, dialect, outlet).await,
        _ => unreachable!("{group} has no messages to read"),
    }
}

/// Reaches the broker or the file, and takes no message.
pub(crate) async fn probe(transport: &Transport) -> Result<()> {
    match transport {
        Transport::Amqp { url, queue, .. } => amqp::probe(&url.0, queue).await,
        #[cfg(feature = "kafka")]
        Transport::Kafka { topic, properties, .. } => kafka::probe(topic, &properties.0).await,
        Transport::File(path) => file::open(path).map(drop),
        _ => Ok(()),
    }
}
