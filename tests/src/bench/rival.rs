use axum::{Router, http::header::CONTENT_TYPE, routing::get, serve::ListenerExt};
use clap::Subcommand;
use tokio::net::TcpListener;

use super::plain;

/// The programs that snapsync is measured against. They run as processes of their own, as it does.
#[derive(Debug, Subcommand)]
pub enum Rival {
    /// Publish a file by the plain method
    Publish {
        /// Where Redis is
        url: String,
        /// JSON Lines
        file: String,
        /// The score to give its records
        version: u64,
    },
    /// Follow by the plain method
    Node {
        /// Where Redis is
        url: String,
    },
    /// Answer every request with the same record
    Axum,
}

impl Rival {
    /// Runs the program.
    pub async fn run(self) {
        match self {
            Self::Publish { url, file, version } => {
                _ = plain::publish(&url, file.as_ref(), version).await
            }
            Self::Node { url } => plain::follow(&url).await,
            Self::Axum => {
                let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
                println!("listening on http://{}", listener.local_addr().unwrap());
                let constant = async || ([(CONTENT_TYPE, "application/json")], &[b'0'; 192][..]);
                let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
                axum::serve(listener, Router::new().route("/{*any}", get(constant))).await.unwrap();
            }
        }
    }
}
