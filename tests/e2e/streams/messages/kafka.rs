//! Kafka topics that have lost messages, and brokers behind TLS.

use std::io;

use rdkafka::{
    ClientConfig,
    mocking::MockCluster,
    producer::{FutureProducer, FutureRecord},
};
use snapsync_tests::harness::{Certificates, TestEnv};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::{SHORT_SESSION, configure, item, wait_for_items};
use crate::{
    streams::support::{
        CHECK, ITEMS_ROUTE, STREAM, Shop, canal_message, start_stream, wait_for_backfill,
        wait_for_route, wait_until_route_is_idle,
    },
    support::LAB,
};

fn producer(servers: &str) -> FutureProducer {
    ClientConfig::new().set("bootstrap.servers", servers).create().unwrap()
}

async fn send(producer: &FutureProducer, message: &str) {
    producer.send(FutureRecord::to("canal").key("").payload(message), None).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_that_kafka_has_deleted_cause_a_resync_or_stop_a_stream_without_an_origin() {
    let shop = Shop::start().await;
    let env = &shop.env;
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("canal", 1, 1).unwrap();
    let servers = cluster.bootstrap_servers();
    let producer = producer(&servers);
    let configure = |origin: &str| {
        let source = format!("kafka = '{servers}', topic = 'canal', {SHORT_SESSION}");
        env.write(
            "s.toml",
            format!("[streams.shop]\nsource = {{ {source} }}\n{origin}\n{ITEMS_ROUTE}"),
        );
    };
    let origin = format!("origin = '{}'", shop.database.url());
    configure(&origin);
    let mut stream = shop.start_stream().await;
    wait_for_backfill(env, "items").await;
    shop.insert_items(1..2).await;
    send(&producer, &canal_message("INSERT", &shop.items().await["1"], None)).await;
    shop.wait_until_synced().await;
    wait_until_route_is_idle(env, "items").await;
    stream.terminate().await;

    // The mock keeps 5 MB of a partition, so these blank messages push the change out.
    shop.insert_items(2..3).await;
    send(&producer, &canal_message("INSERT", &shop.items().await["2"], None)).await;
    for _ in 0..7 {
        send(&producer, &" ".repeat(900_000)).await;
    }

    configure("");
    env.run(CHECK).await.fails(2, "no longer has");
    env.run(STREAM).await.fails(2, "partition 0 no longer has");

    configure(&origin);
    let stream = shop.start_stream().await;
    shop.wait_until_synced().await;
    stream.wait_for_log("partition 0 no longer has").await;

    // Only the message has this row, so the stream must be reading the topic again.
    send(&producer, &canal_message("INSERT", &item(3, 1), None)).await;
    wait_for_route(env, "items", |route| route["received"] == 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_is_read_over_tls_only_from_a_broker_whose_certificate_is_trusted() {
    let (env, certificates, other) =
        tokio::join!(TestEnv::start(LAB), Certificates::new(), Certificates::new());
    let cluster = MockCluster::new(1).unwrap();
    cluster.create_topic("canal", 1, 1).unwrap();
    let servers = cluster.bootstrap_servers();
    send(&producer(&servers), &canal_message("INSERT", &item(1, 1), None)).await;

    let mock_port = servers.rsplit(':').next().unwrap().parse().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (tls_port, _tls) =
        certificates.start_tls_proxy(listener.local_addr().unwrap().port()).await;
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            connections.spawn(relay(client, mock_port, tls_port));
        }
    });
    let source = format!(
        "kafka = '127.0.0.1:{tls_port}', topic = 'canal', typed = true, \
         properties = {{ 'security.protocol' = 'ssl', 'ssl.ca.location' = '{}' }}",
        certificates.ca
    );
    configure(&env, &source, "");
    env.run(CHECK).await.succeeds();
    let _stream = start_stream(&env).await;

    let config = std::fs::read_to_string(env.path("s.toml")).unwrap();
    env.write("other.toml", config.replace(&certificates.ca, &other.ca));
    let refusal = env.run("check -c other.toml").await;
    wait_for_items(&env, &[item(1, 1)]).await;
    let output = refusal.stdout + &refusal.stderr;
    assert!(refusal.status != 0 && output.contains("certificate verify failed"), "{output}");
}

/// Connects `client` with the mock broker, and makes the broker advertise `advertised_port`.
///
/// A client asks the first broker for the addresses of all brokers, and then connects to those.
async fn relay(mut client: TcpStream, mock_port: u16, advertised_port: u16) -> io::Result<()> {
    let mut broker = TcpStream::connect(("127.0.0.1", mock_port)).await?;
    let (mut requests, mut to_client) = client.split();
    let (mut responses, mut to_broker) = broker.split();
    let address = |port: u16| [&b"127.0.0.1"[..], &u32::from(port).to_be_bytes()].concat();
    let rewrite_responses = async {
        while let Ok(length) = responses.read_u32().await {
            let mut response = vec![0; length as usize];
            responses.read_exact(&mut response).await?;
            let advertised = address(advertised_port);
            while let Some(start) = memchr::memmem::find(&response, &address(mock_port)) {
                response[start..start + advertised.len()].copy_from_slice(&advertised);
            }
            to_client.write_all(&[&length.to_be_bytes()[..], &response].concat()).await?;
        }
        Ok(())
    };
    tokio::select! {
        result = copy(&mut requests, &mut to_broker) => result.map(drop),
        result = rewrite_responses => result,
    }
}
