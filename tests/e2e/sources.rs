//! HTTP APIs, commands and files as the sources of datasets.
//!
//! - `http_replies`: replies that have the status 200, but not the whole dataset.
//! - `unclear_files`: files that could be misread.
//! - `failure_reports`: how an operator learns that a collector fails.

mod failure_reports;
mod http_replies;
mod unclear_files;

use std::{
    fs::{self, OpenOptions},
    io::Write,
    process::Command,
    sync::Arc,
    thread,
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    http::{HeaderMap, HeaderValue, StatusCode},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use snapsync_tests::harness::{CommandOutput, TestEnv, wait_for, wait_until};
use tokio::time::Instant;

use crate::support::{COLLECT_ONCE, COLLECTOR, HttpServer, LAB, items, items_config};

const PAGE_COUNT: u32 = 10;

/// A request that a [`MockApi`] has received.
struct ApiRequest {
    /// The request's position among all the requests to this API, from 1.
    number: usize,
    received_at: Instant,
    path: String,
    /// The number at the end of the query, or 1 if there is none.
    page: u32,
    headers: HeaderMap,
}

/// An HTTP API that records its requests.
struct MockApi {
    server: HttpServer,
    requests: Arc<Mutex<Vec<ApiRequest>>>,
}

impl MockApi {
    async fn start(respond: impl Fn(&ApiRequest) -> Response + Send + Sync + 'static) -> Self {
        let respond = Arc::new(respond);
        let requests = Arc::new(Mutex::new(Vec::new()));
        let recorded = requests.clone();
        let router = Router::new().fallback(async move |request: Request| {
            let mut recorded = recorded.lock();
            let last_value = request.uri().query().and_then(|query| query.rsplit('=').next());
            let request = ApiRequest {
                number: recorded.len() + 1,
                received_at: Instant::now(),
                path: request.uri().path().into(),
                page: last_value.and_then(|value| value.parse().ok()).unwrap_or(1),
                headers: request.headers().clone(),
            };
            let response = respond(&request);
            recorded.push(request);
            response
        });
        Self { server: HttpServer::start(router).await, requests }
    }

    fn url(&self) -> &str {
        &self.server.url
    }
}

/// Returns a page with one record, which points to the next page in every paging style at once.
fn page(number: u32) -> Response {
    let records = if number <= PAGE_COUNT { json!([{ "id": number }]) } else { json!([]) };
    let next = (number < PAGE_COUNT).then_some(number + 1);
    let next_url = next.map(|next| format!("?p={next}"));
    let body = json!({ "items": records, "url": next_url, "meta": { "cursor": next } });

    let mut headers = HeaderMap::new();
    if let Some(url) = next_url {
        let link = format!("</?p=1>; rel=\"first\", <{url}>; rel=\"next\"; title=\"nächste\"");
        headers.insert("link", HeaderValue::from_bytes(link.as_bytes()).unwrap());
    }
    (headers, body.to_string()).into_response()
}

/// Returns a response whose connection breaks after a body that is valid JSON.
fn broken_response() -> Response {
    let chunks = stream::iter([Ok("{\"items\":[]}"), Err("cut")]).then(async |chunk| {
        // This lets the server send the first chunk before it sees the error.
        tokio::task::yield_now().await;
        chunk
    });
    Body::from_stream(chunks).into_response()
}

fn too_many_requests(retry_after_seconds: &'static str) -> Response {
    (StatusCode::TOO_MANY_REQUESTS, [("retry-after", retry_after_seconds)]).into_response()
}

/// Collects the dataset `t` once. `source` contains the keys of its `source` table.
async fn collect(env: &TestEnv, source: &str) -> CommandOutput {
    env.write("c.toml", format!("[datasets.t]\nkey = 'id'\nsource = {{ {source} }}"));
    env.run(&format!("{COLLECT_ONCE} --json")).await
}

#[tokio::test]
async fn each_paging_style_reads_every_page_and_one_failed_page_publishes_nothing() {
    let env = TestEnv::start(LAB).await;
    let api = MockApi::start(|request| match (request.path.as_str(), request.page) {
        ("/fails", 7) => StatusCode::NOT_FOUND.into_response(),
        ("/cut", 7) => broken_response(),
        ("/later", _) => too_many_requests("3600"),
        ("/loops", 7..) => page(2),
        (_, number) => page(number),
    })
    .await;
    let url = api.url();

    for paging in [
        "",
        ", next = '/url'",
        ", cursor = { at = '/meta/cursor', param = 'c' }",
        ", page.param = 'p'",
    ] {
        let source = |path| format!("http = '{url}{path}?key=hunter2', at = '/items'{paging}");
        assert_eq!(collect(&env, &source("/")).await.succeeds().json()["records"], 10, "{paging}");

        let output = collect(&env, &source("/fails")).await;
        assert!(!output.stderr.contains("hunter2"));
        output.fails(1, ", page 7: the server answered 404");
        collect(&env, &source("/loops")).await.fails(1, "loop");
    }
    collect(&env, &format!("http = '{url}/cut', at = '/items'")).await.fails(1, ", page 7");
    collect(&env, &format!("http = '{url}/later'")).await.fails(1, "asks to wait 3600 s");
    assert_eq!(env.json("history t").await["versions"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn credentials_go_only_to_the_configured_origin() {
    let env = TestEnv::start(LAB).await;
    let other = MockApi::start(|request| page(request.page)).await;
    let other_url = other.url().to_owned();
    let configured = MockApi::start(move |request| {
        if request.path == "/moved" {
            return (StatusCode::FOUND, [("location", other_url.clone())]).into_response();
        }
        let link = format!("<{other_url}?p=2>; rel=next");
        ([("link", link)], r#"{"items":[{"id":1}]}"#).into_response()
    })
    .await;

    let url = configured.url().replace("//", "//user:password@");
    for path in ["/moved", "/linked"] {
        let source = format!("http = '{url}{path}', at = '/items', headers.X-Key = 'secret'");
        assert_eq!(collect(&env, &source).await.succeeds().json()["records"], 10);
    }
    for header in ["x-key", "authorization"] {
        let has_header = |request: &ApiRequest| request.headers.contains_key(header);
        assert!(configured.requests.lock().iter().all(has_header), "{header}");
        assert!(!other.requests.lock().iter().any(has_header), "{header}");
    }
}

#[tokio::test]
async fn an_http_source_obeys_retry_after_and_uses_etags() {
    /// `id\n1\n`, compressed.
    const GZIPPED_CSV: &[u8] =
        b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\x4c\xe1\x32\xe4\x02\x00\x0f\xe9\x5b\xcd\x05\x00\x00\x00";
    const CSV_HEADERS: [(&str, &str); 3] =
        [("etag", "\"1\""), ("content-type", "text/csv"), ("content-encoding", "gzip")];

    let env = TestEnv::start(LAB).await;
    let api = MockApi::start(|request| {
        let is_conditional = request.headers.contains_key("if-none-match");
        match request.number {
            1 => too_many_requests("1"),
            _ if !is_conditional => (CSV_HEADERS, GZIPPED_CSV).into_response(),
            ..6 => StatusCode::NOT_MODIFIED.into_response(),
            _ => ([("content-type", "application/x-ndjson")], "{\"id\":2}").into_response(),
        }
    })
    .await;
    let url = api.url();
    env.write("c.toml", format!("[datasets.t]\nkey = 'id'\nevery = '50ms'\nsource.http = '{url}'"));

    let collector = env.spawn(COLLECTOR);
    collector.wait_for_log("added=1 changed=0 removed=1").await;
    assert!(!collector.log().contains("WARN"), "{}", collector.log());
    let requests = api.requests.lock();
    assert!(requests[1].received_at - requests[0].received_at >= Duration::from_secs(1));
}

#[tokio::test]
async fn the_output_of_a_command_is_published_only_if_the_command_succeeds() {
    let env = TestEnv::start(LAB).await;
    let collect_script = async |script: &str| {
        env.write("join.sh", script);
        collect(&env, "command = ['sh', 'join.sh', 'hunter2; $HOME'], format = 'csv'").await
    };
    collect_script("printf 'id\\n%s\\n' \"$1\"").await.succeeds();
    collect_script("echo id; echo 1; exit 3").await.fails(1, "sh: it failed with exit status: 3");
    collect_script("echo id; printf '\"cut'; kill -9 $$").await.fails(1, "SIGKILL");
    collect_script("echo id; yes '1,2'").await.fails(2, "the output of sh, line 2");
    collect(&env, "command = ['./missing']").await.fails(1, "./missing: cannot start");
    assert_eq!(env.run("export t").await.succeeds().stdout, "{\"id\":\"hunter2; $HOME\"}\n");
}

fn is_sleeping(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") S "))
}

#[tokio::test]
async fn a_source_that_hangs_times_out_and_does_not_block_other_datasets() {
    let env = TestEnv::start(LAB).await;
    env.write("hang.sh", "sleep 600 & echo $! > child; wait");
    let hanging = "[datasets.hangs]\nkey = 'id'\nevery = '1h'\n\
                   source = { command = ['sh', 'hang.sh'], timeout = '8s' }";
    env.write("c.toml", items_config("50ms") + hanging);
    let collector = env.spawn(COLLECTOR);
    let node = env.start_node("").await;
    // The collector retries after the timeout, and the script then overwrites the file.
    let first_child = wait_for("the script has started its child", async || {
        let line = fs::read_to_string(env.path("child")).ok()?;
        line.strip_suffix('\n').map(String::from)
    })
    .await;

    for revision in [1, 2] {
        items(revision).write(&env);
        items(revision).wait_until_served(&node).await;
    }
    collector.wait_for_log("sh: timed out after 8s").await;
    wait_until("the script's child is killed too", async || !is_sleeping(&first_child)).await;
}

#[tokio::test]
async fn a_file_that_changes_while_it_is_read_publishes_nothing() {
    let env = TestEnv::start(LAB).await;
    env.write("first.csv", "id\n1\n");
    let first = env.path("first.csv");
    // The second file is a pipe. The collector blocks on it while the test changes the first file.
    let second = env.path("second.csv");
    let mut mkfifo = Command::new("mkfifo");
    mkfifo.arg(&second);
    CommandOutput::capture(mkfifo).await.succeeds();
    let writer = thread::spawn(move || {
        let mut pipe = OpenOptions::new().write(true).open(second)?;
        OpenOptions::new().append(true).open(first)?.write_all(b"2\n")?;
        pipe.write_all(b"id\n3\n")
    });

    let output = collect(&env, "file = ['first.csv', 'second.csv']").await;
    output.fails(1, "first.csv: the file changed");
    writer.join().unwrap().unwrap();
    assert_eq!(env.json("status").await["datasets"], json!({}));
}
