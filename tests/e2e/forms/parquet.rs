//! Parquet files as pyarrow writes them.

use snapsync_tests::harness::TestEnv;

use super::{copy_fixture, fixture, records_of};
use crate::support::{COLLECT_ONCE, LAB};

const TYPES: &str = r#"{"id":1,"name":"a\"é","price":0.10,"wide":-1234567890123456789012345678901234567890.0500,"ratio":0.1,"day":"2026-01-31","local":"2026-01-31T12:00:00.123456789","time":"09:30:00.5","bytes":"/wA=","uuid":"00000000-0000-0000-0000-0000000000ff","json":{"a":[1.10]},"grid":[[1,null],[],null,[2]],"points":{"1":{"x":5,"tags":["a","b"]},"2":null}}
{"id":18446744073709551615,"name":"","price":-7.00,"wide":null,"ratio":"NaN","day":"9999-12-31","local":"1969-12-31T23:59:59.999999999","time":null,"bytes":"YWJj","uuid":null,"json":null,"grid":[],"points":{}}
{"id":3,"name":null,"price":null,"wide":null,"ratio":"-Infinity","day":null,"local":null,"time":null,"bytes":null,"uuid":null,"json":null,"grid":null,"points":null}
"#;

#[tokio::test]
async fn every_type_is_exact_however_the_file_stores_it() {
    let env = TestEnv::start(LAB).await;
    for compression in ["snappy", "gzip", "zstd"] {
        let name = format!("types-{compression}.parquet");
        copy_fixture(&env, &name);
        assert_eq!(records_of(&env, &format!("{name} --key id")).await, TYPES, "{name}");
    }
    copy_fixture(&env, "moment.parquet");
    let records = records_of(&env, "moment.parquet --key id").await;
    assert_eq!(records, "{\"id\":1,\"at\":\"2026-01-31T12:00:00.123Z\"}\n");
}

#[tokio::test]
async fn a_file_that_cannot_be_read_whole_is_refused() {
    let env = TestEnv::start(LAB).await;
    copy_fixture(&env, "float16.parquet");
    let output = env.run("publish d float16.parquet --key id").await;
    output.fails(2, "the column \"weight\" has the type Float16");

    let whole = fixture("types-zstd.parquet");
    env.write("a.parquet", &whole[..whole.len() - 100]);
    env.run("publish d a.parquet --key id").await.fails(2, "cut short");

    env.write("a.parquet", &whole);
    env.run("publish d a.parquet --key name")
        .await
        .fails(2, "row 2: the key field \"name\" is empty");
    env.write(
        "c.toml",
        "[datasets.t]\nkey = 'id'\nsource.file = 'a.parquet'\nlimits.dataset = '1KB'",
    );
    env.run(COLLECT_ONCE).await.fails(2, "`limits.dataset`");
}
