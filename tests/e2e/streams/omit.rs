//! Columns that must not leave the stream.

use serde_json::{Value, json};
use snapsync_tests::harness::{Redis, TestEnv};

use super::support::{
    CHECK, STREAM, Shop, canal_message, mirror_route, mirrored_items, wait_for_backfill,
    wait_for_route, wait_for_rows,
};
use crate::support::LAB;

#[tokio::test]
async fn an_omitted_column_leaves_the_target_and_never_shows_in_verify() {
    let (shop, mirror) = tokio::join!(Shop::start(), Redis::start(""));
    let env = &shop.env;
    shop.execute("INSERT INTO item VALUES (1, 1, 'secret', 1), (2, 1, 'secret', 1)").await;
    shop.configure(&mirror_route(&mirror, "omit = ['nane']"));
    env.run(CHECK).await.fails(2, "`omit` names \"nane\"");
    shop.configure(&mirror_route(&mirror, "omit = ['id']"));
    env.run(CHECK).await.fails(2, "which the route needs");

    mirror.execute(r#"HSET items 1 {"id":1,"shop":1,"name":"secret","price":1}"#).await;
    shop.configure(&mirror_route(&mirror, "omit = ['NAME']\nverify.settle = '50ms'"));
    for flags in ["", "--json"] {
        let output = env.run(&format!("verify -c s.toml items {flags}")).await;
        assert!(output.stdout.contains("(omitted)") && !output.stdout.contains("secret"));
    }

    let _stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;
    shop.execute("UPDATE item SET name = 'secret 2'; UPDATE item SET price = 2 WHERE id = 1").await;
    let expected = shop.query("SELECT id, shop, price FROM item").await;
    wait_for_rows(&expected, async || mirrored_items(&mirror).await).await;
    wait_for_route(env, "items", |route| route["dropped"] == 2).await;
    env.run("verify -c s.toml items").await.succeeds();

    shop.execute("ALTER TABLE item RENAME COLUMN name TO title; UPDATE item SET price = 3").await;
    let is_stopped = |route: &Value| route["error"].to_string().contains("correct `omit`");
    wait_for_route(env, "items", is_stopped).await;
    assert_eq!(mirrored_items(&mirror).await, expected);
}

#[tokio::test]
async fn no_parked_change_has_an_omitted_column_even_if_it_was_parked_earlier() {
    let env = TestEnv::start(LAB).await;
    let without_key = canal_message("INSERT", &json!({ "name": "secret", "price": 7 }), None);
    let replay = async |messages: &str, settings: &str| {
        env.write("changes.jsonl", messages);
        let route = mirror_route(&env.redis, settings);
        env.write("s.toml", format!("[streams.shop]\nsource.file = 'changes.jsonl'\n{route}"));
        let log = env.run(STREAM).await.fails(3, "parked").stderr;
        log + &env.run("parked -c s.toml list --json").await.succeeds().stdout
    };
    let cut_message = &without_key[..without_key.len() - 1];
    assert!(replay(&format!("{without_key}\n{cut_message}"), "").await.contains("secret"));

    let messages = format!("{without_key}\n{cut_message}").replace('7', "8");
    let output = replay(&messages, "omit = 'name'").await;
    assert!(output.contains("price") && !output.contains("secret"), "{output}");
}
