//! Indexes, fresh reads, watching, the library, metrics and the status page.

use std::{io::Read, process::Command};

use serde_json::{Value, json};
use snapsync_node::http;
use snapsync_tests::harness::{Answer, Node, Run, Signal, TestEnv, until};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{LAB, config, items};

#[tokio::test]
async fn indexes_cover_nested_fields_and_arrays_and_switch_with_the_data() {
    let env = TestEnv::start(LAB).await;
    let publish = async |records: Value, flags: &str| {
        env.write("t.json", records.to_string());
        env.run(&format!("publish t t.json --key id --wait {flags}")).await
    };
    let node = env.node("").await;
    let keys = async |filter: &str| {
        let (mut keys, mut cursor) = (Vec::new(), json!(""));
        while let Some(next) = cursor.as_str() {
            let mut page = node
                .get(&format!("/v1/datasets/t/records?limit=1&{filter}&cursor={next}"))
                .await
                .json();
            keys.extend(
                page["records"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|record| record["key"].as_str().unwrap().to_owned()),
            );
            cursor = page["next"].take();
        }
        keys.sort();
        keys.join(" ")
    };
    let record = |id, code, tags: &[&str], zone| json!({ "id": id, "code": code, "tags": tags, "at": { "zone": zone } });
    let records =
        [record(1, "A/B", &["x", "y"], 7), record(2, "", &["x", "x"], 8), record(3, "", &[], 7)];
    publish(json!(records), "--index tags --index at.zone --unique code").await.ok();
    assert_eq!(
        [keys("index=tags&value=x").await, keys("index=at.zone&value=7").await],
        ["1 2", "1 3"]
    );
    assert_eq!(node.get("/v1/datasets/t/by/code/A%2FB").await.json(), records[0]);

    publish(json!([record(1, "C", &["y"], 7), records[1], record(4, "A/B", &["x"], 9)]), "")
        .await
        .ok();
    assert_eq!(
        [keys("index=tags&value=x").await, keys("index=at.zone&value=7").await],
        ["2 4", "1"]
    );
    assert_eq!(node.get("/v1/datasets/t/by/code/A%2FB").await.json()["id"], 4);
    for (path, status) in
        [("by/code/none", 404), ("by/tags/x", 400), ("by/id/1", 400), ("records?index=tags", 400)]
    {
        assert_eq!(node.get(&format!("/v1/datasets/t/{path}")).await.status, status, "{path}");
    }
    let first = node.get("/v1/datasets/t/records?limit=1&index=tags&value=x").await.json();
    let unfiltered = format!("/v1/datasets/t/records?cursor={}", first["next"].as_str().unwrap());
    assert_eq!(node.get(&unfiltered).await.status, 400);
    let repeated =
        publish(json!([record(1, "C", &[], 0), record(2, "C", &[], 0)]), "--force").await;
    repeated.fails(2, "\"code\" is \"C\" in two records, with the keys \"1\" and \"2\"");
}

#[tokio::test]
async fn min_version_waits_for_a_write_and_gives_up_on_one_that_never_comes() {
    let env = TestEnv::start(LAB).await;
    env.redis.tell("ACL SETUSER default -subscribe").await;
    items(1).publish(&env).await;
    let node = env.node("--poll 1h").await.ready().await;
    let version = items(2).publish(&env).await;
    let read = async |version: u64| {
        node.get(&format!("/v1/datasets/items/records/0?min_version={version}")).await
    };
    assert_eq!(node.record("items", "0").await.json()["revision"], 1);
    assert_eq!(read(version).await.json()["revision"], 2);
    assert_eq!(read(version + 1).await.json()["error"]["code"], "version_not_reached");
}

#[tokio::test]
async fn watch_tells_of_each_version_until_the_node_drains() {
    let env = TestEnv::start(LAB).await;
    let first = items(1).publish(&env).await;
    let mut node = env.node("").await.ready().await;
    let mut events =
        node.client.get(format!("{}/v1/datasets/items/watch", node.url)).send().await.unwrap();
    let mut next = async || {
        let event = String::from_utf8(events.chunk().await.unwrap()?.into()).unwrap();
        event.lines().find_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok())
    };
    assert_eq!(next().await, Some(json!({ "version": first, "records": 500 })));
    let second = items(2).publish(&env).await;
    assert_eq!(next().await.unwrap()["version"], second);
    env.run("delete items").await.ok();
    assert_eq!(next().await.unwrap()["deleted"], true);
    node.process.signal(Signal::TERM);
    assert_eq!((next().await, node.process.exit().await), (None, Some(0)));
}

#[tokio::test]
async fn a_listing_is_compressed_for_clients_that_accept_it() {
    let env = TestEnv::start(LAB).await;
    items(1).publish(&env).await;
    let node = env.node("").await.ready().await;
    let client =
        reqwest::Client::builder().no_proxy().no_gzip().tls_certs_only([]).build().unwrap();
    let list = async |accepted| {
        let request = client
            .get(format!("{}/v1/datasets/items/records", node.url))
            .header("accept-encoding", accepted);
        request.send().await.unwrap().bytes().await.unwrap()
    };
    let (plain, packed, mut unpacked) =
        (list("gzip;q=0").await, list("br, GZIP;q=0.5").await, Vec::new());
    flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut unpacked).unwrap();
    assert!(unpacked == plain && packed.len() < plain.len() / 2);
}

#[tokio::test]
async fn an_application_embeds_a_node_and_mounts_its_routes() {
    let env = TestEnv::start(LAB).await;
    let node = snapsync_node::Node::connect(&env.url).unwrap();
    let (version, ()) = tokio::join!(items(1).publish(&env), node.ready());
    let first = node.snapshot("items").unwrap();
    let (second, _) = tokio::join!(node.next("items", first.version()), items(2).publish(&env));
    let revision = |snapshot: &snapsync_node::Snapshot| {
        snapshot.get("0").unwrap().parse::<Value>().unwrap()["revision"].take()
    };
    assert_eq!(
        (first.version().0, revision(&first), revision(&second.unwrap())),
        (version, json!(1), json!(2))
    );

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let base = format!("http://{}/data", listener.local_addr().unwrap());
    let app = axum::Router::new().nest("/data", http::router(&node));
    let _server = AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, app).into_future()));
    env.redis.tell("FLUSHALL").await;
    let left = node.clone();
    node.stop().await;
    assert!(!left.is_ready() && left.next("items", snapsync_node::Version::MAX).await.is_err());
    items(2).reaches(&env.node(&format!("--peer {base}")).await).await;
}

#[tokio::test]
async fn metrics_cover_the_documented_alerts_and_logs_can_be_json() {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", "collector.listen = '127.0.0.1:0'\n".to_owned() + &config("1h"));
    items(1).write(&env);
    let (collector, node) =
        (env.spawn("collector -c c.toml --log-format json"), env.node("--max-memory 1GB").await);
    let version = items(1).reaches(&node).await;
    for path in ["/v1/datasets/items/records/1", "/v1/datasets/a%22b/records/1", "/no%0Awhere"] {
        node.get(path).await;
    }
    let published: Value = collector.says("\"published\"").await.1.parse().unwrap();
    assert_eq!((&published["level"], &published["records"]), (&json!("INFO"), &json!(500)));

    let started: Value = collector.says("probes are at").await.1.parse().unwrap();
    let probes = started["message"].as_str().unwrap().rsplit(' ').next().unwrap();
    let collected = Answer::to(node.client.get(format!("{probes}/metrics"))).await.unwrap().text;
    let text = node.get("/metrics").await.text + &collected;
    for line in [
        &format!("snapsync_node_version{{dataset=\"items\"}} {version}"),
        "snapsync_node_apply_seconds_count 1",
        "snapsync_node_requests_total{route=\"none\",status=\"404\"} 1",
        "snapsync_collector_collections_total{dataset=\"items\",result=\"published\"} 1",
    ] {
        assert!(text.contains(line), "{line} in {text}");
    }
    assert!(!text.contains("where") && !text.contains("a%22b"));
    has_what_the_alerts_use(&text, "snapsync_node_");
    has_what_the_alerts_use(&text, "snapsync_collector_");
}

pub(crate) fn has_what_the_alerts_use(metrics: &str, prefix: &str) {
    let words = include_str!("../../example/alerts.yml").split([' ', '(', '{', '[', '\n']);
    let names: Vec<_> = words.filter(|word| word.starts_with(prefix)).collect();
    assert!(!names.is_empty());
    for name in names {
        assert!(
            metrics.contains(&format!("# TYPE {} ", name.trim_end_matches("_total"))),
            "{name}"
        );
    }
}

/// The page's markup once its script has run.
async fn rendered(env: &TestEnv, node: &Node, place: &str) -> String {
    let mut chromium = Command::new("chromium");
    chromium.args("--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
        --disable-sync --no-proxy-server --virtual-time-budget=1500 --dump-dom".split_whitespace());
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium
        .arg(format!("--user-data-dir={}", env.path("browser").display()))
        .arg(format!("{}/{place}", node.url));
    Run::of(chromium).await.ok().stdout.split("<style>").next().unwrap().into()
}

#[tokio::test]
async fn the_status_page_keeps_text_as_text_and_works_without_redis() {
    let mut env = TestEnv::start(LAB).await;
    env.write("t.jsonl", r#"{"id":"<b>\n","html":"<img src=x>","n":1.10}"#);
    env.run("publish t t.jsonl --key id").await.ok();
    env.write("t.jsonl", "");
    env.run("publish t t.jsonl --key id").await.fails(3, "held");
    let node = env.node("--name <i>edge").await.ready().await;
    until("it has reported", async || env.run("status").await.stdout.contains("current")).await;

    let place = "#dataset=t&key=%3Cb%3E%0A";
    let page = rendered(&env, &node, place).await;
    for text in [
        "snapsync approve t",
        ">&lt;i&gt;edge</td>",
        "class=\"bar\"",
        "&lt;img src=x&gt;",
        "\"n\": 1.10",
    ] {
        assert!(page.contains(text), "{text} in {page}");
    }
    let locked = rendered(&env, &env.node("--token secret").await, "").await;
    assert!(
        locked.contains("<form id=\"login\" class=\"card\">") && !locked.contains("approve"),
        "{locked}"
    );

    env.redis.process.kill();
    until("it notices", async || node.get("/health").await.json()["redis"] == "unreachable").await;
    let page = rendered(&env, &node, place).await;
    assert!(page.contains("Redis is down") && page.contains("\"n\": 1.10"), "{page}");
}

#[tokio::test]
async fn a_rollback_to_records_with_repeats_does_not_call_their_field_unique() {
    let env = TestEnv::start(LAB).await;
    let publish = async |csv: &str, flags: &str| {
        env.write("t.csv", csv);
        env.run(&format!("publish t t.csv --key id {flags}")).await
    };
    publish("id,u\n1,a\n2,a\n", "").await.ok();
    assert!(
        publish("id,u\n1,a\n2,b\n", "--unique u --index typo")
            .await
            .ok()
            .stderr
            .contains("\"typo\"")
    );
    env.run("rollback t").await.ok();
    assert_eq!(env.node("").await.ready().await.get("/v1/datasets/t/by/u/a").await.status, 400);
    publish("id,u\n1,a\n2,a\n", "--unique u --force").await.fails(2, "two records");
}
