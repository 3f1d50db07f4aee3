//! Consumes messages from RabbitMQ. The queue belongs to the user, so snapsync never creates it.

use std::{convert::Infallible, time::Duration};

use async_trait::async_trait;
use futures_util::TryStreamExt;
use lapin::{
    Channel, Connection, ConnectionProperties,
    options::{BasicAckOptions, BasicConsumeOptions, QueueDeclareOptions},
    uri::AMQPUri,
};
use snapsync_common::{
    net::http::{init_tls, redacted},
    runtime::Backoff,
};
use tokio::time::timeout;
use url::Url;

use super::{
    ChangeSource, SourceChannels, StartPoint,
    ack_tracker::{AckTracker, BrokerMessage},
    reconnect_backoff,
};
use crate::{Error, config::DecodingOptions, error::Result, model::Finding};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The default heartbeat interval. The connection fails after twice this time of silence.
const HEARTBEAT_INTERVAL_SECONDS: u16 = 5;
/// The AMQP reply code for a normal close.
const REPLY_SUCCESS: u16 = 200;

/// Consumes messages from a RabbitMQ queue.
pub(super) struct AmqpSource {
    pub(super) url: Url,
    pub(super) queue: String,
    pub(super) prefetch: u16,
    pub(super) decoding: DecodingOptions,
}

#[async_trait]
impl ChangeSource for AmqpSource {
    async fn check(&self) -> Result<Vec<Finding>> {
        self.check_queue().await.map_err(|error| error.context(redacted(&self.url)))?;
        Ok(Vec::new())
    }

    async fn run(self: Box<Self>, _: Option<StartPoint>, channels: SourceChannels) -> Result<()> {
        let mut ack_tracker = AckTracker::default();
        let mut backoff = reconnect_backoff();
        loop {
            let Err(error) = self.consume(&mut ack_tracker, &channels, &mut backoff).await;
            let error = error.context(redacted(&self.url));
            channels.wait_before_retry(error, &mut backoff).await?;
        }
    }
}

impl AmqpSource {
    /// Connects, and consumes the queue until the connection fails.
    async fn consume(
        &self,
        ack_tracker: &mut AckTracker,
        channels: &SourceChannels,
        backoff: &mut Backoff,
    ) -> Result<Infallible> {
        let (_connection, channel) = connect(&self.url).await?;
        channel.basic_qos(self.prefetch, Default::default()).await.map_err(unavailable)?;
        // The consumer is exclusive, because a second one would receive half of the changes.
        let options = BasicConsumeOptions { exclusive: true, ..Default::default() };
        let queue = self.queue.as_str().into();
        let consumer = channel
            .basic_consume(queue, "snapsync".into(), options, Default::default())
            .await
            .map_err(unavailable)?;
        channels.report_connected(backoff);

        let messages = consumer
            .map_ok(|delivery| BrokerMessage { body: delivery.data, tag: delivery.delivery_tag })
            .map_err(unavailable);
        let ack = |tags| ack_deliveries(&channel, tags);
        ack_tracker.forward(messages, ack, self.prefetch, &self.decoding, channels).await
    }

    /// Fails unless the queue exists. A passive declaration only looks the queue up.
    async fn check_queue(&self) -> Result<()> {
        let (connection, channel) = connect(&self.url).await?;
        let options = QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = self.queue.as_str().into();
        channel.queue_declare(queue, options, Default::default()).await.map_err(unavailable)?;
        connection.close(REPLY_SUCCESS, "checked".into()).await.map_err(unavailable)
    }
}

/// Acknowledges all deliveries up to the last of `tags`, with one command.
async fn ack_deliveries(channel: &Channel, tags: Vec<u64>) -> Result<()> {
    let Some(&last) = tags.last() else { return Ok(()) };
    channel.basic_ack(last, BasicAckOptions { multiple: true }).await.map_err(unavailable)
}

async fn connect(url: &Url) -> Result<(Connection, Channel)> {
    init_tls();
    let Ok(mut uri) = url.as_str().parse::<AMQPUri>() else {
        return Err(Error::Setup("`amqp` has a query that is not understood".into()));
    };
    uri.query.heartbeat.get_or_insert(HEARTBEAT_INTERVAL_SECONDS);
    // In the AMQP standard, a URL that ends in a slash names a virtual host with an empty name.
    // Users mean the default virtual host.
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    let open = async {
        let connection = Connection::connect_uri(uri, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        Ok((connection, channel))
    };
    match timeout(CONNECT_TIMEOUT, open).await {
        Ok(opened) => opened.map_err(unavailable),
        Err(_) => Err(Error::Unavailable(format!("no answer in {CONNECT_TIMEOUT:?}"))),
    }
}

fn unavailable(error: lapin::Error) -> Error {
    Error::Unavailable(error.to_string())
}
