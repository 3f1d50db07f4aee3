//! Rebuilding an index behind an alias, documents with `routing`, and an index that is shared.

use serde_json::{Value, json};
use snapsync_tests::harness::{OpenSearch, wait_until};

use super::{
    shared_targets::check_sharing,
    support::{
        CHECK, Rows, Shop, indexed_items, kill_stream, route_config, to_text, wait_for_backfill,
        wait_for_route, wait_for_rows, wait_until_route_is_idle,
    },
};

/// An item has a document only while it has no row in the table `hidden`.
const DOCUMENTS: &str = "SELECT id, shop, price FROM shop.item \
    WHERE id NOT IN (SELECT item FROM shop.hidden)";
const REINDEX: &str = "reindex -c s.toml goods";

struct Scenario {
    shop: Shop,
    search: OpenSearch,
}

impl Scenario {
    fn route(&self, settings: &str) -> String {
        let settings = format!(
            "tables = [{{ table = 'shop.item', key = 'id' }}, {{ table = 'shop.hidden', key = 'item' }}]\n\
             fetch.query = '{DOCUMENTS} AND id IN ({{keys}})'\nverify.settle = '50ms'\n\
             target = {{ search = '{}', index = 'goods', routing = 'shop' }}\n{settings}",
            self.search.url()
        );
        route_config("goods", &settings)
    }

    async fn create_index(&self, name: &str, price_type: &str) {
        let properties = json!({ "price": { "type": price_type } });
        let mappings = json!({ "_routing": { "required": true }, "properties": properties });
        let body = json!({ "settings": { "number_of_shards": 3 }, "mappings": mappings });
        assert_eq!(self.search.request(&format!("PUT /{name}"), body).await["acknowledged"], true);
    }

    /// Returns the documents of `index`. One with the wrong routing gets a key that no row has.
    async fn documents(&self, index: &str) -> Rows {
        self.search.request(&format!("POST /{index}/_refresh"), Value::Null).await;
        let query = json!({ "size": 10_000 });
        let response = self.search.request(&format!("POST /{index}/_search"), query).await;
        let mut rows = Rows::new();
        for hit in response["hits"]["hits"].as_array().unwrap() {
            let id = to_text(&hit["_id"]);
            let is_misplaced =
                hit["_routing"] != to_text(&hit["_source"]["shop"]) || rows.contains_key(&id);
            rows.insert(
                if is_misplaced { format!("{id} again") } else { id },
                hit["_source"].clone(),
            );
        }
        rows
    }

    async fn wait_until_synced(&self, index: &str) {
        wait_for_rows(&self.shop.query(DOCUMENTS).await, async || self.documents(index).await)
            .await;
    }

    async fn aliases(&self) -> Value {
        self.search.request("GET /_alias/goods", Value::Null).await
    }

    async fn a_document_moves_when_its_routing_value_changes(&self) {
        let shop = &self.shop;
        shop.execute("UPDATE item SET shop = shop + 1 WHERE id < 20").await;
        shop.execute(
            "UPDATE item SET shop = shop + 1 WHERE id < 10; DELETE FROM item WHERE id = 5",
        )
        .await;
        shop.execute("INSERT INTO hidden VALUES (6), (30)").await;
        self.wait_until_synced("goods").await;

        wait_until_route_is_idle(&shop.env, "goods").await;
        shop.execute_unlogged("UPDATE item SET shop = shop + 1 WHERE id BETWEEN 40 AND 49").await;
        shop.env.run("verify -c s.toml goods").await.fails(3, "10 differences");
        shop.env.run("verify -c s.toml goods --repair").await.succeeds();
        shop.execute_unlogged(
            "UPDATE item SET shop = 7 WHERE id < 50; DELETE FROM item WHERE id = 7",
        )
        .await;
        shop.env.run("refresh -c s.toml goods --all").await.succeeds();
        assert_eq!(self.documents("goods").await, shop.query(DOCUMENTS).await);
    }
}

#[tokio::test]
async fn an_index_is_rebuilt_behind_its_alias_and_can_be_shared() {
    let (shop, search) = tokio::join!(Shop::start(), OpenSearch::start());
    let scenario = Scenario { shop, search };
    let Scenario { shop, search } = &scenario;
    let env = &shop.env;
    shop.insert_items(0..600).await;
    shop.execute("CREATE TABLE hidden (item INT PRIMARY KEY)").await;
    scenario.create_index("goods_v1", "long").await;
    let filter = json!({ "filter": { "match_all": {} } });
    search.request("PUT /goods_v1/_alias/goods", filter.clone()).await;
    shop.configure(&scenario.route(""));
    env.run(CHECK).await.succeeds();
    let stream = shop.start_stream().await;
    wait_for_backfill(env, "goods").await;
    scenario.a_document_moves_when_its_routing_value_changes().await;

    // An index that refuses a document does not get the alias.
    env.run(&format!("{REINDEX} --into goods_v2")).await.fails(2, "there is no index goods_v2");
    search.request("PUT /other/_doc/1", json!({ "name": "precious" })).await;
    env.run(&format!("{REINDEX} --into other")).await.fails(2, "a reindex would delete them");
    scenario.create_index("narrow", "byte").await;
    shop.execute("UPDATE item SET price = 1000 WHERE id = 1").await;
    env.run(&format!("{REINDEX} --into narrow")).await.fails(3, "so the alias stays");
    scenario.create_index("goods_v2", "integer").await;
    env.run(&format!("{REINDEX} --into goods_v2")).await.fails(3, "--cancel");
    env.run(&format!("{REINDEX} --cancel")).await.succeeds();

    // Both indexes stay current after the command and the leader are killed.
    shop.reconfigure(&stream, &scenario.route("rate = '150/s'")).await;
    let mut command = env.spawn(&format!("{REINDEX} --into goods_v2"));
    wait_for_route(env, "goods-into-goods_v2", |route| route["delivered"].as_u64() > Some(0)).await;
    command.kill();
    kill_stream(env, stream).await;
    shop.configure(&scenario.route(""));
    let mut stream = shop.start_stream().await;
    shop.execute("UPDATE item SET shop = 9, price = 3 WHERE id % 50 = 0").await;
    scenario.wait_until_synced("goods_v1").await;
    scenario.wait_until_synced("goods_v2").await;
    assert!(scenario.aliases().await["goods_v1"].is_object());

    let outcome = env.json(&format!("{REINDEX} --into goods_v2")).await;
    assert_eq!([&outcome["previous"], &outcome["index"]], ["goods_v1", "goods_v2"]);
    assert_eq!(scenario.aliases().await, json!({ "goods_v2": { "aliases": { "goods": filter } } }));
    let old_documents = scenario.documents("goods_v1").await;
    shop.execute("UPDATE item SET price = 4 WHERE id = 2; DELETE FROM item WHERE id = 3").await;
    scenario.wait_until_synced("goods").await;
    assert_eq!(scenario.documents("goods_v1").await, old_documents);
    assert_eq!(stream.log_count("route=goods\n"), 0, "{}", stream.log());
    assert_eq!(env.json(&format!("{REINDEX} --into goods_v2")).await["previous"], Value::Null);

    // The way back catches up, and needs no running stream.
    stream.terminate().await;
    env.run(&format!("{REINDEX} --into goods_v1")).await.succeeds();
    assert!(scenario.aliases().await["goods_v1"].is_object());
    assert_eq!(scenario.documents("goods").await, shop.query(DOCUMENTS).await);

    env.redis.execute("FLUSHALL").await;
    let target = format!("search = '{}', index = 'items'", search.url());
    let recreate_index = async || {
        search.request("DELETE /items", Value::Null).await;
        wait_until("the index exists again", async || {
            search.request("PUT /items", Value::Null).await;
            search.request("GET /items", Value::Null).await["items"].is_object()
        })
        .await;
    };
    check_sharing(shop, &target, async || indexed_items(search).await, recreate_index).await;
}
