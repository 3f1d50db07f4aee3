//! Files that are compressed, or in a zip archive.

use axum::{Router, http::header::CONTENT_ENCODING, routing::get};
use snapsync_tests::harness::TestEnv;

use super::{fixture, gzip, records_of, zip};
use crate::support::{COLLECT_ONCE, HttpServer, LAB};

const FIRST_HALF: &str = "id,rate\nEUR,1.08\n";
const SECOND_HALF: &str = "GBP,1.27\n";
const CSV: &[u8] = b"id,rate\nEUR,1.08\nGBP,1.27\n";
const RECORDS: &str = "{\"id\":\"EUR\",\"rate\":\"1.08\"}\n{\"id\":\"GBP\",\"rate\":\"1.27\"}\n";

fn zstd(content: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(content.as_ref(), 1).unwrap()
}

#[tokio::test]
async fn every_packing_gives_all_records_and_a_cut_file_none() {
    let env = TestEnv::start(LAB).await;
    for (name, content) in [
        ("a.csv.gz", [gzip(FIRST_HALF), gzip(SECOND_HALF)].concat()),
        ("A.CSV.ZST", [zstd(FIRST_HALF), zstd(SECOND_HALF)].concat()),
        ("a.zip", zip(&[("README.txt", b"Rates"), ("__MACOSX/._a.csv", b"x"), ("a/a.csv", CSV)])),
        ("b.zip", zip(&[("a.csv.gz", &gzip(CSV))])),
    ] {
        env.write(name, &content);
        assert_eq!(records_of(&env, &format!("{name} --key id")).await, RECORDS, "{name}");
        for size in [0, 2, 12, content.len() - 1] {
            env.write(name, &content[..size]);
            env.run(&format!("publish d {name} --force")).await.fails(2, "cut short");
        }
    }
}

#[tokio::test]
async fn an_archive_of_several_files_needs_a_member() {
    let env = TestEnv::start(LAB).await;
    env.write("a.zip", zip(&[("license_plates.txt", CSV), ("other.txt", CSV)]));
    env.run("publish d a.zip --key id --format csv").await.fails(2, "`--member`");

    let workbook = fixture("prices.ods");
    env.write("a.zip", zip(&[("2026/rates.csv", CSV), ("2026/prices.ods", &workbook)]));
    env.run("publish d a.zip --key id").await.fails(2, "`--member`").fails(2, "2026/rates.csv");
    env.run("publish d a.zip --key id --member b.csv").await.fails(2, "but the archive has");
    for member in ["rates.csv", "2026/rates.csv"] {
        assert_eq!(records_of(&env, &format!("a.zip --key id --member {member}")).await, RECORDS);
    }
    assert_eq!(env.json("publish e a.zip --key sku --member prices.ods").await["records"], 2);
}

#[tokio::test]
async fn a_download_is_unpacked_as_often_as_it_was_packed() {
    let env = TestEnv::start(LAB).await;
    let router = Router::new()
        .route("/plain.csv.gz", get(async || gzip(CSV)))
        .route("/declared.csv.gz", get(async || ([(CONTENT_ENCODING, "gzip")], gzip(CSV))))
        .route("/twice.csv.gz", get(async || ([(CONTENT_ENCODING, "gzip")], gzip(gzip(CSV)))))
        .route("/download", get(async || zip(&[("rates.csv", CSV)])))
        .route("/export", get(async || fixture("prices.xlsx")))
        .route("/rates.json.zst", get(async || zstd(r#"{"rates": {"EUR": 1.08}}"#)));
    let server = HttpServer::start(router).await;
    let url = &server.url;
    for path in ["plain.csv.gz", "declared.csv.gz", "twice.csv.gz", "download"] {
        assert_eq!(records_of(&env, &format!("{url}/{path} --key id")).await, RECORDS, "{path}");
    }
    assert_eq!(env.json(&format!("publish e {url}/export --key sku")).await["records"], 2);

    let json = format!("{url}/rates.json.zst --key id --at /rates");
    env.run(&format!("publish d {json}")).await.fails(2, "`--keyed`");
    let records = records_of(&env, &format!("{json} --keyed")).await;
    assert_eq!(records, "{\"id\":\"EUR\",\"value\":1.08}\n");
}

#[tokio::test]
async fn the_limits_count_unpacked_bytes() {
    let env = TestEnv::start(LAB).await;
    let blank_lines = [CSV, &vec![b'\n'; 2 << 20]].concat();
    for (name, content) in [
        ("a.csv.gz", gzip(&blank_lines)),
        ("a.csv.zst", zstd(&blank_lines)),
        ("a.zip", zip(&[("a.csv", &blank_lines)])),
    ] {
        env.write(name, content);
        let config =
            format!("[datasets.t]\nkey = 'id'\nsource.file = '{name}'\nlimits.dataset = '1MiB'");
        env.write("c.toml", config);
        env.run(COLLECT_ONCE).await.fails(2, "unpacks to more than the limit of 1.0 MiB");
    }
}
