//! RabbitMQ's types of queues, and queues that have other consumers.

use snapsync_tests::harness::{RabbitMq, TestEnv, wait_until};

use super::{configure, item, wait_for_items};
use crate::{
    streams::support::{CHECK, STREAM, canal_message, start_stream},
    support::LAB,
};

/// Runs each case on a queue of its own.
pub(super) async fn check_queue_types(rabbitmq: &RabbitMq) {
    tokio::join!(
        check_that_a_stream_queue_is_refused(rabbitmq),
        check_single_active_consumer(rabbitmq, "classic"),
        check_single_active_consumer(rabbitmq, "quorum"),
        check_second_consumer_of_a_quorum_queue(rabbitmq),
    );
}

async fn env_for_queue(rabbitmq: &RabbitMq, queue: &str) -> TestEnv {
    let env = TestEnv::start(LAB).await;
    configure(&env, &format!("amqp = '{}', queue = '{queue}', typed = true", rabbitmq.url()), "");
    env
}

/// Publishes ten new items, and waits until the dataset has them.
async fn expect_every_message(env: &TestEnv, rabbitmq: &RabbitMq, queue: &str) {
    let items: Vec<_> = (0..10).map(|id| item(id, 1)).collect();
    rabbitmq.publish_to(queue, items.iter().map(|item| canal_message("INSERT", item, None))).await;
    wait_for_items(env, &items).await;
}

/// Waits until the status of the stream has an error that contains `text`.
async fn wait_for_error(env: &TestEnv, text: &str) {
    wait_until(text, async || {
        env.json("status").await["streams"]["shop"]["error"].to_string().contains(text)
    })
    .await;
}

async fn check_that_a_stream_queue_is_refused(rabbitmq: &RabbitMq) {
    rabbitmq.create_queue("log", "stream", false).await;
    let env = env_for_queue(rabbitmq, "log").await;
    env.run(CHECK).await.fails(2, "is a stream queue");
    env.run(STREAM).await.fails(2, "is a stream queue");
}

async fn check_single_active_consumer(rabbitmq: &RabbitMq, queue_type: &str) {
    let queue = format!("single-{queue_type}");
    rabbitmq.create_queue(&queue, queue_type, true).await;
    let env = env_for_queue(rabbitmq, &queue).await;
    env.run(CHECK).await.succeeds();

    let active = rabbitmq.consume(&queue).await;
    let stream = start_stream(&env).await;
    wait_for_error(&env, "another consumer").await;
    drop(active);
    stream.wait_for_log("the source is back").await;

    let _waiting = rabbitmq.consume(&queue).await;
    expect_every_message(&env, rabbitmq, &queue).await;
}

async fn check_second_consumer_of_a_quorum_queue(rabbitmq: &RabbitMq) {
    rabbitmq.create_queue("shared", "quorum", false).await;
    let env = env_for_queue(rabbitmq, "shared").await;
    let other = rabbitmq.consume("shared").await;
    let stream = start_stream(&env).await;
    wait_for_error(&env, "another consumer").await;
    expect_every_message(&env, rabbitmq, "shared").await;

    drop(other);
    stream.wait_for_log("may have taken messages").await;
    stream.wait_for_log("the source is back").await;
}
