//! Routes that build a document from several tables, by a query or by a user's HTTP service.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, Router, extract::State, http::StatusCode, routing::post};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use snapsync_tests::harness::{TestEnv, wait_until};

use super::support::{
    CHECK, Shop, export, exported_item, route_config, wait_for_backfill, wait_for_route,
};
use crate::support::HttpServer;

/// What the document service does when it is asked for a key.
enum Reply {
    Document(Value),
    /// It returns null, which says that the document does not exist.
    Absent,
    /// It leaves the key out of its response.
    Omitted,
    /// It fails the whole request.
    Error,
}

/// The state of a user's service that builds documents.
#[derive(Default)]
struct DocumentService {
    replies: BTreeMap<String, Reply>,
    requested_keys: Vec<String>,
}

#[derive(Deserialize)]
struct Lookup {
    keys: Vec<String>,
}

async fn look_up(
    State(service): State<Arc<Mutex<DocumentService>>>,
    Json(Lookup { keys }): Json<Lookup>,
) -> Result<Json<Value>, StatusCode> {
    let mut service = service.lock();
    service.requested_keys.extend(keys.clone());
    let mut records = json!({});
    for key in &keys {
        match service.replies.get(key) {
            Some(Reply::Document(document)) => records[key] = document.clone(),
            Some(Reply::Absent) => records[key] = Value::Null,
            Some(Reply::Omitted) | None => {}
            Some(Reply::Error) => return Err(StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
    Ok(Json(json!({ "records": records })))
}

fn document(id: u32, note: &str) -> Value {
    json!({ "id": id, "price": 1, "note": note })
}

/// Waits until the dataset `items` has `expected` for this id. Null stands for no record.
async fn wait_for_item(env: &TestEnv, id: u32, expected: Value) {
    wait_until(&format!("{id} is {expected}"), async || exported_item(env, id).await == expected)
        .await;
}

#[tokio::test]
async fn a_patch_needs_no_fetch_and_only_an_explicit_null_deletes_a_document() {
    let shop = Shop::start().await;
    let env = &shop.env;
    let service = Arc::new(Mutex::new(DocumentService::default()));
    let router = Router::new().route("/docs", post(look_up)).with_state(service.clone());
    let server = HttpServer::start(router).await;
    let set_reply = |id: u32, reply| {
        service.lock().replies.insert(id.to_string(), reply);
    };
    for id in 1..5 {
        set_reply(id, Reply::Document(document(id, "first")));
    }
    shop.insert_items(1..5).await;
    shop.execute("CREATE TABLE note (id INT PRIMARY KEY, item INT)").await;
    shop.execute("INSERT INTO note VALUES (10, 1), (20, 2)").await;
    let settings = format!(
        "tables = [{{ table = 'shop.item', key = 'id' }}, \
         {{ table = 'shop.note', key = 'item' }}]\n\
         fetch.http = '{}/docs'\npatch = ['price']\ntarget.dataset = 'items'",
        server.url
    );
    shop.configure(&route_config("items", &settings));
    let _stream = shop.start_stream().await;
    wait_for_item(env, 4, document(4, "first")).await;
    wait_for_backfill(env, "items").await;

    service.lock().requested_keys.clear();
    shop.execute("UPDATE item SET price = 8 WHERE id = 4").await;
    wait_for_item(env, 4, json!({ "id": 4, "price": 8, "note": "first" })).await;
    assert_eq!(service.lock().requested_keys, Vec::<String>::new());

    set_reply(1, Reply::Document(document(1, "no note")));
    set_reply(2, Reply::Omitted);
    set_reply(3, Reply::Error);
    set_reply(4, Reply::Absent);
    shop.execute("BEGIN; DELETE FROM note; DELETE FROM item WHERE id > 2; COMMIT").await;
    wait_for_item(env, 1, document(1, "no note")).await;
    wait_for_item(env, 4, Value::Null).await;
    wait_for_route(env, "items", |route| route["backlog"] == 2 && route["error"].is_string()).await;
    assert_eq!(export(env, "items").await.into_keys().collect::<Vec<_>>(), ["1", "2", "3"]);

    set_reply(2, Reply::Document(document(2, "at last")));
    set_reply(3, Reply::Absent);
    wait_for_item(env, 2, document(2, "at last")).await;
    wait_for_item(env, 3, Value::Null).await;
}

#[tokio::test]
async fn a_child_tables_columns_are_not_confused_with_its_parents_columns_of_the_same_name() {
    const TABLES: &str =
        "tables = [{ table = 'shop.item', key = 'id' }, { table = 'shop.tag', key = 'item' }]";
    const QUERY: &str = "SELECT item.id, item.name, tag.name AS tag \
                         FROM shop.item JOIN shop.tag ON item = item.id WHERE item.id IN ({keys})";

    let shop = Shop::start().await;
    let env = &shop.env;
    shop.insert_items(1..2).await;
    shop.execute("CREATE TABLE tag (id INT PRIMARY KEY, item INT, name TEXT)").await;
    shop.execute("INSERT INTO tag VALUES (50, 1, 'red')").await;
    let cache_route = |key: &str| {
        let target = format!("target = {{ invalidate = '{}', keys = ['{key}'] }}", env.url);
        route_config("cache", &format!("{TABLES}\n{target}"))
    };
    shop.configure(&cache_route("item:{idd}"));
    env.run(CHECK).await.fails(2, "\"idd\"");

    let dataset_route = route_config(
        "items",
        &format!("{TABLES}\npatch = ['name']\nfetch.query = '{QUERY}'\ntarget.dataset = 'items'"),
    );
    shop.configure(&(cache_route("item:{id}") + &dataset_route));
    env.redis.execute("MSET item:1 x item:50 x").await;
    let _stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;

    shop.execute("UPDATE tag SET name = 'blue'").await;
    wait_for_item(env, 1, json!({ "id": 1, "name": "item 1", "tag": "blue" })).await;
    wait_until("only the parent's key is deleted", async || {
        env.redis.query("KEYS item:*").await == Ok(vec!["item:50".to_owned()])
    })
    .await;
}
