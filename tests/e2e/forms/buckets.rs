//! Objects on a real S3 server.

use std::process::Command;

use futures_util::{StreamExt, stream};
use snapsync_tests::harness::{CommandOutput, Process, Proxy, S3Server, TestEnv};

use super::{fixture, gzip};
use crate::support::LAB;

/// One page of a listing has 1,000 objects.
const MANY_OBJECTS: usize = 1010;

#[tokio::test]
async fn a_bucket_is_read_whole_and_only_changed_objects_are_downloaded() {
    let (env, server) = tokio::join!(TestEnv::start(LAB), S3Server::start());
    reads_every_matching_object(&env, &server).await;
    explains_failures_without_secrets(&env, &server).await;
    downloads_only_what_has_changed(&env, &server).await;
}

fn publish(env: &TestEnv, server: &S3Server, address: &str) -> Command {
    let mut command = server.authorize(env.command("--json publish d --force --key id"));
    command.arg(address);
    command
}

async fn reads_every_matching_object(env: &TestEnv, server: &S3Server) {
    let put = async |id: usize| {
        server.put(&format!("a+b c/part {id}+%20.csv.gz"), gzip(format!("id\n{id}\n"))).await;
    };
    stream::iter(0..MANY_OBJECTS).for_each_concurrent(8, put).await;
    server.put("a+b c/notes.txt", "not data").await;
    server.put("a+b c/old/part 0.csv.gz", gzip("id\nold\n")).await;
    server.put("moment.parquet", fixture("moment.parquet")).await;

    for (address, records) in [
        ("s3://shop/a+b c/*.csv.gz", MANY_OBJECTS),
        ("s3://shop/a+b c/part 7+%20.csv.gz", 1),
        ("s3://shop/a*/*/*.gz", 1),
        ("s3://shop/*.parquet", 1),
    ] {
        let output = CommandOutput::capture(publish(env, server, address)).await;
        assert_eq!(output.succeeds().json()["records"], records, "{address}");
    }
}

async fn explains_failures_without_secrets(env: &TestEnv, server: &S3Server) {
    let run = async |address| CommandOutput::capture(publish(env, server, address)).await;
    run("s3://shop/*.xlsx").await.fails(2, "no object matches");
    run("s3://shop/absent.csv").await.fails(1, "no such bucket or object");
    run("s3://shop/a+b c/").await.fails(2, "like s3://");

    let mut command = publish(env, server, "s3://shop/*.parquet");
    command.env("AWS_SECRET_ACCESS_KEY", "hunter2");
    let output = CommandOutput::capture(command).await.fails(1, "SignatureDoesNotMatch");
    assert!(!output.stderr.contains("hunter2") && !output.stderr.contains('<'), "{output:?}");
}

async fn downloads_only_what_has_changed(env: &TestEnv, server: &S3Server) {
    let large = format!("id,text\nlarge,{}\n", "x".repeat(1 << 20));
    server.put("live/large.csv", large.clone()).await;
    server.put("live/small.csv", "id,text\nsmall,old\n").await;
    let proxy = Proxy::start(server.port).await;
    let source = format!(
        "s3 = 's3://shop/live/*.csv', endpoint = 'http://127.0.0.1:{}', region = 'eu-west-1'",
        proxy.port
    );
    env.write(
        "c.toml",
        format!("[datasets.t]\nkey = 'id'\nevery = '100ms'\nsource = {{ {source} }}"),
    );
    let collector = Process::spawn(server.authorize(env.command("collector -c c.toml")));
    collector.wait_for_log("published").await;
    assert!(proxy.take_reply_bytes() > large.len());

    server.put("live/small.csv", "id,text\nsmall,new\n").await;
    collector.wait_for_log_count("published", 2).await;
    assert!(proxy.take_reply_bytes() < large.len());
    assert!(env.run("export t").await.stdout.ends_with("{\"id\":\"small\",\"text\":\"new\"}\n"));
}
