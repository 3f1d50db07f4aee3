//! Reads row changes from a database's log, a broker or a file.
//!
//! Every [`ChangeSource`] sends [`EventBatch`]es in order, and reconnects by itself.
//!
//! - `binlog` reads the binlog of a MySQL or MariaDB server.
//! - The module `postgres` of this crate reads the write-ahead log of PostgreSQL.
//! - `amqp`, `kafka` and `file` read JSON messages from RabbitMQ, Kafka and a file.
//! - `messages` decodes those messages.
//! - `ack_tracker` batches a broker's messages, and acknowledges them after delivery.

mod ack_tracker;
mod amqp;
mod binlog;
mod file;
#[cfg(feature = "kafka")]
mod kafka;
pub(crate) mod messages;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use snapsync_common::runtime::Backoff;
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use self::messages::MessageDecoder;
use crate::{
    Error,
    config::{Name, StreamConfig, TablePattern, Transport},
    context::StreamContext,
    error::Result,
    model::{ColumnsSnapshot, Event, EventBatch, Finding, Offset, Position, TableSchema},
    origin::{self, Origin},
    postgres,
};

/// A source ends a batch once it has at least this many events.
const FULL_BATCH_EVENTS: usize = 256;
/// A source ends a batch once it has read at least this many bytes for it.
const FULL_BATCH_BYTES: usize = 1 << 20;
/// The longest wait between two attempts to connect.
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(2);

/// Something that produces row changes: a database's log, a broker or a file.
#[async_trait]
pub(crate) trait ChangeSource: Send + Sync {
    /// Returns the problems that would prevent reading the source. It consumes no change.
    async fn check(&self) -> Result<Vec<Finding>>;

    /// Creates what the database needs to log changes for the routes of `config`.
    ///
    /// A leader calls it before it reads the end of the log. Returns true if the database shows
    /// that the stream has run before.
    async fn prepare(&mut self, _config: &StreamConfig) -> Result<bool> {
        Ok(false)
    }

    /// Removes what `prepare` has created. Returns a sentence for each step.
    async fn retire(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Sends batches in order, and reconnects by itself.
    ///
    /// A source that reads a database's log gets a `start`. A broker keeps its own position.
    /// It returns only at the end of a file, or with an error that a person must fix.
    async fn run(
        self: Box<Self>,
        start: Option<StartPoint>,
        channels: SourceChannels,
    ) -> Result<()>;
}

/// A stream's source of changes, with the database that they come from if the config names one.
///
/// The two are built together, because the reader of a log shares its connections with the origin.
pub(crate) struct StreamInputs {
    pub(crate) changes: Box<dyn ChangeSource>,
    pub(crate) origin: Option<Arc<dyn Origin>>,
}

/// Tells the reader of a database's log where to begin, and what is known about the tables there.
pub(crate) struct StartPoint {
    /// The reader sends the changes after this position.
    pub(crate) position: Position,
    /// The tables that the routes follow, as they are now.
    pub(crate) tables: Vec<Arc<TableSchema>>,
    pub(crate) routes: Vec<RouteStart>,
    /// The end of the log at the time when `tables` were read.
    pub(crate) end: Position,
}

/// The tables that one route follows, and where it resumes.
pub(crate) struct RouteStart {
    pub(crate) patterns: Vec<TablePattern>,
    pub(crate) position: Position,
    /// The columns of the tables at `position`, if they differ from the present ones.
    pub(crate) earlier_columns: Option<Arc<ColumnsSnapshot>>,
}

impl StartPoint {
    /// Returns the patterns of all tables to follow.
    fn patterns(&self) -> Vec<TablePattern> {
        self.routes.iter().flat_map(|route| route.patterns.clone()).collect()
    }

    /// Returns the route that is furthest behind, among those that follow `table`.
    fn first_reader_of(&self, table: &str) -> Option<&RouteStart> {
        let follows =
            |route: &&RouteStart| route.patterns.iter().any(|pattern| pattern.matches(table));
        self.routes.iter().filter(follows).reduce(|earliest, route| {
            if earliest.position.includes(&route.position) { route } else { earliest }
        })
    }
}

/// The channels that connect a source with the engine.
pub(crate) struct SourceChannels {
    pub(crate) batches: mpsc::Sender<EventBatch>,
    /// Every route has delivered or parked all changes up to this offset, and has saved that.
    pub(crate) committed: watch::Receiver<Offset>,
    /// The reason why the source cannot be read, or `None` while it works.
    pub(crate) error: watch::Sender<Option<String>>,
    /// How much log the database keeps only for this source.
    pub(crate) retained_bytes: watch::Sender<Option<u64>>,
}

impl SourceChannels {
    async fn send(&self, batch: EventBatch) {
        // Sending fails only when the engine is stopping, and then nobody needs the batch.
        let _ = self.batches.send(batch).await;
    }

    /// Clears the reported error, and resets the delay between attempts.
    fn report_connected(&self, backoff: &mut Backoff) {
        backoff.reset();
        self.clear_error();
    }

    pub(crate) fn clear_error(&self) {
        let previous_error = self.error.send_replace(None);
        if previous_error.is_some() {
            tracing::info!("the source is back");
        }
    }

    /// Shows `error` in the stream's status. Only the first error of an outage is logged.
    pub(crate) fn report_error(&self, error: &Error) {
        let previous_error = self.error.send_replace(Some(error.to_string()));
        if previous_error.is_none() {
            tracing::warn!("{error}");
        }
    }

    /// Reports `error` and waits until the next attempt is due.
    ///
    /// Returns `error` instead if a person must fix it, because a retry would not help.
    pub(crate) async fn wait_before_retry(
        &self,
        error: Error,
        backoff: &mut Backoff,
    ) -> Result<()> {
        if let Error::Setup(_) = error {
            return Err(error);
        }
        self.report_error(&error);
        sleep(backoff.next_wait()).await;
        Ok(())
    }
}

/// Returns true if a batch with these events, for which `bytes` were read, must end.
pub(crate) fn is_full_batch(events: &[Event], bytes: usize) -> bool {
    events.len() >= FULL_BATCH_EVENTS || bytes >= FULL_BATCH_BYTES
}

pub(crate) fn reconnect_backoff() -> Backoff {
    Backoff::up_to(MAX_RECONNECT_DELAY)
}

/// Builds the source of the stream that is named `stream`. It connects when it is first used.
pub(crate) fn build(
    context: &StreamContext,
    stream: &Name,
    config: &StreamConfig,
) -> Result<StreamInputs> {
    let origin = origin::build(&config.source)?;
    let decoder = MessageDecoder::new(config, origin.clone());
    let changes: Box<dyn ChangeSource> = match config.source.transport.clone() {
        Transport::Binlog { server_id } => return binlog::build(config, server_id),
        Transport::Wal(options) => {
            let stream_id = format!("{}_{stream}", context.store.namespace());
            return postgres::build(config, options, &stream_id);
        }
        Transport::Amqp { url, queue, prefetch } => {
            Box::new(amqp::AmqpSource { url: url.0, queue, prefetch, decoder })
        }
        #[cfg(feature = "kafka")]
        Transport::Kafka { topic, properties, prefetch } => {
            let group = format!("{}.{stream}", context.store.namespace());
            let properties = properties.0;
            let has_origin = origin.is_some();
            let topic = kafka::Topic { name: topic, group, properties, prefetch, has_origin };
            Box::new(kafka::KafkaSource { topic, decoder })
        }
        #[cfg(not(feature = "kafka"))]
        Transport::Kafka { .. } => {
            let error = Error::Setup("this snapsync was built without Kafka".into());
            return Err(error.context(stream));
        }
        Transport::File(path) => Box::new(file::FileSource { path, decoder }),
    };
    Ok(StreamInputs { changes, origin })
}
