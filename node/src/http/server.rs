//! Accepts connections, limits their number, and drains them at shutdown.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::Request,
    http::{HeaderMap, Method, StatusCode},
    response::{IntoResponse, Response},
};
use futures_util::{
    FutureExt,
    future::{Either, OptionFuture, ready},
};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use percent_encoding::percent_decode_str;
use snapsync_common::net::metrics::Counter;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    ApiError,
    access::Access,
    middleware::request_counter,
    params::Selection,
    response, router,
    socket::{MonitoredSocket, RequestTracker},
    tls::Certificate,
};
use crate::Node;

/// How long the requests in flight may take to finish after the listener has closed.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// The wait after `accept` has failed.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
/// The most connections above `max_connections`. Each gets one response, so probes still work.
const MAX_OVER_LIMIT_CONNECTIONS: usize = 256;
/// How long a connection above `max_connections` may stay open.
const OVER_LIMIT_TIMEOUT: Duration = Duration::from_secs(1);
/// The largest size of a request's first line and headers together. hyper also has a fixed limit of
/// 65,534 bytes for the path and the query.
const MAX_REQUEST_HEAD_BYTES: usize = 256 << 10;

/// A connection, with or without TLS.
trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Socket for T {}

/// The state that all connections share.
struct Server {
    node: Node,
    router: TowerToHyperService<Router>,
    tls: Option<TlsAcceptor>,
    /// The counter of successful record reads, kept here so that a read does not look it up.
    records_served: Counter,
}

/// Serves HTTP, or HTTPS if the config has a certificate, until `shutdown` is cancelled, and then
/// drains.
///
/// The node first reports that it is not ready, and keeps serving for [`drain`]. Then it closes the
/// listener, and lets the requests in flight finish.
///
/// [`drain`]: crate::NodeConfig::drain
pub async fn serve(node: Node, listener: TcpListener, shutdown: CancellationToken) {
    let certificate = Certificate::of(&node.state.config);
    let server = Arc::new(Server::new(&node, certificate.as_ref().map(Certificate::acceptor)));
    let closing = CancellationToken::new();
    let limit = node.state.config.max_connections.get();
    let mut connections = JoinSet::new();
    let accept = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // The process is probably out of file descriptors, so a retry at once would spin.
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            // Finished connections must not count against the limit.
            while connections.try_join_next().is_some() {}
            if connections.len() < limit {
                connections.spawn(server.clone().serve_connection(stream, closing.child_token()));
            } else if connections.len() < limit.saturating_add(MAX_OVER_LIMIT_CONNECTIONS) {
                connections.spawn(server.clone().serve_over_limit(stream));
            }
        }
    };
    let drain = async {
        shutdown.cancelled().await;
        node.state.draining.cancel();
        sleep(node.state.config.drain).await;
    };
    tokio::select! {
        () = accept => {}
        Some(()) = OptionFuture::from(certificate.map(Certificate::reload_regularly)) => {}
        () = drain => {}
    }

    drop(listener);
    closing.cancel();
    let all_closed = async { while connections.join_next().await.is_some() {} };
    // After the timeout, dropping `connections` aborts those that are still open.
    let _ = timeout(SHUTDOWN_TIMEOUT, all_closed).await;
}

impl Server {
    fn new(node: &Node, tls: Option<TlsAcceptor>) -> Self {
        let fallback_node = node.clone();
        let fallback = async move |headers: HeaderMap| no_such_route(&fallback_node, &headers);
        Self {
            node: node.clone(),
            router: TowerToHyperService::new(router(node).fallback(fallback)),
            tls,
            records_served: request_counter(node, "record", StatusCode::OK),
        }
    }

    /// Serves one connection until it ends, its client stalls, or `closing` is cancelled.
    async fn serve_connection(self: Arc<Self>, stream: TcpStream, closing: CancellationToken) {
        // If this fails, responses are only slower.
        let _ = stream.set_nodelay(true);
        let (socket, stalled) = MonitoredSocket::new(stream);
        let serve = async {
            let Some(tls) = &self.tls else {
                return self.serve_requests(socket.request_tracker(), socket, &closing).await;
            };
            // The box keeps the large state of TLS out of the tasks of plain connections.
            Box::pin(self.serve_tls(tls, socket, &closing)).await;
        };
        tokio::select! {
            biased;
            () = serve => {}
            () = stalled => {}
        }
    }

    async fn serve_tls(
        &self,
        tls: &TlsAcceptor,
        socket: MonitoredSocket,
        closing: &CancellationToken,
    ) {
        let tracker = socket.request_tracker();
        if let Some(Ok(socket)) = closing.run_until_cancelled(tls.accept(socket)).await {
            self.serve_requests(tracker, socket, closing).await;
        }
    }

    async fn serve_requests(
        &self,
        tracker: RequestTracker,
        socket: impl Socket,
        closing: &CancellationToken,
    ) {
        let service = service_fn(|request| match self.try_plain_read(&request) {
            Some(response) => Either::Left(ready(Ok(response))),
            None => Either::Right(self.router.call(tracker.track(request)).boxed()),
        });
        let mut connection = pin!(
            http1::Builder::new()
                .max_buf_size(MAX_REQUEST_HEAD_BYTES)
                .serve_connection(TokioIo::new(socket), service)
        );
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = closing.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        // An error here means only that the client has gone.
        let _ = connection.await;
    }

    /// Serves one request on a connection above the limit. Anything but a probe gets 503.
    async fn serve_over_limit(self: Arc<Self>, stream: TcpStream) {
        let serve = async {
            let Some(tls) = &self.tls else { return self.answer_only_probes(stream).await };
            if let Ok(socket) = tls.accept(stream).await {
                self.answer_only_probes(socket).await;
            }
        };
        // The connection is closed next, whatever the result.
        let _ = timeout(OVER_LIMIT_TIMEOUT, serve).await;
    }

    async fn answer_only_probes(&self, socket: impl Socket) {
        let service = service_fn(|request: Request<Incoming>| {
            if matches!(request.uri().path(), "/health" | "/ready" | "/metrics") {
                return Either::Right(self.router.call(request).boxed());
            }
            request_counter(&self.node, "none", StatusCode::SERVICE_UNAVAILABLE).inc();
            let response = ApiError::busy("the node is at `--max-connections`").into_response();
            Either::Left(ready(Ok(response)))
        });
        let connection = http1::Builder::new()
            .max_buf_size(MAX_REQUEST_HEAD_BYTES)
            .keep_alive(false)
            .serve_connection(TokioIo::new(socket), service);
        // An error here means only that the client has gone.
        let _ = connection.await;
    }

    /// Answers the most common request, a plain read of a record that exists, without the cost of
    /// the router. Returns `None` for every other request, including those that fail.
    #[inline]
    fn try_plain_read(&self, request: &Request<Incoming>) -> Option<Response> {
        let uri = request.uri();
        let headers = request.headers();
        let (dataset, rest) = uri.path().strip_prefix("/v1/datasets/")?.split_once('/')?;
        let key = percent_decode_str(rest.strip_prefix("records/")?).decode_utf8().ok()?;
        if request.method() != Method::GET
            || uri.query().is_some()
            || !Access::of(&self.node.state.config, headers)?.may_read(dataset)
        {
            return None;
        }
        let snapshot = self.node.uncounted_snapshot(dataset).ok()?;
        let response = response::record(
            snapshot.version(),
            snapshot.get(&key)?,
            &Selection::default(),
            headers,
        );
        self.node.count_read(dataset);
        match response.status() {
            StatusCode::OK => self.records_served.inc(),
            status => request_counter(&self.node, "record", status).inc(),
        };
        Some(response)
    }
}

/// Answers a request that matches no route. The middleware does not run for such a request.
fn no_such_route(node: &Node, headers: &HeaderMap) -> Response {
    let error = if Access::of(&node.state.config, headers).is_some() {
        let message = "no such route; records are at /v1/datasets/{dataset}/records/{key}";
        ApiError::new(StatusCode::NOT_FOUND, "no_such_route", message)
    } else {
        ApiError::unauthorized()
    };
    let response = error.into_response();
    request_counter(node, "none", response.status()).inc();
    response
}
