//! Runs a RabbitMQ server, and publishes messages to it.

use std::{fs, net::Ipv4Addr, path::Path, process::Command};

use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties,
    options::{
        BasicConsumeOptions, BasicPublishOptions, ConfirmSelectOptions, QueueDeclareOptions,
    },
    types::{AMQPValue, FieldTable},
};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{Process, free_port, wait_for, wait_until};

const QUEUE: &str = "canal";
/// The AMQP delivery mode of a message that survives a restart.
const PERSISTENT: u8 = 2;
/// The AMQP reply code for a normal close.
const REPLY_SUCCESS: u16 = 200;

/// A RabbitMQ server with the durable queue `canal`.
#[derive(Debug)]
pub struct RabbitMq {
    process: Process,
    /// Erlang's name server. Without it, RabbitMQ would start one as a daemon that never exits.
    _epmd: Process,
    ports: Ports,
    folder: TempDir,
}

#[derive(Clone, Copy, Debug)]
struct Ports {
    amqp: u16,
    /// The port for other Erlang nodes.
    distribution: u16,
    epmd: u16,
}

impl RabbitMq {
    /// Starts a server, and waits until its queue exists.
    pub async fn start() -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("plugins"), "[].").unwrap();
        let ports = Ports { amqp: free_port(), distribution: free_port(), epmd: free_port() };
        let epmd = start_epmd(ports.epmd).await;
        let process = spawn_server(folder.path(), ports);
        let server = Self { process, _epmd: epmd, ports, folder };
        server.declare_queue().await;
        server
    }

    /// Kills the server and starts it again.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = spawn_server(self.folder.path(), self.ports);
        self.declare_queue().await;
    }

    /// Returns the server's URL.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.ports.amqp)
    }

    /// Publishes `messages`, and waits until the server has them on its disk.
    pub async fn publish(&self, messages: impl IntoIterator<Item = String>) {
        self.publish_to(QUEUE, messages).await;
    }

    /// Does the same as [`Self::publish`] for another queue.
    pub async fn publish_to(&self, queue: &str, messages: impl IntoIterator<Item = String>) {
        let (connection, channel) = self.connect().await;
        channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        let mut confirmations = Vec::new();
        for message in messages {
            let options = BasicPublishOptions::default();
            let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
            let payload = message.as_bytes();
            let sent = channel.basic_publish("".into(), queue.into(), options, payload, properties);
            confirmations.push(sent.await.unwrap());
        }
        for confirmation in confirmations {
            assert!(confirmation.await.unwrap().is_ack());
        }
        connection.close(REPLY_SUCCESS, "".into()).await.unwrap();
    }

    /// Creates a durable queue. Its type is `classic`, `quorum` or `stream`.
    pub async fn create_queue(&self, name: &str, queue_type: &str, has_single_consumer: bool) {
        let (connection, channel) = self.connect().await;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString(queue_type.into()));
        if has_single_consumer {
            arguments.insert("x-single-active-consumer".into(), AMQPValue::Boolean(true));
        }
        let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        channel.queue_declare(name.into(), durable, arguments).await.unwrap();
        connection.close(REPLY_SUCCESS, "".into()).await.unwrap();
    }

    /// Subscribes to `queue`, as another application would, until the result is dropped.
    pub async fn consume(&self, queue: &str) -> impl Sized + use<> {
        let (connection, channel) = self.connect().await;
        let options = BasicConsumeOptions { no_ack: true, ..BasicConsumeOptions::default() };
        let consumer =
            channel.basic_consume(queue.into(), "".into(), options, FieldTable::default());
        let consumer = consumer.await.unwrap();
        (consumer, channel, connection)
    }

    /// Returns how many messages are in the queue and are not sent to a consumer.
    pub async fn ready_message_count(&self) -> u32 {
        self.declare_queue().await
    }

    /// Creates the queue if it is missing, and returns how many of its messages are ready.
    async fn declare_queue(&self) -> u32 {
        let (connection, channel) = self.connect().await;
        let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        let queue =
            channel.queue_declare(QUEUE.into(), durable, FieldTable::default()).await.unwrap();
        connection.close(REPLY_SUCCESS, "".into()).await.unwrap();
        queue.message_count()
    }

    /// Waits until the server accepts a connection, and opens a channel on it.
    async fn connect(&self) -> (Connection, Channel) {
        let url = self.url();
        let connection = wait_for("RabbitMQ answers", async || {
            Connection::connect(&url, ConnectionProperties::default()).await.ok()
        })
        .await;
        let channel = connection.create_channel().await.unwrap();
        (connection, channel)
    }
}

/// Starts Erlang's name server, and waits until it listens, so that RabbitMQ starts no other.
async fn start_epmd(port: u16) -> Process {
    let mut command = Command::new("epmd");
    command.args(["-address", "127.0.0.1", "-port", &port.to_string()]);
    let epmd = Process::spawn(command);
    let address = (Ipv4Addr::LOCALHOST, port);
    wait_until("epmd listens", async || TcpStream::connect(address).await.is_ok()).await;
    epmd
}

fn spawn_server(folder: &Path, ports: Ports) -> Process {
    let mut command = Command::new("/usr/lib/rabbitmq/bin/rabbitmq-server");
    for (name, file) in [
        ("MNESIA_BASE", "data"),
        ("LOG_BASE", "log"),
        ("ENABLED_PLUGINS_FILE", "plugins"),
        ("CONFIG_FILE", "none"),
        ("CONF_ENV_FILE", "none"),
    ] {
        command.env(format!("RABBITMQ_{name}"), folder.join(file));
    }
    command.current_dir(folder).env("HOME", folder).envs([
        ("RABBITMQ_NODENAME", "rabbit@localhost"),
        ("RABBITMQ_NODE_IP_ADDRESS", "127.0.0.1"),
        ("RABBITMQ_NODE_PORT", &ports.amqp.to_string()),
        ("RABBITMQ_DIST_PORT", &ports.distribution.to_string()),
        ("ERL_EPMD_PORT", &ports.epmd.to_string()),
        ("ERL_EPMD_ADDRESS", "127.0.0.1"),
        (
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
            "-kernel inet_dist_use_interface {127,0,0,1} +S 1 +sbwt none",
        ),
        // This makes the start script `exec` the server, so that killing the process stops it.
        ("RUNNING_UNDER_SYSTEMD", "true"),
    ]);
    Process::spawn(command)
}
