//! Runs a Redis server or a Sentinel, and sends commands to it.

use std::{env, fs, path::Path, process::Command};

use redis::{AsyncConnectionConfig, FromRedisValue, RedisResult, aio::MultiplexedConnection};
use tempfile::TempDir;

use super::{Process, free_port, wait_until};

/// A Redis server. `REDIS_SERVER` names another program to use, such as `valkey-server`.
#[derive(Debug)]
pub struct Redis {
    /// The running server.
    pub process: Process,
    /// The server's port on 127.0.0.1.
    pub port: u16,
    folder: TempDir,
}

impl Redis {
    /// Starts a server that saves only on `SAVE`, and adds `extra_config` to its config file.
    ///
    /// If that has a `sentinel monitor` line, the server runs as a Sentinel.
    pub async fn start(extra_config: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let port = free_port();
        let config = format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{extra_config}\n");
        fs::write(folder.path().join("redis.conf"), config).unwrap();
        let redis = Self { process: spawn_server(folder.path()), port, folder };
        redis.wait_until_started().await;
        redis
    }

    /// Kills the server and starts it again. It is then empty, or has the data of the last `SAVE`.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = spawn_server(self.folder.path());
        self.wait_until_started().await;
    }

    /// Returns the server's URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Opens a connection whose commands have no timeout.
    pub async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        // The default timeout for connecting is too short for a busy machine.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let client = redis::Client::open(self.url())?;
        client.get_multiplexed_async_connection_with_config(&config).await
    }

    /// Runs a command and returns its reply. `command` is split at spaces.
    pub async fn query<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let words: Vec<_> = command.split_whitespace().collect();
        let mut connection = self.connect().await?;
        redis::Cmd::new().arg(words).query_async(&mut connection).await
    }

    /// Runs a command that must succeed.
    pub async fn execute(&self, command: &str) {
        self.query::<()>(command).await.unwrap();
    }

    /// Returns a number from `INFO`.
    pub async fn info(&self, field: &str) -> u64 {
        self.query::<redis::InfoDict>("INFO").await.unwrap().get(field).unwrap()
    }

    async fn wait_until_started(&self) {
        wait_until("Redis answers", async || self.query::<()>("PING").await.is_ok()).await;
    }
}

fn spawn_server(folder: &Path) -> Process {
    let program = env::var_os("REDIS_SERVER").unwrap_or("redis-server".into());
    let mut command = Command::new(program);
    command.current_dir(folder).arg("./redis.conf");
    let config = fs::read_to_string(folder.join("redis.conf")).unwrap();
    if config.contains("sentinel monitor") {
        command.arg("--sentinel");
    }
    Process::spawn(command)
}
