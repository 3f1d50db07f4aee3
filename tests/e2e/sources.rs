//! HTTP APIs, commands and files as sources.

use std::{fs::OpenOptions, io::Write, sync::Arc, time::Duration};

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
use snapsync_tests::harness::{Run, TestEnv, until};
use tokio::{net::TcpListener, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{LAB, config, items};

/// A local server that answers by a function of the path, the number at its end, and the headers.
struct Api {
    url: String,
    requests: Arc<Mutex<Vec<HeaderMap>>>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

impl Api {
    async fn start(
        answer: impl Fn(&str, u32, &HeaderMap) -> Response + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, answer) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::new(answer));
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let log = requests.clone();
        let router = Router::new().fallback(async move |request: Request| {
            log.lock().push(request.headers().clone());
            let number =
                request.uri().query().and_then(|query| query.rsplit('=').next()?.parse().ok());
            answer(request.uri().path(), number.unwrap_or(1), request.headers())
        });
        Self {
            url,
            requests,
            _task: AbortOnDropHandle::new(tokio::spawn(
                axum::serve(listener, router).into_future(),
            )),
        }
    }
}

async fn collect(env: &TestEnv, source: &str) -> Run {
    env.write("c.toml", format!("[datasets.t]\nkey = 'id'\nsource = {{ {source} }}"));
    env.run("collector -c c.toml --once --json").await
}

/// Page `n` of ten, in every style at once.
fn page(n: u32) -> Response {
    let next = (n < 10).then_some(n + 1);
    let records: Vec<_> = (n <= 10).then(|| json!({ "id": n })).into_iter().collect();
    let body = json!({ "items": records, "url": next.map(|n| format!("?p={n}")), "meta": { "cursor": next } });
    let link = next.map(|n| {
        [("link", format!("</?p=1>; rel=\"first\", <?p={n}>; rel=\"next\"; title=\"nächste\""))]
    });
    let link =
        link.map(|[(name, text)]| [(name, HeaderValue::from_bytes(text.as_bytes()).unwrap())]);
    (link, body.to_string()).into_response()
}

#[tokio::test]
async fn all_four_kinds_of_paging_read_every_page_and_a_failed_one_spoils_all() {
    let env = TestEnv::start(LAB).await;
    let api = Api::start(|path, n, _| match (path, n) {
        ("/fails", 7) => StatusCode::NOT_FOUND.into_response(),
        ("/cut", 7) => {
            let pieces = stream::iter([Ok("{\"items\":[]}"), Err("cut")]).then(async |piece| {
                tokio::task::yield_now().await;
                piece
            });
            Body::from_stream(pieces).into_response()
        }
        ("/later", _) => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "3600")]).into_response(),
        ("/loops", 7..) => page(2),
        _ => page(n),
    })
    .await;
    for paging in [
        "",
        ", next = '/url'",
        ", cursor = { at = '/meta/cursor', param = 'c' }",
        ", page.param = 'p'",
    ] {
        let source =
            |path| format!("http = '{}{path}?key=hunter2', at = '/items'{paging}", api.url);
        assert_eq!(collect(&env, &source("/")).await.ok().json()["records"], 10, "{paging}");
        let failed =
            collect(&env, &source("/fails")).await.fails(1, ", page 7: the server answered 404");
        assert!(!failed.stderr.contains("hunter2"));
        collect(&env, &source("/loops")).await.fails(1, "loop");
    }
    collect(&env, &format!("http = '{}/cut', at = '/items'", api.url)).await.fails(1, ", page 7");
    collect(&env, &format!("http = '{}/later'", api.url)).await.fails(1, "asks to wait 3600 s");
    assert_eq!(env.json("history t").await["versions"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn credentials_go_only_to_the_configured_origin() {
    let (env, other) = (TestEnv::start(LAB).await, Api::start(|_, n, _| page(n)).await);
    let elsewhere = other.url.clone();
    let home = Api::start(move |path, _, _| match path {
        "/moved" => (StatusCode::FOUND, [("location", elsewhere.clone())]).into_response(),
        _ => ([("link", format!("<{elsewhere}?p=2>; rel=next"))], r#"{"items":[{"id":1}]}"#)
            .into_response(),
    })
    .await;
    for path in ["/moved", "/linked"] {
        let url = home.url.replace("//", "//user:password@");
        let source = format!("http = '{url}{path}', at = '/items', headers.X-Key = 'secret'");
        assert_eq!(collect(&env, &source).await.ok().json()["records"], 10);
    }
    let secrets =
        |headers: &HeaderMap| ["x-key", "authorization"].map(|name| headers.contains_key(name));
    assert!(home.requests.lock().iter().all(|headers| secrets(headers) == [true, true]));
    assert!(other.requests.lock().iter().all(|headers| secrets(headers) == [false, false]));
}

#[tokio::test]
async fn a_busy_server_is_asked_again_later_and_an_unchanged_page_is_not_sent_again() {
    /// `id\n1\n`, compressed.
    const GZIP: &[u8] =
        b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\x4c\xe1\x32\xe4\x02\x00\x0f\xe9\x5b\xcd\x05\x00\x00\x00";
    let (env, times) = (TestEnv::start(LAB).await, Arc::<Mutex<Vec<_>>>::default());
    let seen = times.clone();
    let api = Api::start(move |_, _, headers| {
        seen.lock().push(Instant::now());
        match (seen.lock().len(), headers.get("if-none-match")) {
            (1, _) => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
            (_, None) => (
                [("etag", "\"1\""), ("content-type", "text/csv"), ("content-encoding", "gzip")],
                GZIP,
            )
                .into_response(),
            (..6, Some(_)) => StatusCode::NOT_MODIFIED.into_response(),
            _ => ([("content-type", "application/x-ndjson")], "{\"id\":2}").into_response(),
        }
    })
    .await;
    env.write(
        "c.toml",
        format!("[datasets.t]\nkey = 'id'\nevery = '50ms'\nsource.http = '{}'", api.url),
    );
    let collector = env.spawn("collector -c c.toml");
    collector.says("added=1 changed=0 removed=1").await;
    assert!(!collector.log().contains("WARN"), "{}", collector.log());
    let times = times.lock();
    assert!(times[1] - times[0] >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_command_publishes_only_if_it_succeeds() {
    let env = TestEnv::start(LAB).await;
    let run = async |script: &str| {
        env.write("join.sh", script);
        collect(&env, "command = ['sh', 'join.sh', 'hunter2; $HOME'], format = 'csv'").await
    };
    run("printf 'id\\n%s\\n' \"$1\"").await.ok();
    run("echo id; echo 1; exit 3").await.fails(1, "sh: it failed with exit status: 3");
    run("echo id; printf '\"cut'; kill -9 $$").await.fails(1, "SIGKILL");
    run("echo id; yes '1,2'").await.fails(2, "the output of sh, line 2");
    collect(&env, "command = ['./missing']").await.fails(1, "./missing: cannot start");
    assert_eq!(env.run("export t").await.ok().stdout, "{\"id\":\"hunter2; $HOME\"}\n");
}

#[tokio::test]
async fn a_source_that_hangs_times_out_and_holds_up_no_other() {
    let env = TestEnv::start(LAB).await;
    env.write("hang.sh", "sleep 600 & echo $! > child; wait");
    let hanging = "[datasets.hangs]\nkey = 'id'\nevery = '1h'\nsource = { command = ['sh', 'hang.sh'], timeout = '8s' }";
    env.write("c.toml", config("50ms") + hanging);
    let (collector, node) = (env.spawn("collector -c c.toml"), env.node("").await);
    for revision in [1, 2] {
        items(revision).write(&env);
        items(revision).reaches(&node).await;
    }
    collector.says("sh: timed out after 8s").await;
    let child = std::fs::read_to_string(env.path("child")).unwrap();
    let state =
        || std::fs::read_to_string(format!("/proc/{}/stat", child.trim())).unwrap_or_default();
    until("what it started is killed too", async || !state().contains(") S ")).await;
}

#[tokio::test]
async fn a_file_that_changes_while_it_is_read_publishes_nothing() {
    let env = TestEnv::start(LAB).await;
    env.write("first.csv", "id\n1\n");
    // The collector waits at this pipe, which gives the test its moment.
    Run::of({
        let mut mkfifo = std::process::Command::new("mkfifo");
        mkfifo.arg(env.path("second.csv"));
        mkfifo
    })
    .await
    .ok();
    let (first, second) = (env.path("first.csv"), env.path("second.csv"));
    let writer = std::thread::spawn(move || {
        let mut pipe = OpenOptions::new().write(true).open(second)?;
        OpenOptions::new().append(true).open(first)?.write_all(b"2\n")?;
        pipe.write_all(b"id\n3\n")
    });
    collect(&env, "file = ['first.csv', 'second.csv']")
        .await
        .fails(1, "first.csv: the file changed");
    writer.join().unwrap().unwrap();
    assert_eq!(env.json("status").await["datasets"], json!({}));
}
