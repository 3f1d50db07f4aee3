//! An index that is deleted, replaced or shared while a route writes it.
//!
//! The checks that need a real server run in the test of `search`, because it is slow to start.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use axum::{
    Json, Router,
    extract::State,
    http::{Method, StatusCode, Uri},
};
use serde_json::{Value, json};
use snapsync_tests::harness::{OpenSearch, Process, wait_until};

use super::support::{
    CHECK, Shop, route_config, wait_for_backfill, wait_for_route, wait_until_route_is_idle,
};
use crate::support::HttpServer;

/// The number of rows in the table `book`.
const BOOKS: u64 = 20;
const FETCH: &str =
    "fetch.query = 'SELECT id, price, 5 AS stars FROM shop.book WHERE id IN ({keys})'";

struct Library<'a> {
    shop: &'a Shop,
    search: &'a OpenSearch,
}

pub(super) async fn check_changes_to_indexes(shop: &Shop, search: &OpenSearch) {
    shop.execute("CREATE TABLE book (id INT PRIMARY KEY, price INT)").await;
    shop.execute(&format!("INSERT INTO book SELECT seq, 1 FROM seq_1_to_{BOOKS}")).await;
    let library = Library { shop, search };
    library.check_deleted_indexes().await;
    library.check_moved_alias().await;
    library.check_alias_that_moves_during_a_write().await;
    library.check_routed_documents().await;
    library.check_patch_of_partial_source().await;
}

impl Library<'_> {
    fn route(&self, name: &str, index: &str, settings: &str) -> String {
        let target = format!("target = {{ search = '{}', index = '{index}' }}", self.search.url());
        route_config(name, &format!("table = 'shop.book'\nkey = 'id'\n{target}\n{settings}"))
    }

    async fn start(&self, routes: &str) -> Process {
        self.shop.configure(routes);
        self.shop.start_stream().await
    }

    async fn send(&self, request_line: &str, body: Value) {
        let response = self.search.request(request_line, body).await;
        assert!(response["error"].is_null(), "{response}");
    }

    /// Counts the documents that match `query`. Returns null if the index does not exist.
    async fn count(&self, index: &str, query: &str) -> Value {
        self.search.request(&format!("POST /{index}/_refresh"), Value::Null).await;
        let request = format!("GET /{index}/_count?q={query}");
        self.search.request(&request, Value::Null).await["count"].clone()
    }

    async fn wait_for_all_books(&self, index: &str, query: &str) {
        let what = format!("all books in {index} match {query}");
        wait_until(&what, async || self.count(index, query).await == BOOKS).await;
    }

    async fn wait_for_error(&self, route: &str, text: &str) {
        let has_error = |status: &Value| status["error"].to_string().contains(text);
        let status = wait_for_route(&self.shop.env, route, has_error).await;
        assert_eq!(status["parked"], 0);
    }

    /// A route creates only an index that it created before. It refills both kinds.
    async fn check_deleted_indexes(&self) {
        let env = &self.shop.env;
        self.shop.configure(&self.route("q", "q_{price}", ""));
        assert!(env.run(CHECK).await.succeeds().stdout.contains("braces"));

        let definition = json!({ "mappings": { "dynamic": false, "_meta": { "team": "a" } } });
        self.send("PUT /made", definition).await;
        let routes = self.route("made", "made", "") + &self.route("auto", "auto", "");
        let mut stream = self.start(&routes).await;
        wait_for_backfill(env, "made").await;
        wait_for_backfill(env, "auto").await;
        let mapping = self.search.request("GET /made/_mapping", Value::Null).await;
        assert_eq!(mapping["made"]["mappings"]["_meta"]["team"], "a");
        assert_eq!(mapping["made"]["mappings"]["dynamic"], "false");

        self.send("DELETE /made,auto", Value::Null).await;
        self.shop.execute("UPDATE book SET price = 2 WHERE id = 1").await;
        self.wait_for_all_books("auto", "*").await;
        self.wait_for_error("made", "was deleted").await;
        stream.terminate().await;
        let mut stream = self.start(&routes).await;
        self.wait_for_error("made", "was deleted").await;
        assert_eq!(self.count("made", "*").await, Value::Null);
        self.send("PUT /made", Value::Null).await;
        self.wait_for_all_books("made", "*").await;
        stream.terminate().await;
    }

    /// An alias moves to another route's index, to two indexes, and to one that has no owner.
    async fn check_moved_alias(&self) {
        let point_alias_at = async |indices: &[&str]| {
            let remove = json!({ "remove": { "index": "v*", "alias": "books" } });
            let add = json!({ "add": { "indices": indices, "alias": "books" } });
            self.send("POST /_aliases", json!({ "actions": [remove, add] })).await;
        };
        self.send("PUT /v1", json!({ "aliases": { "books": {} } })).await;
        let routes = self.route("old", "books", "") + &self.route("new", "v2", FETCH);
        let mut stream = self.start(&routes).await;
        wait_for_backfill(&self.shop.env, "old").await;
        wait_for_backfill(&self.shop.env, "new").await;

        point_alias_at(&["v2"]).await;
        self.shop.execute("UPDATE book SET price = 3").await;
        self.wait_for_error("old", "belongs to the route shop.new").await;
        self.wait_for_all_books("v2", "%2Bprice:3%20%2Bstars:5").await;

        point_alias_at(&["v1", "v2"]).await;
        self.wait_for_error("old", "more than one index").await;

        // A mapping that is copied from another index does not bring that index's owner along.
        let mappings = self.search.request("GET /v2/_mapping", Value::Null).await;
        self.send("PUT /v3", mappings["v2"].clone()).await;
        point_alias_at(&["v3"]).await;
        self.wait_for_all_books("v3", "price:3").await;
        stream.terminate().await;
    }

    /// The owner of the index that gets the write repairs it. That index can then be handed over.
    async fn check_alias_that_moves_during_a_write(&self) {
        let env = &self.shop.env;
        let mover = Arc::new(AliasMover { search_url: self.search.url(), is_armed: false.into() });
        let proxy =
            HttpServer::start(Router::new().fallback(forward).with_state(mover.clone())).await;
        let old_route = self.route("old", "books", "").replace(&self.search.url(), &proxy.url);
        let mut stream = self.start(&(old_route.clone() + &self.route("new", "v2", FETCH))).await;
        wait_for_backfill(env, "old").await;
        wait_until_route_is_idle(env, "new").await;

        mover.is_armed.store(true, SeqCst);
        let mut refresh = env.spawn("refresh -c s.toml old --key 1");
        stream.wait_for_log("the index v2 has lost writes").await;
        self.wait_for_all_books("v2", "stars:5").await;
        refresh.kill();
        stream.terminate().await;

        self.shop.configure(&old_route);
        env.run(CHECK).await.fails(2, "PUT /v2/_mapping");
        self.send("PUT /v2/_mapping", json!({ "_meta": {} })).await;
        env.run(CHECK).await.succeeds();
    }

    /// Documents with their own routing are refused, unless the alias gives them that routing.
    async fn check_routed_documents(&self) {
        let env = &self.shop.env;
        let settings = json!({ "number_of_shards": 4 });
        let aliases = json!({ "m7": { "routing": "m7" } });
        self.send("PUT /routed", json!({ "settings": settings, "aliases": aliases })).await;
        let mut stream = self.start(&self.route("routed", "m7", "")).await;
        wait_for_backfill(env, "routed").await;
        env.run(CHECK).await.succeeds();
        stream.terminate().await;

        let mut stream =
            self.start(&self.route("routed", "routed", "verify.settle = '10ms'")).await;
        env.run(CHECK).await.fails(2, "routing");
        self.wait_for_error("routed", "routing").await;
        assert_eq!(self.count("routed", "*").await, BOOKS);
        stream.terminate().await;

        for (id, book) in self.shop.query("SELECT * FROM book").await {
            self.send(&format!("PUT /routed/_doc/{id}"), book).await;
        }
        let duplicates = self.count("routed", "*").await.as_u64().unwrap() - BOOKS;
        let output = env.run("--json verify -c s.toml routed").await;
        assert_eq!(output.fails(3, "differences").json()["extra"], duplicates);
    }

    /// A field that the index searches but does not store survives a change to a `patch` column.
    async fn check_patch_of_partial_source(&self) {
        self.send("PUT /slim", json!({ "mappings": { "_source": { "excludes": ["stars"] } } }))
            .await;
        let settings = format!("{FETCH}\npatch = ['price']");
        let mut stream = self.start(&self.route("slim", "slim", &settings)).await;
        wait_for_backfill(&self.shop.env, "slim").await;
        self.shop.execute("UPDATE book SET price = 4").await;
        self.wait_for_all_books("slim", "price:4").await;
        assert_eq!(self.count("slim", "stars:5").await, BOOKS);
        stream.terminate().await;
    }
}

/// A proxy that, once armed, moves the alias `books` from `v3` to `v2` before a bulk request.
struct AliasMover {
    search_url: String,
    is_armed: AtomicBool,
}

async fn forward(
    State(mover): State<Arc<AliasMover>>,
    method: Method,
    uri: Uri,
    body: String,
) -> (StatusCode, String) {
    let send = |method, path: &str, body: String| {
        let request = reqwest::Client::new().request(method, format!("{}{path}", mover.search_url));
        request.header("content-type", "application/json").body(body).send()
    };
    if uri.path().ends_with("_bulk") && mover.is_armed.swap(false, SeqCst) {
        let remove = json!({ "remove": { "index": "v3", "alias": "books" } });
        let add = json!({ "add": { "index": "v2", "alias": "books" } });
        let actions = json!({ "actions": [remove, add] });
        send(Method::POST, "/_aliases", actions.to_string()).await.unwrap();
    }
    let response = send(method, &uri.to_string(), body).await.unwrap();
    (response.status(), response.text().await.unwrap())
}

/// A search server whose index refuses every write, and whose scans fail after their first page.
#[derive(Default)]
struct BrokenServer {
    opened_scrolls: AtomicU64,
    closed_scrolls: AtomicU64,
}

async fn answer(
    State(server): State<Arc<BrokenServer>>,
    method: Method,
    uri: Uri,
) -> (StatusCode, Json<Value>) {
    let reason = "no write index is defined for alias [books]";
    let error = json!({ "type": "illegal_argument_exception", "reason": reason });
    let body = match uri.path() {
        "/books/_mget" => json!({ "docs": [{ "_index": "books", "_id": "0", "found": false }] }),
        "/books/_refresh" => json!({}),
        "/books/_bulk" => json!({ "items": [{ "index": { "status": 400, "error": error } }] }),
        "/books/_search" => {
            server.opened_scrolls.fetch_add(u64::from(uri.query().is_some()), SeqCst);
            let shards = json!({ "total": 2, "successful": 1 });
            json!({ "_scroll_id": "id", "_shards": shards, "hits": { "hits": [] } })
        }
        "/_search/scroll" if method == Method::DELETE => {
            server.closed_scrolls.fetch_add(1, SeqCst);
            json!({})
        }
        _ => return (StatusCode::FORBIDDEN, Json(json!({}))),
    };
    (StatusCode::OK, Json(body))
}

#[tokio::test]
async fn a_fault_of_the_index_parks_nothing_and_a_failed_scan_is_closed() {
    let shop = Shop::start().await;
    let broken = Arc::new(BrokenServer::default());
    let server = HttpServer::start(Router::new().fallback(answer).with_state(broken.clone())).await;
    let target = format!("target = {{ search = '{}', index = 'books' }}", server.url);
    shop.configure(&route_config("books", &format!("table = 'shop.item'\nkey = 'id'\n{target}")));
    let _stream = shop.start_stream().await;

    wait_until("the scan is retried", async || broken.opened_scrolls.load(SeqCst) >= 2).await;
    assert!(broken.closed_scrolls.load(SeqCst) >= 1);
    shop.insert_items(1..2).await;
    let is_answered = |status: &Value| status["parked"] != 0 || status["failures"] != 0;
    let status = wait_for_route(&shop.env, "books", is_answered).await;
    assert_eq!(status["parked"], 0);
    assert!(status["error"].to_string().contains("no write index"), "{status}");
}
