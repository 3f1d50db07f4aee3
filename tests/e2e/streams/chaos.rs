//! Random changes, while the streams, Redis, the database and the broker are killed at random.

use std::{collections::BTreeSet, time::Duration};

use mysql_async::prelude::Queryable;
use serde_json::{Value, json};
use snapsync_tests::harness::{Engine, Rabbit, Redis, until};

use super::{ITEMS, Rows, Shop, becomes, canal, export};

/// One random change to `rows`: its statement, and the rows before and after.
fn change(random: &mut fastrand::Rng, rows: &mut Rows) -> (String, Option<Value>, Option<Value>) {
    let (id, other, price) = (random.u32(..300), random.u32(..300), random.u32(..1 << 30));
    let row = |id: u32| json!({ "id": id, "shop": id % 4, "name": "n", "price": price });
    let before = rows.remove(&id.to_string());
    let update = |to: u32| {
        (
            format!(
                "UPDATE item SET id = {to}, shop = {}, price = {price} WHERE id = {id}",
                to % 4
            ),
            Some(row(to)),
        )
    };
    let (sql, after) = match random.u8(..4) {
        _ if before.is_none() => {
            (format!("INSERT INTO item VALUES ({id}, {}, 'n', {price})", id % 4), Some(row(id)))
        }
        0 => (format!("DELETE FROM item WHERE id = {id}"), None),
        1 if !rows.contains_key(&other.to_string()) => update(other),
        _ => update(id),
    };
    rows.extend(after.iter().map(|row| (row["id"].to_string(), row.clone())));
    (sql, before, after)
}

/// `SEED` and `ROUNDS` in the environment make it another run, or a longer one.
#[tokio::test]
async fn targets_end_equal_to_the_table() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (mut random, mut rows) = (fastrand::Rng::with_seed(setting("SEED", 1)), Rows::new());
    let (mut shop, mut rabbit, cache) =
        tokio::join!(Shop::open(Engine::Mariadb, ""), Rabbit::start(), Redis::start(""));
    let routes = |stream: &str| {
        let target = format!("{{ invalidate = '{}', keys = ['{stream}:{{id}}'] }}", cache.url());
        let cached = format!(
            "[streams.{stream}.routes.cache]\ntable = 'shop.item'\nkey = 'id'\ntarget = {target}\nwindow.time = '200ms'\n"
        );
        ITEMS
            .replace("streams.shop", &format!("streams.{stream}"))
            .replace("= 'items'", &format!("= '{stream}'"))
            + &cached
    };
    let behind_canal = format!(
        "source = {{ amqp = '{}', queue = 'canal' }}\norigin = '{}'",
        rabbit.url(),
        shop.database.url()
    );
    shop.configure(&format!(
        "{}[streams.relayed]\n{behind_canal}\n{}",
        routes("shop"),
        routes("relayed")
    ));
    let mut stream = shop.stream().await;
    until("both streams have begun", async || {
        cache.ask::<u32>("DBSIZE").await == Ok(2) && stream.log().matches("streaming").count() == 2
    })
    .await;
    let _node = shop.env.node("").await;

    let mut faults: Vec<_> = (0..setting("ROUNDS", 14)).map(|round| round % 7).collect();
    random.shuffle(&mut faults);
    let mut touched = BTreeSet::new();
    for fault in faults {
        let (mut connection, mut messages) = (shop.database.connect().await.unwrap(), Vec::new());
        for _ in 0..random.u32(10..60) {
            let (sql, before, after) = change(&mut random, &mut rows);
            // Each key is cached just before its row changes, so any that remains was missed.
            for id in before.iter().chain(&after).map(|row| row["id"].to_string()) {
                cache.tell(&format!("MSET shop:{id} stale relayed:{id} stale")).await;
                touched.insert(id);
            }
            connection.query_drop(sql).await.unwrap();
            messages.push(match (&before, &after) {
                (Some(old), Some(row)) => canal("UPDATE", row, Some(old)),
                (None, Some(row)) => canal("INSERT", row, None),
                _ => canal("DELETE", before.as_ref().unwrap(), None),
            });
        }
        rabbit.publish(messages).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..400))).await;
        match fault {
            0 => shop.database.restart().await,
            1 => rabbit.restart().await,
            // Redis comes back empty, or as it was at the last of these.
            2 => shop.env.redis.tell("SAVE").await,
            3 | 4 => shop.env.redis.restart().await,
            _ => {}
        }
        if fault >= 4 {
            stream.kill();
            shop.env
                .redis
                .tell("DEL snapsync:{.stream.shop}:lease snapsync:{.stream.relayed}:lease")
                .await;
            stream = shop.env.spawn("stream -c s.toml");
        }
    }
    assert!(touched.len() > 100 && shop.items().await == rows);
    for dataset in ["shop", "relayed"] {
        becomes(&rows, async || export(&shop.env, dataset).await).await;
        until("no stale key is left", async || {
            cache.ask::<Vec<String>>(&format!("KEYS {dataset}:*")).await.unwrap().is_empty()
        })
        .await;
    }
}
