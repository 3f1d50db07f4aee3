use std::{env, fs, path::Path, process::Command};

use redis::{AsyncConnectionConfig, FromRedisValue, RedisResult, aio::MultiplexedConnection};
use tempfile::TempDir;

use super::{Process, free_port, until};

/// A Redis server. `REDIS_SERVER` names another program to use, such as `valkey-server`.
#[derive(Debug)]
pub struct Redis {
    /// The running server.
    pub process: Process,
    /// Its port on 127.0.0.1.
    pub port: u16,
    folder: TempDir,
}

impl Redis {
    /// Starts a server that saves nothing unless told to, with `settings` added to its config.
    pub async fn start(settings: &str) -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        let config = format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{settings}\n");
        fs::write(folder.path().join("redis.conf"), config).unwrap();
        let redis = Self { process: spawn(folder.path()), port, folder };
        redis.answers().await;
        redis
    }

    /// Kills it and starts it again: empty, or from the last `SAVE`.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = spawn(self.folder.path());
        self.answers().await;
    }

    /// Its address.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// A connection with no time limit.
    pub async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        redis::Client::open(self.url())?.get_multiplexed_async_connection_with_config(&config).await
    }

    /// Runs a command, given as words.
    pub async fn ask<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let words: Vec<_> = command.split_whitespace().collect();
        redis::Cmd::new().arg(words).query_async(&mut self.connect().await?).await
    }

    /// Runs a command that must succeed.
    pub async fn tell(&self, command: &str) {
        self.ask::<()>(command).await.unwrap();
    }

    /// A number from `INFO`.
    pub async fn info(&self, field: &str) -> u64 {
        self.ask::<redis::InfoDict>("INFO").await.unwrap().get(field).unwrap()
    }

    async fn answers(&self) {
        until("Redis answers", async || self.ask::<()>("PING").await.is_ok()).await;
    }
}

fn spawn(folder: &Path) -> Process {
    let mut command = Command::new(env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.current_dir(folder).arg("./redis.conf");
    if fs::read_to_string(folder.join("redis.conf")).unwrap().contains("sentinel monitor") {
        command.arg("--sentinel");
    }
    Process::spawn(command)
}
