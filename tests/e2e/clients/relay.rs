//! An HTTP proxy in front of a node. It records the clients' requests, and damages their answers.

use std::{collections::HashMap, future::pending, io, io::Write, sync::Arc};

use axum::{
    Router,
    body::Body,
    extract::{Query, State},
    http::{HeaderValue, Method, StatusCode, Uri, header},
    response::Response,
};
use flate2::{Compression, write::GzEncoder};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use snapsync_tests::harness::{HttpResponse, Language, Node, wait_until};

use super::drivers::languages;
use crate::support::HttpServer;

/// The relay serves the node's routes under this path, as a gateway would.
const PATH_PREFIX: &str = "/base/data";

/// The query parameters of a request.
pub(super) type Parameters = HashMap<String, String>;

/// What happens to an answer with the status 200.
#[derive(Clone, Debug)]
pub(super) enum Fault {
    /// The connection closes within the body, at the offset that the function picks.
    Cut(fn(&str) -> usize),
    /// The connection closes in the middle of a compressed body.
    CutCompressed,
    /// The body ends at the offset that the function picks, and HTTP calls it complete.
    EndEarly(fn(&str) -> usize),
    /// The body is what the function makes of it.
    Rewrite(fn(&str) -> String),
    /// The body is this one instead.
    Replace(String),
    /// The connection stays open, and nothing arrives on it.
    SilenceBeforeHeaders,
    /// The connection stays open, and only half of the body arrives.
    SilenceInBody,
}

pub(super) struct Relay {
    /// The URL to give to clients. It has a path and ends with a slash.
    pub(super) url: String,
    pub(super) server: HttpServer,
    shared: Arc<Shared>,
}

struct Shared {
    node_url: String,
    http: reqwest::Client,
    /// The fault for the next answer to each client, by its name.
    faults: Mutex<HashMap<String, Fault>>,
    requests: Mutex<Vec<Parameters>>,
}

impl Relay {
    pub(super) async fn start(node: &Node) -> Self {
        let shared = Arc::new(Shared {
            node_url: node.url.clone(),
            http: node.client.clone(),
            faults: Mutex::default(),
            requests: Mutex::default(),
        });
        let routes = Router::new().fallback(forward).with_state(shared.clone());
        let server = HttpServer::start(Router::new().nest_service(PATH_PREFIX, routes)).await;
        Self { url: url_at(server.port), server, shared }
    }

    /// Applies `fault` to the next version that each client is sent.
    pub(super) fn inject(&self, fault: &Fault) {
        let mut faults = self.shared.faults.lock();
        assert!(faults.is_empty(), "these faults were never applied: {faults:?}");
        faults.extend(languages().iter().map(|language| (language.to_string(), fault.clone())));
    }

    /// Returns the requests for changes that a client has sent so far.
    pub(super) fn requests(&self, language: Language) -> Vec<Parameters> {
        let requests = self.shared.requests.lock();
        requests.iter().filter(|request| request["client"] == language.name()).cloned().collect()
    }

    /// Waits until each client has sent at least `count` requests.
    pub(super) async fn wait_for_requests(&self, count: usize) {
        for language in languages() {
            let what = format!("{language} has sent {count} requests");
            wait_until(&what, async || self.requests(language).len() >= count).await;
        }
    }
}

/// Returns the URL of a relay that is reached through `port`.
pub(super) fn url_at(port: u16) -> String {
    format!("http://127.0.0.1:{port}{PATH_PREFIX}/")
}

async fn forward(
    State(shared): State<Arc<Shared>>,
    Query(parameters): Query<Parameters>,
    method: Method,
    uri: Uri,
) -> Result<Response, StatusCode> {
    let client = parameters["client"].clone();
    if method == Method::GET {
        shared.requests.lock().push(parameters);
    }
    let request = shared.http.request(method, format!("{}{uri}", shared.node_url));
    let answer = HttpResponse::fetch(request).await.map_err(|_| StatusCode::BAD_GATEWAY)?;

    let mut response = Response::default();
    *response.status_mut() = StatusCode::from_u16(answer.status).unwrap();
    *response.headers_mut() = answer.headers;
    response.headers_mut().remove(header::CONTENT_LENGTH);
    response.headers_mut().remove(header::TRANSFER_ENCODING);

    let fault = if answer.status == 200 { shared.faults.lock().remove(&client) } else { None };
    let text = answer.text;
    let bytes = text.as_bytes();
    *response.body_mut() = match fault {
        None => text.into(),
        Some(Fault::Cut(offset)) => cut_body(&bytes[..offset(&text)]),
        Some(Fault::CutCompressed) => {
            let gzip = HeaderValue::from_static("gzip");
            response.headers_mut().insert(header::CONTENT_ENCODING, gzip);
            let compressed = compress(bytes);
            cut_body(&compressed[..compressed.len() / 2])
        }
        Some(Fault::EndEarly(offset)) => bytes[..offset(&text)].to_vec().into(),
        Some(Fault::Rewrite(rewrite)) => rewrite(&text).into(),
        Some(Fault::Replace(other)) => other.into(),
        Some(Fault::SilenceBeforeHeaders) => pending().await,
        Some(Fault::SilenceInBody) => {
            let half = io::Result::Ok(bytes[..bytes.len() / 2].to_vec());
            Body::from_stream(stream::iter([half]).chain(stream::pending()))
        }
    };
    Ok(response)
}

/// Returns a body that sends `bytes` and then closes the connection.
fn cut_body(bytes: &[u8]) -> Body {
    let failure = stream::once(async {
        // The server sends what it has buffered only when the body makes it wait.
        tokio::task::yield_now().await;
        Err(io::Error::other("the answer is cut"))
    });
    Body::from_stream(stream::iter([Ok(bytes.to_vec())]).chain(failure))
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
