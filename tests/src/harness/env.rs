use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use tempfile::TempDir;

use super::{Node, Process, Redis};

/// An installation: a Redis, and a folder in which `snapsync` is run against it.
#[derive(Debug)]
pub struct TestEnv {
    /// Its server.
    pub redis: Redis,
    /// What commands get as `SNAPSYNC_REDIS`, so that none falls back on the default address.
    pub url: String,
    program: PathBuf,
    folder: TempDir,
}

/// How a command ended.
#[derive(Debug)]
pub struct Run {
    /// Its exit status.
    pub status: i32,
    /// Its results.
    pub stdout: String,
    /// Its logs and errors.
    pub stderr: String,
}

impl TestEnv {
    /// A env with a fresh Redis. `program` is the `lab` binary.
    pub async fn start(program: impl AsRef<Path>) -> Self {
        Self::on(program, Redis::start("").await)
    }

    /// A env on a given Redis.
    pub fn on(program: impl AsRef<Path>, redis: Redis) -> Self {
        let (program, folder) = (program.as_ref().into(), TempDir::new().unwrap());
        Self { url: redis.url(), redis, program, folder }
    }

    /// Another env, with the same program.
    pub fn beside(&self, redis: Redis) -> Self {
        Self::on(&self.program, redis)
    }

    /// Whether `command` came from [`command`](Self::command), and so must run under that name.
    pub fn is_snapsync(command: &Command) -> bool {
        command.get_envs().any(|(name, _)| name == "SNAPSYNC_REDIS")
    }

    /// Where a file of the env is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces a file in one step.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let draft = self.path(&format!("{name}.draft"));
        fs::write(&draft, content).and_then(|()| fs::rename(&draft, self.path(name))).unwrap();
    }

    /// `snapsync` with `args`, which are split at spaces.
    pub fn command(&self, args: &str) -> Command {
        let mut command = self.lab(args);
        command.arg0("snapsync").env("SNAPSYNC_REDIS", &self.url).env_remove("SNAPSYNC_NAMESPACE");
        command
    }

    /// `lab` with `args`, which are split at spaces.
    pub fn lab(&self, args: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(args.split_whitespace()).current_dir(self.folder.path());
        command
    }

    /// Runs `snapsync` to its end.
    pub async fn run(&self, args: &str) -> Run {
        Run::of(self.command(args)).await
    }

    /// Runs `snapsync --json`, which must succeed.
    pub async fn json(&self, args: &str) -> Value {
        self.run(&format!("--json {args}")).await.ok().json()
    }

    /// Starts `snapsync`.
    pub fn spawn(&self, args: &str) -> Process {
        Process::spawn(self.command(args))
    }

    /// Starts a node on a free port.
    pub async fn node(&self, args: &str) -> Node {
        Node::of(self.spawn(&format!("node --listen 127.0.0.1:0 {args}"))).await
    }
}

impl Run {
    /// Runs `command` to its end.
    pub async fn of(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let output = command.kill_on_drop(true).output().await.unwrap();
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into();
        let status = output.status.code().expect("no signal ended it");
        Self { status, stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// Asserts that it succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 0, "{self:#?}");
        self
    }

    /// Asserts that it ended with `status`, and said `text`.
    #[track_caller]
    pub fn fails(self, status: i32, text: &str) -> Self {
        assert!(self.status == status && self.stderr.contains(text), "{text:?}: {self:#?}");
        self
    }

    /// Its output as JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}
