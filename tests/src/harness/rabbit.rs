use std::{fs, path::Path, process::Command};

use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties,
    options::{BasicPublishOptions, ConfirmSelectOptions, QueueDeclareOptions},
    types::FieldTable,
};
use tempfile::TempDir;

use super::{Process, found, free_port};

/// A RabbitMQ server with the durable queue `canal`.
#[derive(Debug)]
pub struct Rabbit {
    process: Process,
    /// Erlang's name server, which would otherwise be started as a daemon and stay.
    _names: Process,
    /// For clients, for other nodes, and for the name server.
    ports: [u16; 3],
    folder: TempDir,
}

impl Rabbit {
    /// Starts one.
    pub async fn start() -> Self {
        let (folder, ports) = (TempDir::new().unwrap(), [(); 3].map(|()| free_port()));
        fs::write(folder.path().join("plugins"), "[].").unwrap();
        let mut names = Command::new("epmd");
        names.args(["-address", "127.0.0.1", "-port", &ports[2].to_string()]);
        let rabbit = Self {
            _names: Process::spawn(names),
            process: spawn(folder.path(), ports),
            ports,
            folder,
        };
        rabbit.waiting().await;
        rabbit
    }

    /// Kills it and starts it again.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(self.folder.path(), self.ports);
        self.waiting().await;
    }

    /// Its address.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.ports[0])
    }

    /// Returns when the server has `messages` on its disk.
    pub async fn publish(&self, messages: impl IntoIterator<Item = String>) {
        let (connection, channel) = self.connect().await;
        channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        let mut confirmations = Vec::new();
        for message in messages {
            let (options, persistent) =
                (BasicPublishOptions::default(), BasicProperties::default().with_delivery_mode(2));
            confirmations.push(
                channel
                    .basic_publish(
                        "".into(),
                        "canal".into(),
                        options,
                        message.as_bytes(),
                        persistent,
                    )
                    .await
                    .unwrap(),
            );
        }
        for confirmation in confirmations {
            assert!(confirmation.await.unwrap().is_ack());
        }
        connection.close(200, "".into()).await.unwrap();
    }

    /// How many messages no consumer has been sent.
    pub async fn waiting(&self) -> u32 {
        let (connection, channel) = self.connect().await;
        let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        let queue =
            channel.queue_declare("canal".into(), durable, FieldTable::default()).await.unwrap();
        connection.close(200, "".into()).await.unwrap();
        queue.message_count()
    }

    async fn connect(&self) -> (Connection, Channel) {
        let url = self.url();
        let connection = found("RabbitMQ answers", async || {
            Connection::connect(&url, ConnectionProperties::default()).await.ok()
        })
        .await;
        let channel = connection.create_channel().await.unwrap();
        (connection, channel)
    }
}

fn spawn(folder: &Path, [clients, nodes, names]: [u16; 3]) -> Process {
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
        ("RABBITMQ_NODE_PORT", &clients.to_string()),
        ("RABBITMQ_DIST_PORT", &nodes.to_string()),
        ("ERL_EPMD_PORT", &names.to_string()),
        ("ERL_EPMD_ADDRESS", "127.0.0.1"),
        (
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS",
            "-kernel inet_dist_use_interface {127,0,0,1} +S 1 +sbwt none",
        ),
        // With this its script becomes the server, so that killing the one ends the other.
        ("RUNNING_UNDER_SYSTEMD", "true"),
    ]);
    Process::spawn(command)
}
