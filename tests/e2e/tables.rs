//! Datasets with several tables.

use serde::Deserialize;
use serde_json::{Value, json};
use snapsync_tests::harness::{Database, DatabaseKind, TestEnv};

use crate::support::{COLLECT_ONCE, LAB, head_version, ready_node};

const CONFIG: &str = r#"
    [datasets.geo.tables.provinces]
    source = { file = "provinces.csv" }
    key = "code"
    unique = ["name"]

    [datasets.geo.tables.cities]
    source = { file = "cities.csv" }
    key = "code"
    types = { provinceCode = "number" }
    indexes = ["provinceCode"]
    unique = ["name"]
    references = { provinceCode = "provinces" }
"#;
const PROVINCES: &str = "code,name\n11,Beijing\n13,Hebei\n";
/// One city has the same key and the same name as a province.
const CITIES: &str = "code,name,provinceCode\n11,Beijing,11\n1301,Shijiazhuang,13\n9,Nowhere,\n";

async fn start_with_geo() -> TestEnv {
    let env = TestEnv::start(LAB).await;
    env.write("c.toml", CONFIG);
    env.write("provinces.csv", PROVINCES);
    env.write("cities.csv", CITIES);
    env.run(COLLECT_ONCE).await.succeeds();
    env
}

#[tokio::test]
async fn each_table_has_its_own_keys_listing_and_indexes() {
    let env = start_with_geo().await;
    let node = ready_node(&env, "").await;
    let get = async |path: &str| node.get(&format!("/v1/datasets/geo/{path}")).await;
    let list = async |query: &str| {
        let mut keys = Vec::new();
        let mut cursor = json!("");
        while let Some(next) = cursor.as_str() {
            let page = get(&format!("records?limit=1&{query}&cursor={next}")).await.json();
            keys.push(page["records"][0]["key"].as_str().unwrap().to_owned());
            cursor = page["next"].clone();
        }
        keys.sort();
        keys
    };
    assert_eq!(get("records/cities:1301").await.json()["provinceCode"], 13);
    assert_eq!(list("table=provinces").await, ["provinces:11", "provinces:13"]);
    assert_eq!(list("table=cities&index=provinceCode&value=11").await, ["cities:11"]);
    assert_eq!(get("by/name/Beijing?table=cities").await.json()["provinceCode"], 11);
    assert_eq!(get("by/name/Hebei?table=cities").await.status, 404);
    assert_eq!(get("records?table=towns").await.json()["error"]["code"], "no_such_table");
    assert!(get("by/name/Hebei").await.text.contains("name in the table provinces"));

    env.write("provinces.csv", format!("{PROVINCES}14,Shanxi\n"));
    env.write("cities.csv", format!("{CITIES}1401,Taiyuan,14\n"));
    let version = env.json(COLLECT_ONCE).await["version"].clone();
    assert_eq!(list(&format!("table=provinces&min_version={version}")).await.len(), 3);
    assert_eq!(env.run("export geo --table cities").await.succeeds().stdout.lines().count(), 4);
    let diff = env.json("diff geo --table provinces").await;
    assert_eq!(json!([diff["added"], diff["records"][0]["key"]]), json!([1, "provinces:14"]));
    env.run("export geo --table towns").await.fails(2, "it has [cities, provinces]");
}

#[tokio::test]
async fn a_missing_reference_or_a_failed_source_publishes_no_table() {
    let env = start_with_geo().await;
    let version = head_version(&env, "geo").await;

    env.write("provinces.csv", "code,name\n11,Beijing\n");
    let held = env.run(COLLECT_ONCE).await.fails(3, "held").stdout;
    assert!(held.contains("\"cities:1301\", which refers to \"provinces:13\""), "{held}");

    env.write("provinces.csv", "code,name\n11,Peking\n13,Hebei\n");
    std::fs::remove_file(env.path("cities.csv")).unwrap();
    env.run(COLLECT_ONCE).await.fails(2, "the table cities");
    env.run("publish geo provinces.csv --key code").await.fails(2, "geo has tables");
    assert_eq!(head_version(&env, "geo").await, version);

    env.write("c.toml", CONFIG.replace("= \"provinces\" }", "= \"regions\" }"));
    env.run(COLLECT_ONCE).await.fails(2, "refers to \"regions\"");
}

#[tokio::test]
async fn the_library_gives_each_table_a_typed_view_of_one_snapshot() {
    #[derive(Deserialize)]
    struct City {
        #[serde(rename = "provinceCode")]
        province_code: Option<u32>,
    }
    let env = start_with_geo().await;
    let node = snapsync_node::Node::connect(&env.url).unwrap();
    node.ready().await;
    let geo = node.snapshot("geo").unwrap();
    let cities = node.typed::<City>("geo", 10).table("cities").at(&geo).unwrap();
    let provinces = node.typed::<Value>("geo", 10).table("provinces").at(&geo).unwrap();

    let code = cities.get("1301").unwrap().unwrap().province_code.unwrap();
    assert_eq!(provinces.get(&code.to_string()).unwrap().unwrap()["name"], "Hebei");
    assert_eq!((cities.records(), provinces.iter().count()), (3, 2));
    assert_eq!(cities.find("provinceCode", "11").unwrap().count(), 1);
    assert!(cities.get_by("name", "Hebei").unwrap().is_none());
    assert!(node.typed::<Value>("geo", 10).table("towns").get("1").is_err());
}

/// Collects two tables while `write` changes both without pause. The first query is slow.
async fn assert_one_transaction(url: &str, slow_query: &str, write: impl AsyncFn()) {
    let env = TestEnv::start(LAB).await;
    let table = |name, query| {
        format!(
            "[datasets.t.tables.{name}]\nkey = 'id'\nsource = {{ sql = '{url}', query = '{query}' }}\n"
        )
    };
    env.write("c.toml", table("a", slow_query) + &table("b", "SELECT id, n FROM t"));
    let keep_writing = async {
        loop {
            write().await;
        }
    };
    let output = tokio::select! {
        output = env.run(COLLECT_ONCE) => output,
        () = keep_writing => unreachable!(),
    };
    output.succeeds();
    let exported =
        async |table| env.run(&format!("export t --table {table}")).await.json()["n"].clone();
    assert_eq!(exported("a").await, exported("b").await);
}

#[tokio::test]
async fn tables_on_one_server_are_read_in_one_transaction() {
    for (kind, settings, slow_query) in [
        (
            DatabaseKind::Mariadb,
            "--transaction-isolation=READ-COMMITTED",
            "SELECT id, n, SLEEP(1) AS s FROM t",
        ),
        (DatabaseKind::Postgres, "", "SELECT id, n, pg_sleep(1)::text AS s FROM t"),
    ] {
        let database = Database::start(kind, settings).await;
        database
            .execute("CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 0)")
            .await;
        let write = async || database.execute("UPDATE t SET n = n + 1").await;
        assert_one_transaction(&database.url(), slow_query, write).await;
    }
}
