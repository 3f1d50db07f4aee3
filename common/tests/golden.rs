//! Checks that this release can read the bytes that earlier releases stored.
//!
//! Never regenerate the files in `format-1`.
#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::{collections::BTreeMap, fs};

use snapsync_common::{
    History, LoadPath, NoCache, PageTable, Version,
    format::{CatalogEntry, Document, Manifest, Segment, archive},
    load::load_uncached,
    store::{EmbeddedStore, Lease, LeaseStore, VersionStore},
};

fn read_fixture(name: &str) -> Vec<u8> {
    fs::read(format!("tests/format-1/{name}")).unwrap()
}

/// Returns the records of the golden dataset's two versions.
fn expected_versions() -> [BTreeMap<String, String>; 2] {
    let record =
        |id: u32, name: &str| (id.to_string(), format!(r#"{{"id":{id},"name":"{name}"}}"#));
    let first: BTreeMap<_, _> =
        (0..200).map(|id| record(id, &format!("élan {}", id * id))).collect();
    let mut second = first.clone();
    second.remove("1");
    second.extend([record(0, "changed"), record(200, "added")]);
    [first, second]
}

fn assert_has_records(table: &PageTable, expected: &BTreeMap<String, String>) {
    assert_eq!(table.records(), expected.len() as u64);
    for (key, value) in expected {
        assert_eq!(table.get(key.as_bytes()).unwrap().value(), value.as_bytes());
    }
}

#[tokio::test]
async fn format_1_segments_and_documents_can_be_read() {
    let store = EmbeddedStore::default();
    let lease = Lease::new("golden".parse().unwrap());
    store.acquire(&lease).await.unwrap();
    for name in ["snapshot-0.bin", "snapshot-1.bin", "delta-0.bin"] {
        let segment = Segment::parse(read_fixture(name).into()).unwrap();
        store.put_segment(&lease, &segment).await.unwrap();
    }
    let manifests = read_fixture("manifests.jsonl");
    let lines: Vec<_> = manifests.split_inclusive(|&byte| byte == b'\n').collect();
    assert_eq!(lines.len(), 2);
    for (line, expected) in lines.into_iter().zip(expected_versions()) {
        let manifest = Manifest::decode(line).unwrap();
        let head = manifest.parent.map(|parent| parent.version);
        store.commit(&lease, head, &manifest).await.unwrap();
        let history = History::read(&store, &lease.dataset, Version(0)).await.unwrap();
        let path = LoadPath::to(&manifest, None, &history).unwrap();
        let loaded = load_uncached(&store, &lease.dataset, &path, None).await.unwrap();
        assert_has_records(loaded.table(), &expected);
    }
    let catalog_entry = CatalogEntry::decode(&read_fixture("check.json")).unwrap();
    assert_eq!(catalog_entry.time.0, 1_798_231_212_294);
}

#[tokio::test]
async fn a_format_1_archive_can_be_read() {
    let file = read_fixture("golden.copy");
    let archive = archive::read(archive::segments(&file[..]), &NoCache::shared()).await.unwrap();
    assert_eq!(archive.trailing_error, None);
    assert_has_records(archive.version.table(), &expected_versions()[1]);
}
