//! Messages from RabbitMQ, Kafka and files.

use rdkafka::{
    ClientConfig,
    mocking::MockCluster,
    producer::{FutureProducer, FutureRecord},
};
use serde_json::{Value, json};
use snapsync_tests::harness::{Rabbit, Signal, TestEnv, until};

use super::{ITEMS, Rows, becomes, canal, export, kill, route_status, stream};
use crate::LAB;

fn item(id: u32, price: u32) -> Value {
    json!({ "id": id, "price": price })
}

async fn holds(env: &TestEnv, items: &[(u32, u32)]) {
    let rows: Rows = items.iter().map(|&(id, price)| (id.to_string(), item(id, price))).collect();
    becomes(&rows, async || export(env, "items").await).await;
}

#[tokio::test]
async fn s7_s8_rabbitmq_is_told_only_of_what_is_delivered_or_parked() {
    let (env, mut rabbit) = tokio::join!(TestEnv::start(LAB), Rabbit::start());
    let source = format!(
        "source = {{ amqp = '{}', queue = 'canal', format = 'canal', typed = true }}",
        rabbit.url()
    );
    let configure =
        |rest: &str| env.write("s.toml", format!("[streams.shop]\n{source}\n{ITEMS}{rest}"));
    configure("window.time = '1h'");
    env.run("check -c s.toml").await.ok();
    let waiting = stream(&env).await;
    let messages = [
        canal("INSERT", &item(1, 1), None),
        canal("INSERT", &item(2, 1), None),
        "{\"cut off".into(),
        canal("INSERT", &json!({ "price": 1 }), None),
        canal("UPDATE", &item(1, 2), Some(&json!({ "price": 1 }))),
        canal("UPDATE", &item(3, 1), Some(&json!({ "id": 2 }))),
        canal("DELETE", &item(1, 2), None),
    ];
    rabbit.publish(messages).await;
    route_status(&env, "items", |route| route["received"] == 6).await;
    kill(&env, waiting).await;
    until("all comes back", async || rabbit.waiting().await == 7).await;

    configure("");
    let mut running = stream(&env).await;
    holds(&env, &[(3, 1)]).await;
    rabbit.restart().await;
    rabbit.publish([canal("INSERT", &item(4, 1), None)]).await;
    holds(&env, &[(3, 1), (4, 1)]).await;
    let truncate = json!({ "database": "shop", "table": "item", "type": "TRUNCATE", "isDdl": true, "sql": "TRUNCATE item", "data": null });
    rabbit.publish([truncate.to_string(), canal("INSERT", &item(4, 2), None)]).await;
    holds(&env, &[(4, 2)]).await;
    running.stop_with(Signal::TERM);
    assert_eq!((running.exit().await, rabbit.waiting().await), (Some(0), 0));

    let listed = env.run("parked -c s.toml list").await.ok().stdout;
    assert!(listed.contains("no Canal message") && listed.contains("no column \"id\""), "{listed}");
    env.run("parked -c s.toml retry").await.fails(3, "2 parked again");
    assert_eq!(env.json("parked -c s.toml drop").await["dropped"], 2);
    assert_eq!(env.json("parked -c s.toml list").await["parked"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn s8_kafka_offsets_follow_delivery() {
    let (env, cluster) = (TestEnv::start(LAB).await, MockCluster::new(1).unwrap());
    cluster.create_topic("canal", 3, 1).unwrap();
    let servers = cluster.bootstrap_servers();
    let producer: FutureProducer =
        ClientConfig::new().set("bootstrap.servers", &servers).create().unwrap();
    let send = async |id: u32, kind| {
        let (key, message) = (id.to_string(), canal(kind, &item(id, 1), None));
        producer.send(FutureRecord::to("canal").key(&key).payload(&message), None).await.unwrap();
    };
    let source = format!(
        "source = {{ kafka = '{servers}', topic = 'canal', typed = true, properties.'session.timeout.ms' = '3000', properties.'heartbeat.interval.ms' = '500' }}"
    );
    let configure =
        |rest: &str| env.write("s.toml", format!("[streams.shop]\n{source}\n{ITEMS}{rest}"));
    for id in 1..5 {
        send(id, "INSERT").await;
    }
    configure("window.time = '1h'");
    env.run("check -c s.toml").await.ok();
    let waiting = stream(&env).await;
    route_status(&env, "items", |route| route["received"] == 4).await;
    kill(&env, waiting).await;

    configure("");
    let mut running = stream(&env).await;
    holds(&env, &[(1, 1), (2, 1), (3, 1), (4, 1)]).await;
    running.stop_with(Signal::TERM);
    send(2, "DELETE").await;
    let _stream = stream(&env).await;
    holds(&env, &[(1, 1), (3, 1), (4, 1)]).await;
    let status =
        route_status(&env, "items", |route| route["backlog"] == 0 && route["received"] != 0).await;
    assert_eq!(status["received"], 1, "what was delivered does not come again");
}

#[tokio::test]
async fn files_of_each_format_are_replayed() {
    let env = TestEnv::start(LAB).await;
    let debezium = |op, before: Value, after: Value| {
        json!({ "op": op, "before": before, "after": after, "source": { "db": "shop", "table": "item" } }).to_string()
    };
    let maxwell = |kind, data: Value, old: Value| {
        json!({ "database": "shop", "table": "item", "type": kind, "data": data, "old": old })
            .to_string()
    };
    for (price, format, lines) in [
        (
            1,
            "'canal', typed = true",
            [
                canal("INSERT", &item(1, 1), None),
                canal("UPDATE", &item(2, 1), Some(&json!({ "id": 1 }))),
            ],
        ),
        (
            2,
            "'debezium'",
            [debezium("c", Value::Null, item(1, 2)), debezium("u", item(1, 2), item(2, 2))],
        ),
        (
            3,
            "'maxwell'",
            [
                maxwell("insert", item(1, 3), Value::Null),
                maxwell("update", item(2, 3), json!({ "id": 1 })),
            ],
        ),
    ] {
        env.write("changes.jsonl", format!("\u{feff}{}\r\n\r\n", lines.join("\r\n")));
        env.write(
            "s.toml",
            format!(
                "[streams.shop]\nsource = {{ file = 'changes.jsonl', format = {format} }}\n{ITEMS}"
            ),
        );
        env.run("stream -c s.toml").await.ok();
        assert_eq!(export(&env, "items").await.into_values().collect::<Vec<_>>(), [item(2, price)]);
    }
    env.write("changes.jsonl", format!("{}\n", debezium("c", Value::Null, item(1, 2))));
    env.run("stream -c s.toml").await.fails(3, "line 1: no Maxwell message");
}
