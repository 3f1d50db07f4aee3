//! Files that could be misread, and the flags that their refusals name.

use snapsync_tests::harness::TestEnv;

use super::collect;
use crate::support::{COLLECT_ONCE, LAB};

#[tokio::test]
async fn a_quote_that_would_swallow_rows_is_refused_until_a_flag_decides() {
    let env = TestEnv::start(LAB).await;
    env.write("parts.tsv", "id\tname\n1\t\"Big\n2\tSmall\n3\tPipe 12\"\n4\tNut\n");
    let output = env.run("publish d parts.tsv --key id").await;
    output.fails(2, "line 2").fails(2, "swallow").fails(2, "`--no-quote`").fails(2, "`--quote`");
    assert_eq!(env.json("publish d parts.tsv --key id --no-quote").await["records"], 4);
    assert_eq!(env.json("publish e parts.tsv --key id --quote").await["records"], 2);
    let output = collect(&env, "file = 'parts.tsv', quote = false").await;
    assert_eq!(output.succeeds().json()["records"], 4);
}

#[tokio::test]
async fn two_possible_headers_are_refused_until_a_flag_decides() {
    let env = TestEnv::start(LAB).await;
    env.write("a.csv", "Sorted by,id\n\nid,name\n1,tea\n2,rice\n");
    let output = env.run("publish d a.csv --key id").await;
    output.fails(2, "two lines could be the header").fails(2, "`--skip 2`");
    assert_eq!(env.json("publish d a.csv --key id --skip 2").await["records"], 2);
    assert_eq!(collect(&env, "file = 'a.csv', skip = 2").await.succeeds().json()["records"], 2);
}

#[tokio::test]
async fn a_binary_file_is_named_for_what_it_is() {
    let env = TestEnv::start(LAB).await;
    env.write("goods.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0\xff\xfe");
    for flags in ["", " --format csv"] {
        let output = env.run(&format!("publish d goods.xlsx --key id{flags}")).await;
        let message = output.fails(2, "spreadsheet").stderr;
        assert!(!message.contains("encoding") && !message.contains("format"), "{message}");
    }
}

#[tokio::test]
async fn a_file_with_very_many_columns_is_read() {
    let env = TestEnv::start(LAB).await;
    let names: String = (1..100_000).map(|number| format!(",column{number}")).collect();
    env.write("wide.csv", format!("A title\nid{names}\n1{}\n", ",x".repeat(99_999)));
    assert_eq!(env.json("publish d wide.csv --key id").await["records"], 1);
    assert!(env.run("export d").await.stdout.ends_with("\"column99999\":\"x\"}\n"));
}

#[tokio::test]
async fn tiny_records_count_toward_the_dataset_limit_with_what_they_cost() {
    let env = TestEnv::start(LAB).await;
    // These are about 0.6 MiB of keys and values, and take about 2 MiB of memory.
    let lines: String = (0..36_000).map(|id| format!("{{\"id\":{id}}}\n")).collect();
    env.write("a.jsonl", lines);
    env.write(
        "c.toml",
        "[datasets.t]\nkey = 'id'\nsource.file = 'a.jsonl'\nlimits.dataset = '1MiB'",
    );
    env.run(COLLECT_ONCE).await.fails(2, "`limits.dataset`");
}

#[tokio::test]
async fn an_index_in_another_letter_case_is_refused_with_the_right_spelling() {
    let env = TestEnv::start(LAB).await;
    env.write("a.csv", "id,Region,note\n1,north,\n2,north,\n");
    for flag in ["--index", "--unique"] {
        env.run(&format!("publish d a.csv --key id {flag} region")).await.fails(2, "\"Region\"");
    }
    let output = env.run("publish d a.csv --key id --index note --index absent").await.succeeds();
    assert_eq!(output.stderr.matches("no record has a value").count(), 2);
}
