//! Set-ups that cannot work are named, and harm neither data nor other routes.

use serde_json::json;
use snapsync_tests::harness::{Engine, found, until};

use super::{COLUMNS, ITEMS, Shop, export, route_status};

fn route(name: &str, rest: &str) -> String {
    format!("[streams.shop.routes.{name}]\n{rest}\n")
}

#[tokio::test]
async fn check_names_them_and_an_unfit_route_holds_up_no_other() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    let (env, url) = (&shop.env, shop.database.url());
    shop.run("CREATE TABLE odd (id FLOAT PRIMARY KEY); CREATE TABLE packed (id INT PRIMARY KEY, t TEXT COMPRESSED); CREATE TABLE narrow (id INT PRIMARY KEY)").await;
    let from = |table: &str, rest: &str| {
        route(table, &format!("table = 'shop.{table}'\nkey = 'id'\n{rest}"))
    };
    let fetch = |list: &str| {
        from(
            "item",
            &format!(
                "target.dataset = 'd'\nfetch.query = 'SELECT {list} FROM shop.item WHERE id IN ({{keys}})'"
            ),
        )
    };
    let hash = format!("target = {{ mirror = '{}', hash = 'h' }}", env.url);
    for (config, expected) in [
        (from("odd", "target.dataset = 'd'"), "is a FLOAT"),
        (from("packed", "target.dataset = 'd'"), "is COMPRESSED"),
        (
            from("item", &format!("target = {{ sql = '{url}', table = 'narrow' }}")),
            "add the column",
        ),
        (from("item", &hash) + &from("narrow", &hash), "erase each other"),
        (fetch("name"), "must return the key"),
        (fetch("id, price AS id"), "two columns named"),
        (fetch("id") + "patch = ['prize']", "no column \"prize\""),
    ] {
        shop.configure(&config);
        env.run("check -c s.toml").await.fails(2, expected);
    }

    shop.configure(&(from("later", "target.dataset = 'later'") + ITEMS));
    let _stream = shop.stream().await;
    route_status(env, "later", |route| route["error"].to_string().contains("no table matches"))
        .await;
    shop.stock(0..5).await;
    shop.is_mirrored().await;
}

#[tokio::test]
async fn rows_that_a_statement_undoes_or_drops_do_not_stay() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    shop.run("CREATE TABLE log (id INT) ENGINE MyISAM").await;
    shop.stock(0..8).await;
    shop.configure(ITEMS);
    let _stream = shop.stream().await;
    shop.is_mirrored().await;
    shop.run("BEGIN; INSERT INTO item (id) VALUES (8); SAVEPOINT s; INSERT INTO item (id) VALUES (9); INSERT INTO log VALUES (1); ROLLBACK TO s; COMMIT").await;
    shop.is_mirrored().await;
    shop.run("ALTER IGNORE TABLE item ADD UNIQUE (shop)").await;
    shop.is_mirrored().await;
    assert_eq!(shop.items().await.len(), 5);
}

#[tokio::test]
async fn a_child_tables_columns_are_not_taken_for_the_parents() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    let env = &shop.env;
    shop.stock(1..2).await;
    shop.run("CREATE TABLE tag (id INT PRIMARY KEY, item INT, name TEXT); INSERT INTO tag VALUES (50, 1, 'red')").await;
    let tables =
        "tables = [{ table = 'shop.item', key = 'id' }, { table = 'shop.tag', key = 'item' }]";
    let cache = |key: &str| {
        route(
            "cache",
            &format!("{tables}\ntarget = {{ invalidate = '{}', keys = ['{key}'] }}", env.url),
        )
    };
    shop.configure(&cache("item:{idd}"));
    env.run("check -c s.toml").await.fails(2, "\"idd\"");
    let query = "SELECT item.id, item.name, tag.name AS tag FROM shop.item JOIN shop.tag ON item = item.id WHERE item.id IN ({keys})";
    shop.configure(
        &(cache("item:{id}")
            + &route(
                "items",
                &format!(
                    "{tables}\npatch = ['name']\nfetch.query = '{query}'\ntarget.dataset = 'items'"
                ),
            )),
    );
    env.redis.tell("MSET item:1 x item:50 x").await;
    let _stream = shop.stream().await;
    route_status(env, "items", |route| route["resyncs"] == 1).await;
    shop.run("UPDATE tag SET name = 'blue'").await;
    until("the tag changes", async || {
        export(env, "items").await["1"] == json!({ "id": 1, "name": "item 1", "tag": "blue" })
    })
    .await;
    until("the parent's key goes", async || {
        env.redis.ask("KEYS item:*").await == Ok(vec!["item:50".to_owned()])
    })
    .await;
}

#[tokio::test]
async fn a_migration_refuses_what_would_lose_rows() {
    let shop = Shop::open(Engine::Mariadb, "").await;
    let env = &shop.env;
    shop.stock(0..20).await;
    shop.run(&format!("CREATE TABLE moved {COLUMNS}; CREATE TABLE other {COLUMNS}; INSERT INTO moved (id) VALUES (99)")).await;
    let plain = route(
        "r",
        &format!(
            "table = 'shop.item'\nkey = 'id'\ntarget = {{ sql = '{}', table = 'moved' }}",
            shop.database.url()
        ),
    );
    let config = plain.clone() + "[migrations.m]\nroute = 'r'";
    shop.configure(&config);
    let migrate = async |args: &str| env.run(&format!("--json migrate -c s.toml m {args}")).await;
    let reach = async |phase: &str| {
        found(phase, async || {
            Some(migrate(&format!("advance {phase}")).await).filter(|run| run.status == 0)
        })
        .await
        .json()
    };
    migrate("run").await.fails(2, "--overwrite");
    let mut runner = env.spawn("migrate -c s.toml m run --overwrite");
    assert_eq!([&reach("dual").await["epoch"], &reach("dual").await["epoch"]], [2, 2]);
    migrate("advance new").await.fails(3, "does not lead to new");

    let status = async || migrate("status").await.json();
    until("it is verified", async || status().await["blockers"] == json!([])).await;
    shop.run("UPDATE item SET price = 5 WHERE id < 3").await;
    until("a writer that ignores the switch shows", async || status().await["one_sided"] == 3)
        .await;

    // The new table loses rows after its verify, first with no one there to notice.
    runner.stop_with(snapsync_tests::harness::Signal::TERM);
    shop.run("DELETE FROM moved").await;
    migrate("advance").await.fails(3, "is `run` running?");
    migrate("reads 50").await.fails(3, "may be stale");
    let _runner = env.spawn("migrate -c s.toml m run");
    until("it is mended", async || shop.rows("SELECT * FROM moved").await.len() == 20).await;
    shop.run("DELETE FROM moved").await;
    reach("flipped").await;
    assert_eq!(shop.rows("SELECT * FROM moved").await.len(), 20);

    shop.configure(&config.replace("'moved'", "'other'"));
    migrate("status").await.fails(2, "restore that");
    shop.configure(&plain);
    env.spawn("stream -c s.toml").says("belong to the migration m").await;
}
