//! One contract for every target that stores rows, including `verify` and `refresh`.

use serde_json::json;
use snapsync_tests::harness::{DatabaseKind, OpenSearch, Process, Proxy, Redis};

use super::support::{
    CHECK, ITEM_COLUMNS, Rows, Shop, export, indexed_items, kill_stream, mirrored_items,
    route_config, to_text, wait_for_backfill, wait_for_route, wait_for_rows,
    wait_until_route_is_idle,
};

/// The tables of [`Target::Shards`]. A row belongs in the one whose index is its column `shop`.
const SHARD_TABLES: [&str; 4] = ["even.item_00", "odd.item_01", "even.item_02", "odd.item_03"];

enum Target {
    Dataset,
    Mirror(Redis),
    Search(OpenSearch),
    /// Two tables in each of two databases.
    Shards,
}

impl Target {
    fn server_port(&self, shop: &Shop) -> u16 {
        match self {
            Self::Dataset => shop.env.redis.port,
            Self::Mirror(redis) => redis.port,
            Self::Search(search) => search.port,
            Self::Shards => shop.database.port,
        }
    }

    /// Returns the keys of the route's `target` table, for a server at `port`.
    fn config(&self, port: u16) -> String {
        let address = format!("127.0.0.1:{port}");
        match self {
            Self::Dataset => "dataset = 'items'".into(),
            Self::Mirror(_) => format!("mirror = 'redis://{address}', hash = 'items'"),
            Self::Search(_) => format!("search = 'http://{address}', index = 'items'"),
            Self::Shards => format!(
                "sql = ['mysql://root@{address}/even', 'mysql://root@{address}/odd'], \
                 table = 'item_{{shard}}', shard_by = 'shop', shards = 4, pad = 2"
            ),
        }
    }

    async fn rows(&self, shop: &Shop) -> Rows {
        match self {
            Self::Dataset => export(&shop.env, "items").await,
            Self::Mirror(redis) => mirrored_items(redis).await,
            Self::Search(search) => indexed_items(search).await,
            Self::Shards => sharded_rows(shop).await,
        }
    }
}

/// Returns the rows of all shards. A misplaced row gets a key that no source row has.
async fn sharded_rows(shop: &Shop) -> Rows {
    let mut rows = Rows::new();
    for (shard, table) in SHARD_TABLES.iter().enumerate() {
        for (id, row) in shop.query(&format!("SELECT * FROM {table}")).await {
            let is_misplaced = row["shop"] != shard || rows.contains_key(&id);
            let key = if is_misplaced { format!("{id} in {table}") } else { id };
            rows.insert(key, row);
        }
    }
    rows
}

/// The route `items`, from the table `item` through a proxy to the target under test.
///
/// Each `check_` method continues from the rows that the one before it left.
struct Contract {
    shop: Shop,
    target: Target,
    proxy: Proxy,
}

impl Contract {
    async fn run(target: Target) {
        let shop = Shop::start().await;
        let proxy = Proxy::start(target.server_port(&shop)).await;
        shop.execute("CREATE DATABASE even; CREATE DATABASE odd").await;
        for table in SHARD_TABLES {
            shop.execute(&format!("CREATE TABLE {table} {ITEM_COLUMNS}")).await;
        }
        let mut contract = Self { shop, target, proxy };

        let stream = contract.check_backfill_of_changing_rows().await;
        let stream = contract.check_crash_with_merged_key_changes(stream).await;
        let mut stream = contract.check_retry_and_replay(stream).await;
        contract.check_verify_and_repair().await;
        stream.terminate().await;
        contract.check_refresh_without_a_stream().await;
        contract.check_refill_of_a_lost_mirror().await;
    }

    fn configure(&self, extra_settings: &str) {
        let target = self.target.config(self.proxy.port);
        let settings = format!(
            "table = 'shop.item'\nkey = 'id'\ntarget = {{ {target} }}\n\
             verify.settle = '100ms'\n{extra_settings}"
        );
        self.shop.configure(&route_config("items", &settings));
    }

    async fn wait_until_synced(&self) {
        wait_for_rows(&self.shop.items().await, async || self.target.rows(&self.shop).await).await;
    }

    async fn assert_synced(&self) {
        assert_eq!(self.target.rows(&self.shop).await, self.shop.items().await);
    }

    /// The backfill is slow, and rows change while it runs.
    async fn check_backfill_of_changing_rows(&self) -> Process {
        let shop = &self.shop;
        shop.insert_items(0..3000).await;
        self.configure("rate = '1500/s'");
        shop.env.run(CHECK).await.succeeds();
        let stream = shop.start_stream().await;
        for round in 0..20 {
            // The sleep spreads the changes over the backfill.
            let changes = format!(
                "UPDATE item SET price = price + 1 WHERE id % 97 = {round}; \
                 DELETE FROM item WHERE id % 89 = {round} AND id > 50; DO SLEEP(0.05)"
            );
            shop.execute(&changes).await;
        }
        self.wait_until_synced().await;
        wait_for_backfill(&shop.env, "items").await;
        stream
    }

    /// A key and a shard each change twice within a window, and the process dies before it closes.
    async fn check_crash_with_merged_key_changes(&self, stream: Process) -> Process {
        let shop = &self.shop;
        kill_stream(&shop.env, stream).await;
        self.configure("window.time = '1h'");
        let stream = shop.start_stream().await;
        shop.execute("UPDATE item SET id = 5001 WHERE id = 1").await;
        shop.execute("UPDATE item SET id = 5002 WHERE id = 5001").await;
        shop.execute("UPDATE item SET shop = 3 WHERE id = 2").await;
        shop.execute("UPDATE item SET shop = 0 WHERE id = 2").await;
        wait_for_route(&shop.env, "items", |route| route["backlog"].as_u64() >= Some(4)).await;

        kill_stream(&shop.env, stream).await;
        self.configure("");
        let stream = shop.start_stream().await;
        self.wait_until_synced().await;
        stream
    }

    /// An update is retried, a delete follows it, and both may be read again after a restart.
    async fn check_retry_and_replay(&self, stream: Process) -> Process {
        let shop = &self.shop;
        self.proxy.disconnect();
        shop.execute("UPDATE item SET price = 50 WHERE id = 3").await;
        // A dataset is not written through the proxy.
        if !matches!(self.target, Target::Dataset) {
            wait_for_route(&shop.env, "items", |route| route["failures"] != 0).await;
        }
        shop.execute("DELETE FROM item WHERE id = 3").await;
        self.proxy.restore();
        self.wait_until_synced().await;

        kill_stream(&shop.env, stream).await;
        let stream = shop.start_stream().await;
        shop.execute("UPDATE item SET price = 51 WHERE id = 4").await;
        self.wait_until_synced().await;
        stream
    }

    /// `verify` finds and repairs the changes that the binlog does not have.
    async fn check_verify_and_repair(&self) {
        let shop = &self.shop;
        // A resync that was still running would repair the rows before `verify` sees them.
        wait_until_route_is_idle(&shop.env, "items").await;
        shop.execute_unlogged("DELETE FROM item WHERE id = 5").await;
        shop.execute_unlogged("UPDATE item SET price = 9, shop = 1 WHERE id = 6").await;
        shop.execute_unlogged("INSERT INTO item VALUES (6000, 1, 'new', 1)").await;

        let output = shop.env.run("--json verify -c s.toml items").await;
        let report = output.fails(3, "3 differences").json();
        let differences = report["differences"].as_array().unwrap();
        let summary: Vec<_> = differences
            .iter()
            .map(|found| format!("{} {}", to_text(&found["key"]), to_text(&found["fault"])))
            .collect();
        assert_eq!(summary, ["5 extra", "6 different", "6000 missing"]);
        assert_eq!(differences[1]["fields"]["shop"], json!({ "source": 1, "target": 2 }));

        assert_eq!(shop.env.json("verify -c s.toml items --repair").await["repaired"], 3);
        self.assert_synced().await;
    }

    /// When no stream runs, `refresh` does the work itself.
    async fn check_refresh_without_a_stream(&self) {
        let shop = &self.shop;
        shop.execute_unlogged("UPDATE item SET price = 70 WHERE id IN (7, 8)").await;
        shop.execute_unlogged("DELETE FROM item WHERE id = 9").await;
        shop.env.run("refresh -c s.toml items --key 7").await.succeeds();
        assert_eq!(shop.env.run("--json verify -c s.toml items").await.json()["different"], 1);
        shop.env.run("refresh -c s.toml items --all").await.succeeds();
        self.assert_synced().await;
    }

    /// The stream starts again after a refresh, and refills a mirror whose Redis restarts empty.
    async fn check_refill_of_a_lost_mirror(&mut self) {
        let _stream = self.shop.start_stream().await;
        if let Target::Mirror(redis) = &mut self.target {
            redis.restart().await;
            self.wait_until_synced().await;
        }
    }
}

#[tokio::test]
async fn a_dataset_passes_the_target_contract() {
    Contract::run(Target::Dataset).await;
}

#[tokio::test]
async fn a_mirror_passes_the_target_contract() {
    Contract::run(Target::Mirror(Redis::start("").await)).await;
}

#[tokio::test]
async fn a_search_index_passes_the_target_contract() {
    Contract::run(Target::Search(OpenSearch::start().await)).await;
}

#[tokio::test]
async fn sharded_tables_pass_the_target_contract() {
    Contract::run(Target::Shards).await;
}

#[tokio::test]
async fn a_unique_value_can_move_between_rows_but_a_duplicate_never_replaces_another_row() {
    check_unique_values(DatabaseKind::Mariadb).await;
    check_unique_values(DatabaseKind::Mysql).await;
}

async fn check_unique_values(engine: DatabaseKind) {
    let shop = Shop::start_with(engine, "").await;
    let env = &shop.env;
    // Only the copy ignores case. Its column `own` shows whether a row was deleted and inserted.
    let columns = "id INT PRIMARY KEY, mail VARCHAR(9) CHARSET utf8mb4 COLLATE";
    shop.execute(&format!("CREATE TABLE user ({columns} utf8mb4_bin UNIQUE)")).await;
    shop.execute(&format!("CREATE TABLE copy ({columns} utf8mb4_general_ci UNIQUE, own INT)"))
        .await;
    shop.execute("INSERT INTO user VALUES (1, 'a'), (2, 'b'), (3, 'c')").await;
    let settings = format!(
        "table = 'shop.user'\nkey = 'id'\nbatch = 2\ntarget = {{ sql = '{}', table = 'copy' }}",
        shop.database.url()
    );
    shop.configure(&route_config("copy", &settings));
    let stream = shop.start_stream().await;
    wait_for_backfill(env, "copy").await;
    shop.execute("UPDATE copy SET own = id").await;
    shop.execute(
        "CREATE TABLE note (kept INT, cascaded INT, FOREIGN KEY (kept) REFERENCES copy (id), \
         FOREIGN KEY (cascaded) REFERENCES copy (id) ON DELETE CASCADE); \
         INSERT INTO note VALUES (2, NULL), (NULL, 3)",
    )
    .await;
    let wait_until_copied = async || {
        let query = "SELECT id, mail, IF(id < 4, id, NULL) AS own FROM user WHERE id < 6";
        let expected = shop.query(query).await;
        wait_for_rows(&expected, async || shop.query("SELECT * FROM copy").await).await;
    };

    shop.execute("BEGIN; DELETE FROM user WHERE id = 1; INSERT INTO user VALUES (4, 'a'); COMMIT")
        .await;
    wait_until_copied().await;

    // The two rows that swap their values are in different batches.
    shop.execute(
        "BEGIN; UPDATE user SET mail = '' WHERE id = 2; INSERT INTO user VALUES (5, 'e'); \
         UPDATE user SET mail = 'b' WHERE id = 3; UPDATE user SET mail = 'c' WHERE id = 2; COMMIT",
    )
    .await;
    wait_until_copied().await;
    assert_eq!(shop.query("SELECT IFNULL(kept, cascaded) AS id FROM note").await.len(), 2);

    shop.execute("INSERT INTO user VALUES (6, 'B')").await;
    wait_for_route(env, "copy", |route| route["error"].to_string().contains("Duplicate entry"))
        .await;
    wait_until_copied().await;
    kill_stream(env, stream).await;
    check_json_columns(&shop).await;
}

/// A copy of a JSON value reads the same as the original, by backfill and through the binlog.
async fn check_json_columns(shop: &Shop) {
    let values = [
        "'null'",
        "NULL",
        "'\"null\"'",
        "JSON_OBJECT('sum', 1234567890123456789.012345, 'a \"b', JSON_ARRAY(1, 12.50, '1.10', NULL))",
        "JSON_ARRAY(0.1e0 + 0.2e0, 1e300, 0.9999999999999999e0, 913.8400000000001e0, 1.5)",
        "JSON_EXTRACT(JSON_ARRAY(-123456789012345678901234567890), '$[0]')",
    ];
    let insert = async |first_id: usize| {
        for (id, value) in (first_id..).zip(values) {
            shop.execute(&format!("INSERT INTO doc VALUES ({id}, {value})")).await;
        }
    };
    let read = async |table| {
        shop.query(&format!("SELECT id, CAST(body AS CHAR) AS body FROM {table}")).await
    };
    shop.execute(
        "CREATE TABLE doc (id INT PRIMARY KEY, body JSON); CREATE TABLE doc_copy LIKE doc",
    )
    .await;
    insert(0).await;
    let target = format!("target = {{ sql = '{}', table = 'doc_copy' }}", shop.database.url());
    let table = "table = 'shop.doc'\nkey = 'id'";
    shop.configure(
        &(route_config("docs", &format!("{table}\n{target}"))
            + &route_config("served", &format!("{table}\ntarget.dataset = 'docs'"))),
    );
    let _stream = shop.start_stream().await;
    wait_for_backfill(&shop.env, "docs").await;
    assert_eq!(read("doc_copy").await, read("doc").await);

    shop.execute("UPDATE doc SET body = IF(id = 0, NULL, 'null') WHERE id < 2").await;
    insert(10).await;
    wait_for_rows(&read("doc").await, async || read("doc_copy").await).await;
    for route in ["docs", "served"] {
        shop.env.run(&format!("verify -c s.toml {route}")).await.succeeds();
    }
    assert!(!shop.env.run("export docs").await.stdout.contains('\t'));

    shop.execute_unlogged("UPDATE doc_copy SET body = NULL WHERE id = 10").await;
    shop.env.run("verify -c s.toml docs").await.fails(3, "1 difference");
}
