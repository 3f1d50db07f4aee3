//! Backfills that are interrupted, and scans that read from a replica.

use serde_json::Value;
use snapsync_tests::harness::{Database, DatabaseKind, Redis, TestEnv, wait_until};

use super::support::{
    CHECK, ITEMS_ROUTE, Shop, kill_stream, mirror_route, mirrored_items, wait_for_backfill,
    wait_for_route, wait_for_rows,
};

const ROWS: u64 = 24_000;
/// What an interruption may cost: the scan's last chunk, and the keys in flight.
const MAX_KEYS_REPEATED: u64 = 4000;

/// Waits until the backfill has delivered `rows` rows, and returns the route's status.
async fn wait_for_progress(env: &TestEnv, rows: u64) -> Value {
    wait_for_route(env, "items", |route| route["progress"]["done"].as_u64() >= Some(rows)).await
}

#[tokio::test]
async fn a_backfill_goes_on_after_a_kill_a_database_restart_and_a_new_route() {
    let (mut shop, mirror) = tokio::join!(Shop::start(), Redis::start(""));
    // The scan goes by the primary key, so the cursor must keep text, a time and a number.
    shop.execute(&format!(
        "ALTER TABLE item ADD born DATETIME(3), DROP PRIMARY KEY, ADD PRIMARY KEY (name, born, id), \
         ADD UNIQUE (id); INSERT INTO item \
         SELECT seq, 1, seq % 3, 1, '2026-01-01' + INTERVAL seq % 7 DAY FROM seq_1_to_{ROWS}"
    ))
    .await;
    let route = mirror_route(&mirror, "omit = 'born'\nrate = '3000/s'");
    shop.configure(&route);
    let stream = shop.start_stream().await;
    let status = wait_for_progress(&shop.env, 4000).await;
    assert!(status["progress"]["total"].as_u64() > Some(ROWS / 2), "{status}");
    assert!(status["progress"]["seconds_left"].as_u64() > Some(0), "{status}");
    assert!(shop.env.run("status").await.stdout.contains(" of about "));

    kill_stream(&shop.env, stream).await;
    shop.execute("UPDATE item SET price = 2 WHERE id = 21; DELETE FROM item WHERE id = 42").await;
    let stream = shop.start_stream().await;
    stream.wait_for_log("going on with the resync").await;
    wait_for_progress(&shop.env, 8000).await;
    shop.database.restart().await;
    wait_for_progress(&shop.env, 12_000).await;
    let second_route = ITEMS_ROUTE.replace("routes.items", "routes.second");
    shop.reconfigure(&stream, &(route + &second_route)).await;
    wait_for_backfill(&shop.env, "items").await;

    let expected = shop.query("SELECT id, shop, name, price FROM item").await;
    wait_for_rows(&expected, async || mirrored_items(&mirror).await).await;
    let stats: String = mirror.query("INFO commandstats").await.unwrap();
    let calls = |command: &str| -> u64 {
        let (_, rest) = stats.split_once(&format!("cmdstat_{command}:calls=")).unwrap();
        rest.split(',').next().unwrap().parse().unwrap()
    };
    // Each script also sets two fields of the marker.
    let written_keys = calls("hset") - 2 * calls("exists");
    assert!(written_keys < ROWS + 2 * MAX_KEYS_REPEATED, "{written_keys}");
}

#[tokio::test]
async fn a_scan_reads_from_the_replica_once_that_has_caught_up() {
    let (shop, replica, mirror) = tokio::join!(
        Shop::start(),
        Database::with_change_log(DatabaseKind::Mariadb, ""),
        Redis::start("")
    );
    let env = &shop.env;
    let primary = format!("MASTER_HOST = '127.0.0.1', MASTER_PORT = {}", shop.database.port);
    replica
        .execute(&format!(
            "DROP DATABASE shop; CHANGE MASTER TO {primary}, MASTER_USER = 'root'; START SLAVE"
        ))
        .await;
    shop.configure(&format!("origin = '{}'\n{}", replica.url(), mirror_route(&mirror, "")));
    env.run(CHECK).await.succeeds();

    // The stream starts after these rows, so only a scan that waits for the replica finds them.
    replica.execute("STOP SLAVE SQL_THREAD").await;
    shop.insert_items(0..50).await;
    let _stream = shop.start_stream().await;
    shop.insert_items(50..51).await;
    wait_until("a change passes the waiting scan", async || {
        mirrored_items(&mirror).await.len() == 1
    })
    .await;
    replica.execute("START SLAVE SQL_THREAD").await;
    wait_for_backfill(env, "items").await;
    assert_eq!(mirrored_items(&mirror).await, shop.items().await);

    // A row that only the replica has shows where the scan and its rows come from.
    replica.execute("INSERT INTO item VALUES (99, 1, 'replica', 1)").await;
    wait_until("the replica's row arrives", async || {
        env.run("refresh -c s.toml items --all").await.succeeds();
        mirrored_items(&mirror).await.contains_key("99")
    })
    .await;
}
