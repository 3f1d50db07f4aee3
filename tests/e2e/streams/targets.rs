//! One contract for every target that holds rows, with `verify` and `refresh` on each.

use serde_json::{Value, json};
use snapsync_tests::harness::{Engine, Proxy, Redis, Search, Signal};

use super::{COLUMNS, Rows, Shop, becomes, export, kill, route_status};

pub(super) enum Target {
    Dataset,
    Mirror(Redis),
    Search(Search),
    /// Two tables in each of two databases.
    Shards,
}

const SHARDS: [&str; 4] = ["even.item_00", "odd.item_01", "even.item_02", "odd.item_03"];

impl Target {
    fn port(&self, shop: &Shop) -> u16 {
        match self {
            Self::Dataset => shop.env.redis.port,
            Self::Mirror(redis) => redis.port,
            Self::Search(search) => search.port,
            Self::Shards => shop.database.port,
        }
    }

    fn config(&self, port: u16) -> String {
        let at = format!("127.0.0.1:{port}");
        match self {
            Self::Dataset => "dataset = 'items'".into(),
            Self::Mirror(_) => format!("mirror = 'redis://{at}', hash = 'items'"),
            Self::Search(_) => format!("search = 'http://{at}', index = 'items'"),
            Self::Shards => format!(
                "sql = ['mysql://root@{at}/even', 'mysql://root@{at}/odd'], table = 'item_{{shard}}', shard_by = 'shop', shards = 4, pad = 2"
            ),
        }
    }

    pub(super) async fn rows(&self, shop: &Shop) -> Rows {
        match self {
            Self::Dataset => export(&shop.env, "items").await,
            Self::Mirror(redis) => {
                let fields: Vec<(String, String)> = redis.ask("HGETALL items").await.unwrap();
                fields
                    .into_iter()
                    .map(|(key, json)| (key, serde_json::from_str(&json).unwrap()))
                    .collect()
            }
            Self::Search(search) => {
                search.ask("POST /items/_refresh", Value::Null).await;
                let found = search.ask("POST /items/_search", json!({ "size": 10_000 })).await;
                let hits = found["hits"]["hits"].as_array().into_iter().flatten();
                hits.map(|hit| (hit["_id"].as_str().unwrap().into(), hit["_source"].clone()))
                    .collect()
            }
            Self::Shards => {
                let mut all = Rows::new();
                for (shard, table) in SHARDS.iter().enumerate() {
                    let rows = shop.rows(&format!("SELECT * FROM {table}")).await.into_iter();
                    all.extend(
                        rows.map(|(id, row)| {
                            if row["shop"] == shard && !all.contains_key(&id) {
                                (id, row)
                            } else {
                                (format!("{id} in {table}"), row)
                            }
                        })
                        .collect::<Vec<_>>(),
                    );
                }
                all
            }
        }
    }
}

async fn keeps_the_contract(target: Target) {
    let shop = Shop::open(Engine::Mariadb, "").await;
    let (env, proxy) = (&shop.env, Proxy::to(target.port(&shop)).await);
    shop.run("CREATE DATABASE even; CREATE DATABASE odd").await;
    for table in SHARDS {
        shop.run(&format!("CREATE TABLE {table} {COLUMNS}")).await;
    }
    let route = format!(
        "[streams.shop.routes.items]\ntable = 'shop.item'\nkey = 'id'\ntarget = {{ {} }}\nverify.settle = '100ms'\n",
        target.config(proxy.port)
    );
    let agrees = async || becomes(&shop.items().await, async || target.rows(&shop).await).await;

    // S11: the backfill is slow, and the rows change under it.
    shop.stock(0..3000).await;
    shop.configure(&format!("{route}rate = '1500/s'"));
    env.run("check -c s.toml").await.ok();
    let stream = shop.stream().await;
    for round in 0..20 {
        shop.run(&format!("UPDATE item SET price = price + 1 WHERE id % 97 = {round}; DELETE FROM item WHERE id % 89 = {round} AND id > 50; DO SLEEP(0.05)")).await;
    }
    agrees().await;
    route_status(env, "items", |route| route["resyncs"] == 1).await;

    // S2 and S8: keys and shards change twice within a window, and the process dies before it closes.
    shop.configure(&format!("{route}window.time = '1h'"));
    kill(env, stream).await;
    let stream = shop.stream().await;
    for change in [
        "id = 5001 WHERE id = 1",
        "id = 5002 WHERE id = 5001",
        "shop = 3 WHERE id = 2",
        "shop = 0 WHERE id = 2",
    ] {
        shop.run(&format!("UPDATE item SET {change}")).await;
    }
    route_status(env, "items", |route| route["backlog"].as_u64() >= Some(4)).await;
    kill(env, stream).await;
    shop.configure(&route);
    let stream = shop.stream().await;
    agrees().await;

    // S7: an update is retried, a delete follows it, and both are read again after a restart.
    proxy.cut();
    shop.run("UPDATE item SET price = 50 WHERE id = 3").await;
    if !matches!(target, Target::Dataset) {
        route_status(env, "items", |route| route["failures"] != 0).await;
    }
    shop.run("DELETE FROM item WHERE id = 3").await;
    proxy.mend();
    agrees().await;
    kill(env, stream).await;
    let mut stream = shop.stream().await;
    shop.run("UPDATE item SET price = 51 WHERE id = 4").await;
    agrees().await;

    let unlogged = async |sql: &str| shop.run(&format!("SET sql_log_bin = 0; {sql}")).await;
    unlogged("INSERT INTO item VALUES (6000, 1, 'new', 1); DELETE FROM item WHERE id = 5; UPDATE item SET price = 9, shop = 1 WHERE id = 6").await;
    let found = env.run("--json verify -c s.toml items").await.fails(3, "3 differences").json();
    let faults: Vec<_> = found["differences"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| format!("{} {}", found["key"], found["fault"]))
        .collect();
    assert_eq!(faults.join(", ").replace('"', ""), "5 extra, 6 different, 6000 missing");
    assert_eq!(found["differences"][1]["fields"]["shop"], json!({ "source": 1, "target": 2 }));
    assert_eq!(env.json("verify -c s.toml items --repair").await["repaired"], 3);
    assert_eq!(target.rows(&shop).await, shop.items().await);

    // With no stream running, the command stands in for it.
    stream.stop_with(Signal::TERM);
    unlogged("UPDATE item SET price = 70 WHERE id IN (7, 8); DELETE FROM item WHERE id = 9").await;
    env.run("refresh -c s.toml items --key 7").await.ok();
    assert_eq!(env.run("--json verify -c s.toml items").await.json()["different"], 1);
    env.run("refresh -c s.toml items --all").await.ok();
    assert_eq!(target.rows(&shop).await, shop.items().await);

    let _stream = shop.stream().await;
    if let Target::Mirror(mut redis) = target {
        redis.restart().await;
        let target = Target::Mirror(redis);
        becomes(&shop.items().await, async || target.rows(&shop).await).await;
    }
}

#[tokio::test]
async fn a_dataset_keeps_the_contract() {
    keeps_the_contract(Target::Dataset).await;
}

#[tokio::test]
async fn a_mirror_keeps_the_contract() {
    keeps_the_contract(Target::Mirror(Redis::start("").await)).await;
}

#[tokio::test]
async fn an_index_keeps_the_contract() {
    keeps_the_contract(Target::Search(Search::start().await)).await;
}

#[tokio::test]
async fn shards_keep_the_contract() {
    keeps_the_contract(Target::Shards).await;
}

#[tokio::test]
async fn s9_a_cascade_is_warned_of_and_repaired_on_schedule() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.run("CREATE TABLE shop (id INT PRIMARY KEY); INSERT INTO shop VALUES (0), (1), (2), (3)")
        .await;
    shop.run("ALTER TABLE item ADD CONSTRAINT owner FOREIGN KEY (shop) REFERENCES shop (id) ON DELETE CASCADE").await;
    shop.stock(0..40).await;
    shop.configure(super::ITEMS);
    assert!(
        shop.env
            .run("check -c s.toml")
            .await
            .ok()
            .stdout
            .contains("the foreign key owner of shop.item has a cascade")
    );
    let stream = shop.stream().await;
    shop.is_mirrored().await;
    shop.run("DELETE FROM shop WHERE id = 1").await;
    assert!(
        shop.env
            .run("verify -c s.toml items")
            .await
            .fails(3, "10 differences")
            .stdout
            .contains("extra     5\n")
    );
    shop.configure(&format!("{}verify = {{ cron = '* * * * * *', repair = true }}", super::ITEMS));
    stream.says("repaired=10 left=0").await;
    shop.is_mirrored().await;
}

#[tokio::test]
async fn s10_collations_and_live_writes_are_no_differences() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    let columns = "CHARSET utf8mb4 COLLATE @ PRIMARY KEY, hits INT, seen TIMESTAMP DEFAULT NOW() ON UPDATE NOW())";
    shop.run(&format!(
        "CREATE TABLE word (id VARCHAR(9) {}",
        columns.replace('@', "utf8mb4_general_ci")
    ))
    .await;
    shop.run(&format!("CREATE TABLE copy (id VARCHAR(9) {}", columns.replace('@', "utf8mb4_bin")))
        .await;
    shop.run("SET NAMES utf8mb4; INSERT INTO word SELECT CONCAT(ELT(seq % 4 + 1, 'a', 'B', 'é', '_'), seq), 0, '2020-01-01' FROM seq_1_to_5000").await;
    shop.configure(&format!(
        "[streams.shop.routes.copy]\ntable = 'shop.word'\nkey = 'id'\ntarget = {{ sql = '{}', table = 'copy' }}\n\
         window.time = '700ms'\nverify = {{ settle = '50ms', time_column = 'seen' }}",
        shop.database.url()
    ));
    let _stream = shop.stream().await;
    route_status(&shop.env, "copy", |route| route["resyncs"] == 1).await;
    let write = async {
        loop {
            shop.run("UPDATE word SET hits = hits + 1, id = IF(hits % 2, UPPER(id), LOWER(id)) WHERE id LIKE 'a1%' ORDER BY RAND() LIMIT 5").await;
        }
    };
    let verdict = tokio::select! {
        verdict = shop.env.json("verify -c s.toml copy") => verdict,
        never = write => never,
    };
    assert_eq!(verdict["differences"], json!([]));
    becomes(&shop.rows("SELECT id, hits FROM word").await, async || {
        shop.rows("SELECT id, hits FROM copy").await
    })
    .await;

    shop.run("SET sql_log_bin = 0; UPDATE word SET id = 'b1' WHERE id = 'B1'; UPDATE copy SET hits = 9 WHERE id = 'B5'").await;
    let recent =
        shop.env.run("verify -c s.toml copy --since 1h").await.fails(3, "1 difference").stdout;
    assert!(recent.starts_with("missing   b1\n"), "{recent}");
    assert_eq!(shop.env.json("verify -c s.toml copy --repair").await["repaired"], 3);
}

#[tokio::test]
async fn a_unique_value_moves_between_rows_and_never_takes_one_over() {
    for engine in [Engine::Mariadb, Engine::Mysql] {
        let shop = Shop::open(engine, "").await;
        let mail = "id INT PRIMARY KEY, mail VARCHAR(9) CHARSET utf8mb4 COLLATE";
        shop.run(&format!("CREATE TABLE user ({mail} utf8mb4_bin UNIQUE); CREATE TABLE copy ({mail} utf8mb4_general_ci UNIQUE, own INT)")).await;
        shop.run("INSERT INTO user VALUES (1, 'a'), (2, 'b'), (3, 'c')").await;
        shop.configure(&format!("[streams.shop.routes.copy]\ntable = 'shop.user'\nkey = 'id'\nbatch = 2\ntarget = {{ sql = '{}', table = 'copy' }}", shop.database.url()));
        let _stream = shop.stream().await;
        route_status(&shop.env, "copy", |route| route["resyncs"] == 1).await;
        shop.run("UPDATE copy SET own = id").await;
        let agrees = async || {
            let expected = shop
                .rows("SELECT id, mail, IF(id < 4, id, NULL) AS own FROM user WHERE id < 6")
                .await;
            becomes(&expected, async || shop.rows("SELECT * FROM copy").await).await;
        };
        shop.run("BEGIN; DELETE FROM user WHERE id = 1; INSERT INTO user VALUES (4, 'a'); COMMIT")
            .await;
        agrees().await;
        // The two that swap come in different deliveries.
        shop.run("BEGIN; UPDATE user SET mail = '' WHERE id = 2; INSERT INTO user VALUES (5, 'e'); UPDATE user SET mail = 'b' WHERE id = 3; UPDATE user SET mail = 'c' WHERE id = 2; COMMIT").await;
        agrees().await;
        shop.run("INSERT INTO user VALUES (6, 'B')").await;
        route_status(&shop.env, "copy", |route| {
            route["error"].to_string().contains("Duplicate entry")
        })
        .await;
        agrees().await;
    }
}
