//! The hidden `lab baseline` subcommands, which run the programs that snapsync is compared with.

use std::process::Command;

use axum::{Router, http::header::CONTENT_TYPE, routing::get, serve::ListenerExt};
use clap::Subcommand;
use tokio::net::TcpListener;

use super::{plain, workload::FILE};
use crate::harness::{Process, TestEnv};

/// The value that bare axum and Redis return for every key. It has the size of a catalog record.
pub(super) const CONSTANT_RECORD: &[u8] = &[b'0'; 192];

/// A program that snapsync is compared with. Like snapsync, it runs as a separate process.
#[derive(Debug, Subcommand)]
pub enum Baseline {
    /// Publish a file by the plain method
    Publish {
        /// The URL of Redis
        url: String,
        /// A JSON Lines file
        file: String,
        /// The score to give to the file's records
        version: u64,
    },
    /// Follow versions by the plain method
    Node {
        /// The URL of Redis
        url: String,
    },
    /// Answer every request with the same record
    Axum,
}

impl Baseline {
    /// Runs the program.
    pub async fn run(self) {
        match self {
            Self::Publish { url, file, version } => {
                plain::publish(&url, file.as_ref(), version).await;
            }
            Self::Node { url } => plain::follow(&url).await,
            Self::Axum => serve_constant_record().await,
        }
    }
}

async fn serve_constant_record() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    println!("listening on http://{}", listener.local_addr().unwrap());
    let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
    let handler = async || ([(CONTENT_TYPE, "application/json")], CONSTANT_RECORD);
    let router = Router::new().route("/{*any}", get(handler));
    axum::serve(listener, router).await.unwrap();
}

/// Returns a command that publishes the workload as `version`, by the plain method.
pub(super) fn plain_publish_command(env: &TestEnv, version: u64) -> Command {
    env.lab_command(&format!("baseline publish {} {FILE} {version}", env.url))
}

/// Starts a node that follows by the plain method.
pub(super) fn spawn_plain_node(env: &TestEnv) -> Process {
    Process::spawn(env.lab_command(&format!("baseline node {}", env.url)))
}
