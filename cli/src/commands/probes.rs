use std::net::SocketAddr;

use snapsync_collector::{Probed, serve_probes};
use tokio::net::TcpListener;

use super::App;
use crate::exit::Failure;

/// Answers probes about `parts`, if there is an address for that. It ends only if it fails.
pub(super) async fn serve(
    app: &App<'_>,
    listen: Option<SocketAddr>,
    parts: Vec<Box<dyn Probed>>,
) -> Result<(), Failure> {
    let Some(address) = listen.or(app.config.collector.listen) else {
        return std::future::pending().await;
    };
    let serve = async {
        let listener = TcpListener::bind(address).await?;
        tracing::info!("the probes are at http://{}", listener.local_addr()?);
        serve_probes(listener, app.config.node.tokens.clone(), parts).await
    };
    serve
        .await
        .map_err(|error| Failure::service(format!("cannot answer probes on {address}: {error}")))
}
