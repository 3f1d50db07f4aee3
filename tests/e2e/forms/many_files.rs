//! Patterns that stand for several files.

use std::{fs, io::Write, process::Command};

use snapsync_tests::harness::{CommandOutput, TestEnv};

use super::{gzip, records_of};
use crate::support::LAB;

#[tokio::test]
async fn a_pattern_reads_its_files_in_order_and_must_match_one() {
    let env = TestEnv::start(LAB).await;
    for folder in ["a[1]*", "a[1]*/north", "a[1]*/south"] {
        fs::create_dir(env.path(folder)).unwrap();
    }
    env.write("a[1]*/north/1.csv", "id\nn\n");
    env.write("a[1]*/north/.1.csv", "id\nhidden\n");
    env.write("a[1]*/south/2.csv.gz", gzip("id\ns\n"));
    env.write("a[1]*/c.toml", "[datasets.t]\nkey = 'id'\nsource.file = '*/*.csv*'");
    env.run("collector --once -c a[1]*/c.toml").await.succeeds();
    let expected = "{\"id\":\"n\"}\n{\"id\":\"s\"}\n";
    assert_eq!(env.run("export t").await.stdout, expected);
    assert_eq!(records_of(&env, "--key id a*/north/1.csv a*/south/*").await, expected);

    env.write("a[1]*/north/0.csv", "id\nn\n");
    env.run("publish d a*/*/*.csv").await.fails(2, "used on line 2 of a[1]*/north/0.csv");
    env.run("publish d a*/*.parquet").await.fails(2, "no file matches");
    env.run("publish d **/*.csv").await.fails(2, "`**` is not supported");
}

#[tokio::test]
async fn a_file_that_appears_during_the_read_stops_the_publish() {
    let env = TestEnv::start(LAB).await;
    // The command waits at this pipe, so the test knows that it has listed the files.
    let pipe = env.path("1.csv");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let publish = CommandOutput::capture(env.command("publish d *.csv --key id"));
    let add_file = async {
        let open = move || fs::OpenOptions::new().write(true).open(pipe).unwrap();
        let mut writer = tokio::task::spawn_blocking(open).await.unwrap();
        env.write("2.csv", "id\n2\n");
        writer.write_all(b"id\n1\n").unwrap();
    };
    let (output, ()) = tokio::join!(publish, add_file);
    output.fails(1, "the set of files changed");
}
