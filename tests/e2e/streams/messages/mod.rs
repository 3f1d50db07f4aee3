//! Change messages from RabbitMQ, Kafka and files.
//!
//! - `kafka`: lost messages and TLS.
//! - `queue_types`: RabbitMQ's types of queues.
//! - `values`: how the content of messages is understood.

mod kafka;
mod queue_types;
mod values;

use rdkafka::{
    ClientConfig,
    mocking::MockCluster,
    producer::{FutureProducer, FutureRecord},
};
use serde_json::{Value, json};
use snapsync_tests::harness::{RabbitMq, TestEnv, wait_until};

use super::support::{
    CHECK, ITEMS_ROUTE, Rows, STREAM, canal_message, export, kill_stream, start_stream,
    wait_for_dataset, wait_for_route, wait_until_route_is_idle,
};
use crate::support::LAB;

/// A route setting under which changes are received, but not delivered during a test.
const NEVER_DELIVER: &str = "window.time = '1h'";
/// Kafka properties under which a consumer group soon forgets a member that has gone.
const SHORT_SESSION: &str =
    "properties.'session.timeout.ms' = '3000', properties.'heartbeat.interval.ms' = '500'";

fn item(id: u32, price: u32) -> Value {
    json!({ "id": id, "price": price })
}

/// Writes the config file. `source` contains the keys of the stream's `source` table.
fn configure(env: &TestEnv, source: &str, route_settings: &str) {
    let config = format!("[streams.shop]\nsource = {{ {source} }}\n{ITEMS_ROUTE}{route_settings}");
    env.write("s.toml", config);
}

/// Waits until the dataset `items` has exactly these records.
async fn wait_for_items(env: &TestEnv, items: &[Value]) {
    let rows: Rows = items.iter().map(|item| (item["id"].to_string(), item.clone())).collect();
    wait_for_dataset(env, "items", &rows).await;
}

#[tokio::test]
async fn rabbitmq_messages_are_acknowledged_only_after_they_are_delivered_or_parked() {
    let (env, mut rabbitmq) = tokio::join!(TestEnv::start(LAB), RabbitMq::start());
    let source =
        format!("amqp = '{}', queue = 'canal', format = 'canal', typed = true", rabbitmq.url());
    configure(&env, &source, NEVER_DELIVER);
    env.run(CHECK).await.succeeds();
    let stream = start_stream(&env).await;
    let not_json = "{\"cut off".to_owned();
    let without_key = canal_message("INSERT", &json!({ "price": 1 }), None);
    let messages = [
        canal_message("INSERT", &item(1, 1), None),
        canal_message("INSERT", &item(2, 1), None),
        not_json,
        without_key,
        canal_message("UPDATE", &item(1, 2), Some(&json!({ "price": 1 }))),
        canal_message("UPDATE", &item(3, 1), Some(&json!({ "id": 2 }))),
        canal_message("DELETE", &item(1, 2), None),
    ];
    rabbitmq.publish(messages).await;
    wait_for_route(&env, "items", |route| route["received"] == 6).await;
    kill_stream(&env, stream).await;
    wait_until("all the messages are back in the queue", async || {
        rabbitmq.ready_message_count().await == 7
    })
    .await;

    configure(&env, &source, "");
    let mut stream = start_stream(&env).await;
    wait_for_items(&env, &[item(3, 1)]).await;

    rabbitmq.restart().await;
    rabbitmq.publish([canal_message("INSERT", &item(4, 1), None)]).await;
    wait_for_items(&env, &[item(3, 1), item(4, 1)]).await;

    let truncate = json!({
        "database": "shop", "table": "item", "type": "TRUNCATE", "isDdl": true,
        "sql": "TRUNCATE item", "data": null,
    });
    rabbitmq.publish([truncate.to_string(), canal_message("INSERT", &item(4, 2), None)]).await;
    wait_for_items(&env, &[item(4, 2)]).await;
    assert_eq!(stream.terminate().await, Some(0));
    assert_eq!(rabbitmq.ready_message_count().await, 0);

    let parked = env.run("parked -c s.toml list").await.succeeds().stdout;
    assert!(parked.contains("no Canal message") && parked.contains("no column \"id\""), "{parked}");
    env.run("parked -c s.toml retry").await.fails(3, "2 parked again");
    assert_eq!(env.json("parked -c s.toml drop").await["dropped"], 2);
    assert_eq!(env.json("parked -c s.toml list").await["parked"], json!([]));

    // These cases share this test's server, because starting one takes long.
    queue_types::check_queue_types(&rabbitmq).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_offsets_are_committed_only_after_their_messages_are_delivered() {
    let env = TestEnv::start(LAB).await;
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("canal", 3, 1).unwrap();
    let servers = cluster.bootstrap_servers();
    let producer: FutureProducer =
        ClientConfig::new().set("bootstrap.servers", &servers).create().unwrap();
    let send = async |kind, id: u32| {
        let key = id.to_string();
        let message = canal_message(kind, &item(id, 1), None);
        producer.send(FutureRecord::to("canal").key(&key).payload(&message), None).await.unwrap();
    };
    let source = format!("kafka = '{servers}', topic = 'canal', typed = true, {SHORT_SESSION}");

    for id in 1..5 {
        send("INSERT", id).await;
    }
    configure(&env, &source, NEVER_DELIVER);
    env.run(CHECK).await.succeeds();
    let stream = start_stream(&env).await;
    wait_for_route(&env, "items", |route| route["received"] == 4).await;
    kill_stream(&env, stream).await;

    configure(&env, &source, "");
    let mut stream = start_stream(&env).await;
    wait_for_items(&env, &[item(1, 1), item(2, 1), item(3, 1), item(4, 1)]).await;
    wait_until_route_is_idle(&env, "items").await;
    stream.terminate().await;

    send("DELETE", 2).await;
    let _stream = start_stream(&env).await;
    wait_for_items(&env, &[item(1, 1), item(3, 1), item(4, 1)]).await;
    let status =
        wait_for_route(&env, "items", |route| route["backlog"] == 0 && route["received"] != 0)
            .await;
    assert_eq!(status["received"], 1, "what was delivered does not come again");
}

fn debezium_message(operation: &str, before: Value, after: Value) -> String {
    let source = json!({ "db": "shop", "table": "item" });
    json!({ "op": operation, "before": before, "after": after, "source": source }).to_string()
}

fn maxwell_message(kind: &str, data: Value, old: Value) -> String {
    json!({ "database": "shop", "table": "item", "type": kind, "data": data, "old": old })
        .to_string()
}

#[tokio::test]
async fn files_of_canal_debezium_and_maxwell_messages_are_replayed() {
    let env = TestEnv::start(LAB).await;
    // Each file inserts the item 1 with a price of its own, and then changes its id to 2.
    let canal = [
        canal_message("INSERT", &item(1, 1), None),
        canal_message("UPDATE", &item(2, 1), Some(&json!({ "id": 1 }))),
    ];
    let debezium = [
        debezium_message("c", Value::Null, item(1, 2)),
        debezium_message("u", item(1, 2), item(2, 2)),
    ];
    let maxwell = [
        maxwell_message("insert", item(1, 3), Value::Null),
        maxwell_message("update", item(2, 3), json!({ "id": 1 })),
    ];
    for (format, messages, price) in [
        ("format = 'canal', typed = true", &canal, 1),
        ("format = 'debezium'", &debezium, 2),
        ("format = 'maxwell'", &maxwell, 3),
    ] {
        // The file has a byte order mark, Windows line ends and an empty line.
        env.write("changes.jsonl", format!("\u{feff}{}\r\n\r\n", messages.join("\r\n")));
        configure(&env, &format!("file = 'changes.jsonl', {format}"), "");
        env.run(STREAM).await.succeeds();
        assert_eq!(export(&env, "items").await.into_values().collect::<Vec<_>>(), [item(2, price)]);
    }

    env.write("changes.jsonl", format!("{}\n", debezium[0]));
    env.run(STREAM).await.fails(3, "line 1: no Maxwell message");
}
