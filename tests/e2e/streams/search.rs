//! A search index as a target: TLS, logins, and bulk requests that partly fail.

use std::{fs, sync::Arc};

use axum::{
    Json, Router,
    body::to_bytes,
    extract::{Request, State},
    http::StatusCode,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use snapsync_tests::harness::{Certificates, OpenSearch, Process, wait_until};

use super::search_index::check_changes_to_indexes;
use super::support::{CHECK, Shop, indexed_items, route_config, wait_for_route, wait_for_rows};
use crate::support::HttpServer;

const EXAMPLE_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../example/search");
/// The `Authorization` header for the login `sync:hunter2`.
const AUTHORIZATION: &str = "Basic c3luYzpodW50ZXIy";

/// A proxy in front of OpenSearch. It requires a login, and can reject an item of a bulk request.
#[derive(Clone)]
struct Gateway {
    search_url: String,
    /// How many more bulk requests get the status 429 for their first item.
    pending_rejections: Arc<Mutex<u32>>,
}

impl Gateway {
    /// Uses up one pending rejection. Returns false if there is none.
    fn take_rejection(&self) -> bool {
        let mut pending = self.pending_rejections.lock();
        if *pending == 0 {
            return false;
        }
        *pending -= 1;
        true
    }
}

async fn forward(
    State(gateway): State<Gateway>,
    request: Request,
) -> Result<(StatusCode, Json<Value>), StatusCode> {
    let (head, body) = request.into_parts();
    if head.headers.get("authorization").is_none_or(|login| login != AUTHORIZATION) {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let body = to_bytes(body, usize::MAX).await.unwrap();
    let mut lines: Vec<_> = str::from_utf8(&body).unwrap().split_inclusive('\n').collect();
    let has_several_items = head.uri.path().ends_with("_bulk") && lines.len() > 2;
    let rejects_first_item = has_several_items && gateway.take_rejection();
    if rejects_first_item {
        // A delete has one line. Other actions have a second line with the document.
        let item_lines = if lines[0].starts_with(r#"{"delete""#) { 1 } else { 2 };
        lines.drain(..item_lines);
    }

    let url = format!("{}{}", gateway.search_url, head.uri);
    let request = reqwest::Client::new().request(head.method, url).body(lines.concat());
    let response = request.header("content-type", "application/json").send().await.unwrap();
    let status = response.status();
    let mut reply: Value = response.json().await.unwrap();
    if rejects_first_item {
        let rejection = json!({ "index": { "status": 429, "error": { "type": "busy" } } });
        reply["items"].as_array_mut().unwrap().insert(0, rejection);
    }
    Ok((status, Json(reply)))
}

#[tokio::test]
async fn an_index_behind_tls_gets_busy_items_again_and_refused_items_are_parked() {
    let (shop, search, certificates) =
        tokio::join!(Shop::start(), OpenSearch::start(), Certificates::new());
    let env = &shop.env;
    let mappings = json!({ "mappings": { "properties": { "name": { "type": "integer" } } } });
    search.request("PUT /items", mappings).await;
    let gateway = Gateway { search_url: search.url(), pending_rejections: Mutex::new(1).into() };
    let server =
        HttpServer::start(Router::new().fallback(forward).with_state(gateway.clone())).await;
    let (tls_port, _tls_proxy) = certificates.start_tls_proxy(server.port).await;
    let configure = |login: &str, ca: &str| {
        let url = format!("https://{login}@127.0.0.1:{tls_port}");
        let target = format!("target = {{ search = '{url}', index = 'items', ca = '{ca}' }}");
        shop.configure(&route_config(
            "items",
            &format!("table = 'shop.item'\nkey = 'id'\n{target}"),
        ));
    };
    let wait_until_indexed = async |query| {
        wait_for_rows(&shop.query(query).await, async || indexed_items(&search).await).await;
    };

    configure("sync:hunter2", &shop.database.certificates.ca);
    env.run(CHECK).await.fails(1, "certificate");
    configure("sync:hunter3", &certificates.ca);
    assert!(!env.run(CHECK).await.fails(2, "401").stderr.contains("hunter"));
    configure("sync:hunter2", &certificates.ca);

    // The index refuses the item 5, because its name is not an integer.
    shop.execute("INSERT INTO item SELECT seq, 0, IF(seq = 5, 'five', seq), 1 FROM seq_1_to_20")
        .await;
    let mut stream = shop.start_stream().await;
    wait_until_indexed("SELECT * FROM item WHERE id <> 5").await;
    *gateway.pending_rejections.lock() += 1;
    shop.execute("DELETE FROM item WHERE id > 10").await;
    wait_until_indexed("SELECT * FROM item WHERE id <> 5").await;
    assert_eq!(*gateway.pending_rejections.lock(), 0);

    wait_for_route(env, "items", |route| route["parked"] == 1 && route["backlog"] == 0).await;
    let parked = env.run("parked -c s.toml list").await.succeeds().stdout;
    assert!(parked.contains("items/5") && parked.contains("mapper_parsing_exception"), "{parked}");
    env.run("parked -c s.toml retry").await.fails(3, "1 parked again");
    shop.execute_unlogged("UPDATE item SET name = '5' WHERE id = 5").await;
    assert_eq!(env.json("parked -c s.toml retry items/5").await["delivered"], 1);
    wait_until_indexed("SELECT * FROM item").await;
    stream.terminate().await;

    // These checks share this test's servers, because they are slow to start.
    check_changes_to_indexes(&shop, &search).await;
    check_example(&shop, &search).await;
}

/// Runs the search example as its README describes.
async fn check_example(shop: &Shop, search: &OpenSearch) {
    shop.execute(&fs::read_to_string(format!("{EXAMPLE_DIR}/shop.sql")).unwrap()).await;
    let mut command = shop.env.command(&format!("stream -c {EXAMPLE_DIR}/snapsync.toml"));
    command.env("DATABASE", shop.database.url()).env("SEARCH", search.url());
    let _stream = Process::spawn(command);
    let wait_for_field = async |field: &str, value: Value| {
        wait_until(&format!("{field} is {value}"), async || {
            search.request("GET /goods/_doc/1", Value::Null).await["_source"][field] == value
        })
        .await;
    };

    wait_for_field("stock", json!(12)).await;
    for (change, field, value) in [
        ("UPDATE mall.price SET price = 7.5 WHERE goods_id = 1", "price", json!(7.5)),
        ("UPDATE mall.goods SET on_sale = 0 WHERE id = 1", "on_sale", json!(0)),
        ("DELETE FROM mall.stock WHERE goods_id = 1", "stock", json!(0)),
        ("DELETE FROM mall.goods WHERE id = 1", "id", Value::Null),
    ] {
        shop.execute(change).await;
        wait_for_field(field, value).await;
    }
}
