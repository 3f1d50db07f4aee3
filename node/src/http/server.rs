//! Accepts connections, limits them, and drains them at shutdown.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::Request,
    http::{HeaderMap, Method, StatusCode},
    response::{IntoResponse, Response},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either, Ready, ready},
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
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{ApiError, answer, gate, router, socket::Socket};
use crate::Node;

/// How long requests in flight get to finish, once no new ones are accepted.
const LAST_REQUESTS: Duration = Duration::from_secs(10);
/// Connections past the limit that get one answer each, so that probes still get through.
const SPARE_CONNECTIONS: usize = 256;
/// How long each of those may take.
const SPARE_TIME: Duration = Duration::from_secs(1);
/// The most that a request's line and headers may have.
const MAX_HEAD: usize = 256 << 10;

type Answer = Result<Response, Infallible>;

/// What all connections share.
struct Server {
    node: Node,
    routes: TowerToHyperService<Router>,
    records_served: Counter,
}

/// Serves until `shutdown`, and then drains: unready at first, and closed to new requests later.
pub async fn serve(node: Node, listener: TcpListener, shutdown: CancellationToken) {
    let (server, closing) = (Arc::new(Server::new(&node)), CancellationToken::new());
    let (limit, mut connections) = (node.0.config.max_connections.get(), JoinSet::new());
    let accept = async {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Most likely out of file descriptors, and trying again at once would spin.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            while connections.try_join_next().is_some() {}
            if connections.len() < limit {
                connections.spawn(server.clone().converse(stream, closing.child_token()));
            } else if connections.len() < limit.saturating_add(SPARE_CONNECTIONS) {
                connections.spawn(server.clone().turn_away(stream));
            }
        }
    };
    let drain = async {
        shutdown.cancelled().await;
        node.0.draining.cancel();
        sleep(node.0.config.drain).await;
    };
    tokio::select! {
        () = accept => {}
        () = drain => {}
    }
    drop(listener);
    closing.cancel();
    let _cut_off_after =
        timeout(LAST_REQUESTS, async { while connections.join_next().await.is_some() {} }).await;
}

impl Server {
    fn new(node: &Node) -> Self {
        let known = node.clone();
        let no_route = async move |headers: HeaderMap| {
            let message = "no such route; records are at /v1/datasets/{dataset}/records/{key}";
            let error = ApiError::new(StatusCode::NOT_FOUND, "no_such_route", message);
            let response =
                if gate::is_authorized(&known, &headers) { error } else { gate::unauthorized() }
                    .into_response();
            gate::counter(&known, "none", response.status()).inc();
            response
        };
        let routes = TowerToHyperService::new(router(node).fallback(no_route));
        Self {
            node: node.clone(),
            routes,
            records_served: gate::counter(node, "record", StatusCode::OK),
        }
    }

    async fn converse(self: Arc<Self>, stream: TcpStream, closing: CancellationToken) {
        let _only_a_matter_of_speed = stream.set_nodelay(true);
        let (socket, stalled) = Socket::watched(stream);
        let service = service_fn(|request| self.answer(request));
        let mut connection = pin!(
            http1::Builder::new()
                .max_buf_size(MAX_HEAD)
                .serve_connection(TokioIo::new(socket), service)
        );
        tokio::select! {
            biased;
            _ = connection.as_mut() => return,
            () = stalled => return,
            () = closing.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        let _client_has_gone = connection.await;
    }

    /// Answers one request on a connection that is past the limit: a probe properly, or else 503.
    async fn turn_away(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(|request: Request<Incoming>| {
            if matches!(request.uri().path(), "/health" | "/ready" | "/metrics") {
                return self.answer(request);
            }
            gate::counter(&self.node, "none", StatusCode::SERVICE_UNAVAILABLE).inc();
            Either::Left(ready(Ok(
                ApiError::busy("the node is at `--max-connections`").into_response()
            )))
        });
        let connection = http1::Builder::new()
            .max_buf_size(MAX_HEAD)
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        let _one_chance = timeout(SPARE_TIME, connection).await;
    }

    fn answer(
        &self,
        request: Request<Incoming>,
    ) -> Either<Ready<Answer>, BoxFuture<'static, Answer>> {
        match self.record(&request) {
            Some(response) => Either::Left(ready(Ok(response))),
            None => Either::Right(self.routes.call(request).boxed()),
        }
    }

    /// The common case, a plain read of a record that exists, without the cost of the router.
    #[inline]
    fn record(&self, request: &Request<Incoming>) -> Option<Response> {
        let (uri, headers) = (request.uri(), request.headers());
        let (dataset, rest) = uri.path().strip_prefix("/v1/datasets/")?.split_once('/')?;
        let key = percent_decode_str(rest.strip_prefix("records/")?).decode_utf8().ok()?;
        if request.method() != Method::GET
            || uri.query().is_some()
            || !gate::is_authorized(&self.node, headers)
        {
            return None;
        }
        let snapshot = self.node.snapshot(dataset).ok()?;
        let response = answer::record(snapshot.version(), snapshot.get(&key)?, headers);
        match response.status() {
            StatusCode::OK => self.records_served.inc(),
            status => gate::counter(&self.node, "record", status).inc(),
        };
        Some(response)
    }
}
