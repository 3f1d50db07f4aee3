//! Documents from several tables, and a search server's partial failures.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Json, Router,
    extract::{Request, State},
    http::StatusCode,
    routing::post,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use snapsync_tests::harness::{Certificates, Engine, Process, Search, until};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{Shop, becomes, export, route_status, targets::Target};

async fn serve(router: Router) -> (u16, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    (
        port,
        AbortOnDropHandle::new(tokio::spawn(async {
            axum::serve(listener, router).await.unwrap()
        })),
    )
}

/// A user's service. It leaves out a key that it has no entry for, and fails on one whose entry is `false`.
#[derive(Default)]
struct Service {
    documents: BTreeMap<String, Value>,
    asked: Vec<String>,
}

async fn look_up(
    State(service): State<Arc<Mutex<Service>>>,
    Json(body): Json<Value>,
) -> Result<Json<Value>, StatusCode> {
    let (mut service, keys) =
        (service.lock(), serde_json::from_value::<Vec<String>>(body["keys"].clone()).unwrap());
    service.asked.extend(keys.clone());
    let records: BTreeMap<_, _> =
        keys.iter().filter_map(|key| service.documents.get_key_value(key)).collect();
    if records.values().any(|record| **record == false) {
        return Err(StatusCode::INTERNAL_SERVER_ERROR);
    }
    Ok(Json(json!({ "records": records })))
}

#[tokio::test]
async fn only_an_explicit_absence_deletes_and_a_patch_asks_nothing() {
    let (shop, service) =
        (Shop::open(Engine::Mariadb, "").await, Arc::new(Mutex::new(Service::default())));
    let (port, _server) =
        serve(Router::new().route("/docs", post(look_up)).with_state(service.clone())).await;
    let document = |id: u32, note: &str| json!({ "id": id, "price": 1, "note": note });
    let offer =
        |id: u32, document: Value| service.lock().documents.insert(id.to_string(), document);
    (1..5).for_each(|id| _ = offer(id, document(id, "first")));
    shop.stock(1..5).await;
    shop.run("CREATE TABLE note (id INT PRIMARY KEY, item INT); INSERT INTO note VALUES (10, 1), (20, 2)").await;
    shop.configure(&format!(
        "[streams.shop.routes.items]\ntables = [{{ table = 'shop.item', key = 'id' }}, {{ table = 'shop.note', key = 'item' }}]\n\
         fetch.http = 'http://127.0.0.1:{port}/docs'\npatch = ['price']\ntarget.dataset = 'items'"
    ));
    let _stream = shop.stream().await;
    let has = async |id: &str, expected: Value| {
        until(&format!("{id} is {expected}"), async || {
            export(&shop.env, "items").await.get(id).unwrap_or(&Value::Null) == &expected
        })
        .await;
    };
    has("4", document(4, "first")).await;

    service.lock().asked.clear();
    shop.run("UPDATE item SET price = 8 WHERE id = 4").await;
    has("4", json!({ "id": 4, "price": 8, "note": "first" })).await;
    assert_eq!(service.lock().asked, [""; 0]);

    service.lock().documents.remove("2");
    offer(1, document(1, "no note"));
    offer(3, false.into());
    offer(4, Value::Null);
    shop.run("BEGIN; DELETE FROM note; DELETE FROM item WHERE id > 2; COMMIT").await;
    has("1", document(1, "no note")).await;
    has("4", Value::Null).await;
    route_status(&shop.env, "items", |route| route["backlog"] == 2 && route["error"].is_string())
        .await;
    assert_eq!(export(&shop.env, "items").await.into_keys().collect::<Vec<_>>(), ["1", "2", "3"]);
    offer(2, document(2, "at last"));
    offer(3, Value::Null);
    has("2", document(2, "at last")).await;
    has("3", Value::Null).await;
}

/// Stands before OpenSearch. It wants a login, and answers the first item of some bulk calls with 429.
#[derive(Clone)]
struct Gateway {
    url: String,
    rejections: Arc<Mutex<u32>>,
}

async fn relay(
    State(gateway): State<Gateway>,
    request: Request,
) -> Result<(StatusCode, Json<Value>), StatusCode> {
    let (head, body) = request.into_parts();
    head.headers
        .get("authorization")
        .filter(|login| *login == "Basic c3luYzpodW50ZXIy")
        .ok_or(StatusCode::UNAUTHORIZED)?;
    let body =
        String::from_utf8(axum::body::to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
    let mut lines: Vec<_> = body.split_inclusive('\n').collect();
    let is_rejected =
        head.uri.path().ends_with("_bulk") && lines.len() > 2 && *gateway.rejections.lock() > 0;
    if is_rejected {
        *gateway.rejections.lock() -= 1;
        lines.drain(..if body.starts_with(r#"{"delete""#) { 1 } else { 2 });
    }
    let request =
        reqwest::Client::new().request(head.method, format!("{}{}", gateway.url, head.uri));
    let answer = request
        .header("content-type", "application/json")
        .body(lines.concat())
        .send()
        .await
        .unwrap();
    let (status, mut answer) = (answer.status(), answer.json::<Value>().await.unwrap());
    if is_rejected {
        answer["items"]
            .as_array_mut()
            .unwrap()
            .insert(0, json!({ "index": { "status": 429, "error": { "type": "busy" } } }));
    }
    Ok((status, Json(answer)))
}

#[tokio::test]
async fn s6_an_index_behind_tls_retries_the_busy_and_parks_the_refused() {
    let (shop, search, certificates) =
        tokio::join!(Shop::open(Engine::Mariadb, ""), Search::start(), Certificates::new());
    search
        .ask(
            "PUT /items",
            json!({ "mappings": { "properties": { "name": { "type": "integer" } } } }),
        )
        .await;
    let gateway = Gateway { url: search.url(), rejections: Mutex::new(1).into() };
    let (plain, _server) = serve(Router::new().fallback(relay).with_state(gateway.clone())).await;
    let (port, _tls) = certificates.terminate(plain).await;
    let configure = |login: &str, ca: &str| {
        shop.configure(&format!(
            "[streams.shop.routes.items]\ntable = 'shop.item'\nkey = 'id'\n\
             target = {{ search = 'https://{login}@127.0.0.1:{port}', index = 'items', ca = '{ca}' }}"
        ));
    };
    configure("sync:hunter2", &shop.database.certificates.ca);
    shop.env.run("check -c s.toml").await.fails(1, "certificate");
    configure("sync:hunter3", &certificates.ca);
    assert!(!shop.env.run("check -c s.toml").await.fails(2, "401").stderr.contains("hunter"));
    configure("sync:hunter2", &certificates.ca);

    shop.run("INSERT INTO item SELECT seq, 0, IF(seq = 5, 'five', seq), 1 FROM seq_1_to_20").await;
    let (_stream, target) = (shop.stream().await, Target::Search(search));
    let agrees =
        async |query| becomes(&shop.rows(query).await, async || target.rows(&shop).await).await;
    agrees("SELECT * FROM item WHERE id <> 5").await;
    *gateway.rejections.lock() += 1;
    shop.run("DELETE FROM item WHERE id > 10").await;
    agrees("SELECT * FROM item WHERE id <> 5").await;
    assert_eq!(*gateway.rejections.lock(), 0);

    route_status(&shop.env, "items", |route| route["parked"] == 1 && route["backlog"] == 0).await;
    let listed = shop.env.run("parked -c s.toml list").await.ok().stdout;
    assert!(listed.contains("items/5") && listed.contains("mapper_parsing_exception"), "{listed}");
    shop.env.run("parked -c s.toml retry").await.fails(3, "1 parked again");
    shop.run("SET sql_log_bin = 0; UPDATE item SET name = '5' WHERE id = 5").await;
    assert_eq!(shop.env.json("parked -c s.toml retry items/5").await["delivered"], 1);
    agrees("SELECT * FROM item").await;

    // The example, as its README has it, on the same servers.
    let Target::Search(search) = &target else { unreachable!() };
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../example/search");
    shop.run(&std::fs::read_to_string(format!("{example}/shop.sql")).unwrap()).await;
    let mut command = shop.env.command(&format!("stream -c {example}/snapsync.toml"));
    command.env("DATABASE", shop.database.url()).env("SEARCH", search.url());
    let _example = Process::spawn(command);
    let shows = async |field: &str, value: Value| {
        until(&format!("{field} is {value}"), async || {
            search.ask("GET /goods/_doc/1", Value::Null).await["_source"][field] == value
        })
        .await;
    };
    shows("stock", 12.into()).await;
    for (change, field, value) in [
        ("UPDATE mall.price SET price = 7.5 WHERE goods_id = 1", "price", json!(7.5)),
        ("UPDATE mall.goods SET on_sale = 0 WHERE id = 1", "on_sale", json!(0)),
        ("DELETE FROM mall.stock WHERE goods_id = 1", "stock", json!(0)),
        ("DELETE FROM mall.goods WHERE id = 1", "id", Value::Null),
    ] {
        shop.run(change).await;
        shows(field, value).await;
    }
}
