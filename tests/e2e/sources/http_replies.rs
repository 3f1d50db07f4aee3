//! HTTP replies that have the status 200, but do not simply contain the whole dataset.

use std::{convert::Infallible, io::Write};

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures_util::{StreamExt, stream};
use snapsync_tests::harness::{CommandOutput, TestEnv, wait_until};

use super::{MockApi, collect};
use crate::support::{COLLECTOR, LAB};

const TWO_RECORDS: &str = r#"[{"id":1},{"id":2}]"#;
const THIRD_RECORD: &str = r#"[{"id":3}]"#;
const BY_NUMBER: &str = "at = '/data', page.param = 'p'";

/// A reply's `Link` header, which is left out if it is empty, and its body.
type Reply<'a> = (&'a str, &'a str);

/// Runs `check` on an API that sends `replies` in order, and then repeats the last one.
async fn check(env: &TestEnv, settings: &str, replies: &[Reply<'_>]) -> CommandOutput {
    let replies: Vec<_> =
        replies.iter().map(|&(link, body)| (link.to_owned(), body.to_owned())).collect();
    let api = MockApi::start(move |request| {
        let (link, body) = replies[request.number.min(replies.len()) - 1].clone();
        if link.is_empty() {
            body.into_response()
        } else {
            ([("link", link)], body).into_response()
        }
    })
    .await;
    check_url(env, &format!("{}/?key=hunter2", api.url()), settings).await
}

async fn check_url(env: &TestEnv, url: &str, settings: &str) -> CommandOutput {
    let source = format!("http = '{url}', {settings}");
    env.write("c.toml", format!("[datasets.t]\nkey = 'id'\nsource = {{ {source} }}"));
    env.run("check -c c.toml --json").await
}

#[track_caller]
fn assert_records(output: CommandOutput, expected: u64) {
    assert_eq!(output.succeeds().json()["records"], expected);
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_failure_in_the_body_is_retried_and_never_ends_the_data() {
    let env = TestEnv::start(LAB).await;
    let first = ("", r#"{"code":0,"page":1,"data":[{"id":1},{"id":2}],"next":"/b"}"#);
    let limited = ("", r#"{"code":429,"data":null}"#);
    let second = ("", r#"{"code":0,"page":2,"data":[{"id":3}],"errors":[]}"#);
    let end = ("", r#"{"code":0,"page":3,"data":null}"#);
    assert_records(check(&env, BY_NUMBER, &[first, limited, second, end]).await, 3);
    assert_records(check(&env, BY_NUMBER, &[first, ("", "")]).await, 2);

    let by_url = "at = '/data', next = '/next'";
    let empty = ("", r#"{"code":0,"data":[],"next":"/c"}"#);
    assert_records(check(&env, by_url, &[first, empty, second]).await, 3);
    let failed = ("", r#"{"data":null,"errors":[{"message":"no backend for hunter2"}]}"#);
    let output = check(&env, by_url, &[first, failed]).await.fails(1, "no backend for");
    assert!(!output.stderr.contains("hunter2"), "{}", output.stderr);
    output.fails(1, "`ignore_body_errors = true`");

    let unusual = ("", r#"{"errcode":1000,"data":[{"id":1}]}"#);
    assert_records(check(&env, "at = '/data', ignore_body_errors = true", &[unusual]).await, 1);

    let linked = ("</b>; rel=next", TWO_RECORDS);
    assert_records(check(&env, "", &[linked, ("", ""), ("", THIRD_RECORD)]).await, 3);
    check(&env, "", &[linked, ("", "")]).await.fails(1, "the body is empty");
}

#[tokio::test]
async fn a_reply_of_one_object_is_a_record_only_if_the_settings_say_so() {
    let env = TestEnv::start(LAB).await;
    let object = ("", r#"{"id":401,"message":"token expired"}"#);
    let refusal = "one object where an array of records was expected";
    check(&env, "", &[object]).await.fails(2, refusal).fails(2, "jsonl");
    check(&env, "", &[("</b>; rel=next", TWO_RECORDS), object]).await.fails(2, refusal);

    assert_records(check(&env, "format = 'jsonl'", &[object]).await, 1);
    assert_records(check(&env, "at = ''", &[("", "{\n\"id\": 1\n}")]).await, 1);
    assert_records(check(&env, "", &[("", r#"[{"id":404,"error":"Not Found"}]"#)]).await, 1);
}

#[tokio::test]
async fn an_unusual_link_header_is_followed_or_refused() {
    let env = TestEnv::start(LAB).await;
    for link in ["</b>; rel='next'", "/b; rel=\"next\""] {
        assert_records(check(&env, "", &[(link, TWO_RECORDS), ("", THIRD_RECORD)]).await, 3);
    }
    check(&env, "", &[("</b; rel=next", TWO_RECORDS)]).await.fails(1, "`Link` header");
}

#[tokio::test]
async fn every_member_of_a_gzip_reply_is_read_and_a_cut_one_is_retried() {
    let env = TestEnv::start(LAB).await;
    let api = MockApi::start(|request| {
        let mut body = [gzip("{\"id\":1}\n{\"id\":2}\n"), gzip("{\"id\":3}\n")].concat();
        if request.number == 2 {
            body.truncate(body.len() - 4);
        }
        ([("content-encoding", "gzip")], body).into_response()
    })
    .await;
    let url = format!("{}/a.jsonl", api.url());
    assert_records(check_url(&env, &url, "").await, 3);
    assert_records(check_url(&env, &url, "").await, 3);
    let requests = api.requests.lock();
    assert_eq!(requests.len(), 3);
    assert_eq!(requests[0].headers["accept-encoding"], "gzip");
}

/// Returns a reply that sends `chunk` a hundred times, and then neither continues nor ends.
fn unending_reply(content_encoding: &'static str, chunk: Bytes) -> Response {
    let chunks = stream::repeat(Ok::<_, Infallible>(chunk)).take(100).chain(stream::pending());
    ([("content-encoding", content_encoding)], Body::from_stream(chunks)).into_response()
}

#[tokio::test]
async fn an_endless_line_is_refused_at_the_record_limit_before_the_reply_ends() {
    let env = TestEnv::start(LAB).await;
    let text = "x".repeat(1 << 20);
    let packed = Bytes::from(gzip(&text));
    let plain = Bytes::from(text);
    let api = MockApi::start(move |request| match request.path.as_str() {
        "/gzip" => unending_reply("gzip", packed.clone()),
        _ => unending_reply("identity", plain.clone()),
    })
    .await;
    for (path, format) in [("plain", "jsonl"), ("gzip", "jsonl"), ("gzip", "csv"), ("gzip", "json")]
    {
        let source = format!("http = '{}/{path}', format = '{format}', timeout = '40s'", api.url());
        collect(&env, &source).await.fails(2, "`limits.record`");
    }
}

#[tokio::test]
async fn paging_that_never_starts_draws_one_warning() {
    let env = TestEnv::start(LAB).await;
    let page = ("", r#"{"data":[{"id":1}],"next_url":"/b"}"#);
    let output = check(&env, "at = '/data', next = '/nexturl'", &[page]).await.succeeds();
    assert!(output.stderr.contains("/nexturl"), "{}", output.stderr);

    let complete = ("", r#"{"data":[{"id":1}],"next":null,"has_more":false}"#);
    for settings in ["at = '/data'", "at = '/data', next = '/next'"] {
        assert_eq!(check(&env, settings, &[complete]).await.succeeds().stderr, "");
    }

    let api = MockApi::start(|_| r#"{"data":[{"id":1}],"has_more":true}"#.into_response()).await;
    let source = format!("{{ http = '{}', at = '/data' }}", api.url());
    env.write("c.toml", format!("[datasets.t]\nkey = 'id'\nevery = '50ms'\nsource = {source}"));
    let collector = env.spawn(COLLECTOR);
    collector.wait_for_log("published").await;
    wait_until("it has collected again", async || api.requests.lock().len() > 3).await;
    assert_eq!(collector.log_count("has_more"), 1);
}
