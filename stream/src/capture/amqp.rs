//! RabbitMQ. The queue is the user's, and is never declared here.

use std::{convert::Infallible, time::Duration};

use futures_util::TryStreamExt;
use lapin::{
    Channel, Connection, ConnectionProperties,
    options::{BasicAckOptions, BasicConsumeOptions, QueueDeclareOptions},
    uri::AMQPUri,
};
use snapsync_common::net::http::{init_tls, redacted};
use tokio::time::timeout;
use url::Url;

use super::{Outlet, backoff, receipts::Receipts};
use crate::{Error, config::Dialect, error::Result};

const CONNECT: Duration = Duration::from_secs(10);
/// A broker that is silent for twice this many seconds counts as gone.
const HEARTBEAT: u16 = 5;

pub(super) async fn read(
    url: &Url,
    queue: &str,
    prefetch: u16,
    dialect: &Dialect,
    outlet: Outlet,
) -> Result<()> {
    let (mut receipts, mut backoff) = (Receipts::default(), backoff());
    loop {
        let consume = async {
            let (_connection, channel) = connect(url).await?;
            channel.basic_qos(prefetch, Default::default()).await.map_err(failed)?;
            // A second consumer would take every other change.
            let only = BasicConsumeOptions { exclusive: true, ..Default::default() };
            let consumer =
                channel.basic_consume(queue.into(), "snapsync".into(), only, Default::default());
            let messages = consumer
                .await
                .map_err(failed)?
                .map_ok(|message| (message.data, message.delivery_tag));
            outlet.connected(&mut backoff);
            let channel = &channel;
            let acknowledge = |tags: Vec<u64>| async move {
                let Some(&last) = tags.last() else { return Ok(()) };
                channel.basic_ack(last, BasicAckOptions { multiple: true }).await.map_err(failed)
            };
            receipts.relay(messages.map_err(failed), acknowledge, prefetch, dialect, &outlet).await
        };
        let Err(error): Result<Infallible> = consume.await;
        outlet.endure(error.about(redacted(url)), &mut backoff).await?;
    }
}

pub(super) async fn probe(url: &Url, queue: &str) -> Result<()> {
    let look = async {
        let (connection, channel) = connect(url).await?;
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        channel.queue_declare(queue.into(), passive, Default::default()).await.map_err(failed)?;
        connection.close(200, "checked".into()).await.map_err(failed)
    };
    look.await.map_err(|error| error.about(redacted(url)))
}

async fn connect(url: &Url) -> Result<(Connection, Channel)> {
    init_tls();
    let invalid = |_| Error::Setup("`amqp` has a query that is not understood".into());
    let mut uri: AMQPUri = url.as_str().parse().map_err(invalid)?;
    uri.query.heartbeat.get_or_insert(HEARTBEAT);
    // By the standard, a URL that ends in a slash names a virtual host that has no name.
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    let open = async {
        let connection = Connection::connect_uri(uri, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        Ok((connection, channel))
    };
    let silence = |_| Error::Unavailable(format!("no answer in {CONNECT:?}"));
    timeout(CONNECT, open).await.map_err(silence)?.map_err(failed)
}

fn failed(error: lapin::Error) -> Error {
    Error::Unavailable(error.to_string())
}
