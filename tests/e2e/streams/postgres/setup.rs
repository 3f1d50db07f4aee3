//! What a stream needs in the database, what it creates there, and how it is removed again.

use std::fs;

use snapsync_tests::harness::{Database, DatabaseKind, TestEnv};

use super::{start_shop, value_of, wait_until_true};
use crate::{
    streams::support::{
        CHECK, ITEMS_ROUTE, STREAM, Shop, route_config, wait_for_backfill, wait_until_route_is_idle,
    },
    support::LAB,
};

const PUBLISHED_TABLES: &str = "SELECT string_agg(tablename, ' ' ORDER BY tablename) \
    FROM pg_publication_tables";
const RETIRE: &str = "retire -c s.toml shop";

/// Runs the statements that `check` names in its first fatal finding, which must have `cause`.
async fn follow_advice(shop: &Shop, cause: &str) {
    let output = shop.env.run(CHECK).await.fails(2, cause);
    let text = output.stdout + &output.stderr;
    let line = text.lines().find(|line| line.contains(cause)).unwrap();
    let (_, advice) = line.rsplit_once("run ").unwrap();
    shop.execute(advice.rsplit_once(';').unwrap().0).await;
}

#[tokio::test]
async fn check_names_each_missing_setting_and_grant_with_a_statement_that_works() {
    let (env, database) =
        tokio::join!(TestEnv::start(LAB), Database::start(DatabaseKind::Postgres, ""));
    let mut shop = Shop { env, database };
    shop.execute(
        "CREATE SCHEMA shop; CREATE TABLE shop.item (id int PRIMARY KEY); CREATE USER sync; \
         INSERT INTO shop.item VALUES (1); ALTER TABLE shop.item ENABLE ROW LEVEL SECURITY; \
         ALTER DATABASE shop SET search_path = shop",
    )
    .await;
    let url = shop.database.url().replace("root", "sync");
    shop.configure_with_url(&url, ITEMS_ROUTE);
    follow_advice(&shop, "wal_level is replica").await;
    shop.database.restart().await;
    for cause in ["may not replicate", "cannot read", "row security", "create the publication"] {
        follow_advice(&shop, cause).await;
    }
    shop.execute("ALTER PUBLICATION snapsync_shop SET (publish = 'insert')").await;
    follow_advice(&shop, "leaves out some kinds").await;
    shop.execute("ALTER PUBLICATION snapsync_shop DROP TABLE item").await;
    follow_advice(&shop, "the publication does not list").await;
    shop.execute("ALTER PUBLICATION snapsync_shop SET TABLE item (id)").await;
    follow_advice(&shop, "only some rows or columns").await;
    shop.env.run(CHECK).await.succeeds();
    assert_eq!(value_of(&shop, "SELECT count(*) FROM pg_replication_slots").await, 0);

    let _stream = shop.start_stream().await;
    wait_for_backfill(&shop.env, "items").await;
    shop.execute("INSERT INTO item VALUES (2)").await;
    shop.wait_until_synced().await;
}

#[tokio::test]
async fn a_table_without_a_replica_identity_is_never_published() {
    let shop = start_shop("").await;
    let env = &shop.env;
    shop.execute("CREATE TABLE log (id int); CREATE TABLE other (id int)").await;
    let log_route = route_config("log", "table = 'shop.log'\nkey = 'id'\ntarget.dataset = 'log'");
    shop.configure(&(ITEMS_ROUTE.replace("shop.item'", "shop.item*'") + &log_route));
    env.run(CHECK).await.fails(2, "shop.log has no primary key or other replica identity");
    let stream = shop.start_stream().await;
    assert_eq!(value_of(&shop, PUBLISHED_TABLES).await, "item");

    shop.execute("CREATE TABLE item_2 (LIKE item); INSERT INTO item_2 VALUES (2)").await;
    stream.wait_for_log("shop.item_2 has no primary key").await;
    shop.execute("UPDATE log SET id = 1; UPDATE other SET id = 1; UPDATE item_2 SET id = 3").await;
    shop.execute("ALTER TABLE item_2 ADD PRIMARY KEY (id)").await;
    wait_until_true(&shop, &format!("({PUBLISHED_TABLES}) = 'item item_2'")).await;

    shop.execute("ALTER TABLE item DROP CONSTRAINT item_pkey").await;
    wait_until_true(&shop, &format!("({PUBLISHED_TABLES}) = 'item_2'")).await;
    shop.execute("UPDATE item SET id = 1").await;
}

#[tokio::test]
async fn it_logs_in_with_each_kind_of_password_over_tls_and_keeps_the_password_secret() {
    let shop = start_shop("").await;
    let env = &shop.env;
    let methods = ["scram-sha-256", "md5", "password"];
    let mut rules = String::from("host all root 127.0.0.1/32 trust\n");
    for (index, method) in methods.iter().enumerate() {
        let encryption = if *method == "md5" { "md5" } else { "scram-sha-256" };
        let create = format!("CREATE USER user{index} SUPERUSER PASSWORD 'hunter2/é'");
        shop.execute(&format!("SET password_encryption = '{encryption}'; {create}")).await;
        rules += &format!("hostssl all user{index} 127.0.0.1/32 {method}\n");
    }
    fs::write(shop.database.folder().join("data/pg_hba.conf"), rules).unwrap();
    shop.execute("SELECT pg_reload_conf()").await;

    let configure = |user: usize, password: &str| {
        let url = shop.database.url().replace("root", &format!("user{user}:{password}"));
        let names = "source.slot = 'mine'\nsource.publication = 'My \"own\"'";
        let ca = &shop.database.certificates.ca;
        shop.configure_with_url(&url, &format!("source.ca = '{ca}'\n{names}\n{ITEMS_ROUTE}"));
    };
    for user in 0..methods.len() {
        configure(user, "hunter2%2F%C3%A9");
        let mut stream = shop.start_stream().await;
        wait_until_route_is_idle(env, "items").await;
        shop.insert_items(user as u32..user as u32 + 1).await;
        shop.wait_until_synced().await;
        stream.terminate().await;
    }
    configure(0, "hunter3");
    let output = env.run(STREAM).await.fails(2, "password authentication failed");
    assert!(!output.stderr.contains("hunter"));
}

#[tokio::test]
async fn retire_drops_the_slot_and_the_publication_of_a_stopped_stream() {
    let shop = start_shop("").await;
    let env = &shop.env;
    let objects =
        "(SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication)";
    shop.configure(ITEMS_ROUTE);
    let mut stream = shop.start_stream().await;
    env.run(RETIRE).await.fails(3, "stop all its processes");
    assert_eq!(value_of(&shop, objects).await, 2);

    stream.terminate().await;
    wait_until_true(&shop, "SELECT NOT bool_or(active) FROM pg_replication_slots").await;
    assert!(env.run(RETIRE).await.succeeds().stdout.contains("dropped the publication"));
    assert_eq!(value_of(&shop, objects).await, 0);
    assert!(env.json("status").await["streams"]["shop"].is_null());

    shop.execute("CREATE PUBLICATION shared").await;
    shop.configure(&format!("source.publication = 'shared'\n{ITEMS_ROUTE}"));
    assert!(env.run(RETIRE).await.succeeds().stdout.contains("kept the publication shared"));
    assert_eq!(value_of(&shop, objects).await, 1);
}

#[tokio::test]
async fn an_sql_target_and_a_migration_say_that_they_need_mysql() {
    let env = TestEnv::start(LAB).await;
    let config = |target: &str, rest: &str| {
        let settings =
            format!("table = 'a.b'\nkey = 'id'\ntarget = {{ sql = '{target}', table = 't' }}");
        let route = route_config("r", &settings);
        format!("[streams.shop]\nsource.postgres = 'postgres://u@127.0.0.1:1/a'\n{route}{rest}")
    };
    env.write("s.toml", config("postgres://u@127.0.0.1:1/b", ""));
    env.run(CHECK).await.fails(2, "only to MySQL and MariaDB");
    env.write("s.toml", config("mysql://u@127.0.0.1:2/b", "[migrations.m]\nroute = 'r'"));
    env.run(CHECK).await.fails(2, "only to MySQL and MariaDB");
}
