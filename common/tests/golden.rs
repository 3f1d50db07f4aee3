//! Bytes that a release has stored must open in every later one. Never regenerate these files.
#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::{collections::BTreeMap, fs, sync::Arc};

use snapsync_common::{
    History, LoadPath, NoCache, PageCache, PageTable, Version,
    format::{CatalogEntry, Document, Manifest, Segment, archive},
    load::load,
    store::{EmbeddedStore, Lease, LeaseStore, VersionStore},
};

fn stored(name: &str) -> Vec<u8> {
    fs::read(format!("tests/format-1/{name}")).unwrap()
}

/// The two versions of the golden dataset.
fn expected() -> [BTreeMap<String, String>; 2] {
    let record =
        |id: u32, name: &str| (id.to_string(), format!(r#"{{"id":{id},"name":"{name}"}}"#));
    let first: BTreeMap<_, _> =
        (0..200).map(|id| record(id, &format!("élan {}", id * id))).collect();
    let mut second = first.clone();
    second.remove("1");
    second.extend([record(0, "changed"), record(200, "added")]);
    [first, second]
}

fn assert_holds(table: &PageTable, expected: &BTreeMap<String, String>) {
    assert_eq!(table.records(), expected.len() as u64);
    for (key, value) in expected {
        assert_eq!(table.get(key.as_bytes()).unwrap().value(), value.as_bytes());
    }
}

#[tokio::test]
async fn format_1_in_redis_opens() {
    let (store, lease) = (EmbeddedStore::default(), Lease::new("golden".parse().unwrap()));
    store.acquire(&lease).await.unwrap();
    for name in ["snapshot-0.bin", "snapshot-1.bin", "delta-0.bin"] {
        store.put_segment(&lease, &Segment::parse(stored(name).into()).unwrap()).await.unwrap();
    }
    let (manifests, cache) = (stored("manifests.jsonl"), Arc::new(NoCache) as Arc<dyn PageCache>);
    let lines: Vec<_> = manifests.split_inclusive(|&byte| byte == b'\n').collect();
    assert_eq!(lines.len(), 2);
    for (line, expected) in lines.into_iter().zip(expected()) {
        let manifest = Manifest::decode(line).unwrap();
        store.commit(&lease, manifest.parent.map(|p| p.version), &manifest).await.unwrap();
        let history = History::read(&store, &lease.dataset, Version(0)).await.unwrap();
        let path = LoadPath::to(&manifest, None, &history).unwrap();
        let loaded = load(&store, &lease.dataset, &path, None, &cache).await.unwrap();
        assert_holds(loaded.content.table(), &expected);
    }
    assert_eq!(CatalogEntry::decode(&stored("check.json")).unwrap().time.0, 1_798_231_212_294);
}

#[tokio::test]
async fn format_1_on_disk_opens() {
    let (file, cache) = (stored("golden.copy"), Arc::new(NoCache) as Arc<dyn PageCache>);
    let copied = archive::read(archive::segments(&file[..]), &cache).await.unwrap();
    assert_eq!(copied.tail, None);
    assert_holds(copied.content.table(), &expected()[1]);
}
