//! Data in the forms in which people have it. `tests/files/make.py` made the binary files.
//!
//! - `spreadsheets`, `parquet`: those formats.
//! - `packed`: gzip, zstd and zip.
//! - `many_files`, `buckets`: patterns, and S3.
//! - `first_minute`: `up` with a file in place of a config.

mod buckets;
mod first_minute;
mod many_files;
mod packed;
mod parquet;
mod spreadsheets;

use std::{
    fs,
    io::{Cursor, Write},
};

use flate2::{Compression, write::GzEncoder};
use snapsync_tests::harness::TestEnv;
use zip::{ZipWriter, write::SimpleFileOptions};

fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!("files/{name}")).unwrap()
}

/// Copies a file from `tests/files` into the environment's folder.
fn copy_fixture(env: &TestEnv, name: &str) {
    env.write(name, fixture(name));
}

/// Publishes over whatever the dataset had, and returns its records as JSON Lines.
async fn records_of(env: &TestEnv, file_and_flags: &str) -> String {
    env.run(&format!("publish d --force {file_and_flags}")).await.succeeds();
    env.run("export d").await.succeeds().stdout
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
    for (path, content) in files {
        writer.start_file(*path, SimpleFileOptions::default().compression_level(Some(1))).unwrap();
        writer.write_all(content).unwrap();
    }
    writer.finish().unwrap().into_inner()
}
