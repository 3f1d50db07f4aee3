//! Tests of both kinds of index, through the snapshot that owns them.

use std::{collections::HashMap, sync::Arc};

use bytesize::ByteSize;
use snapsync_common::{Error, KeyHash, LoadedVersion, format::Indexes};

use crate::{
    Query, QueryError, Snapshot,
    memory::PagePool,
    testing::{EncodedVersion, TestChange, first_version},
};

/// Returns a version with an exact index on `tag`, and an ordered one on `ordered`.
fn indexed(records: &[(&str, &str)], ordered: &str) -> LoadedVersion {
    let loaded = first_version(records, &[]);
    let mut manifest = loaded.manifest().clone();
    let Ok(tag) = "tag".parse();
    let Ok(ordered) = ordered.parse();
    manifest.settings.indexes = Indexes::new(&[tag], &[], &[ordered]).unwrap();
    LoadedVersion::new(manifest, loaded.table().clone()).unwrap()
}

fn next(old: &Snapshot, changes: &[TestChange<'_>]) -> Snapshot {
    Snapshot::new(EncodedVersion::delta(&old.loaded, changes).loaded(), Some(old))
}

fn keys(snapshot: &Snapshot, query: Query) -> Vec<String> {
    snapshot.query(&query).unwrap().map(|record| record.key().into()).collect()
}

fn sorted_keys(snapshot: &Snapshot, tag: &str) -> Vec<String> {
    let mut keys = keys(snapshot, Query::new("tag").value(tag));
    keys.sort();
    keys
}

/// Returns two keys that have the same short hash, so that an index cannot tell them apart.
fn colliding_keys() -> [String; 2] {
    let mut keys_by_hash = HashMap::new();
    let mut candidates = (0..).map(|number: u32| number.to_string());
    let mut pair = candidates.find_map(|key| {
        let earlier = keys_by_hash.insert(KeyHash::of(key.as_bytes()).short(), key.clone())?;
        Some([earlier, key])
    });
    pair.as_mut().unwrap().sort();
    pair.unwrap()
}

#[test]
fn an_exact_index_finds_strings_array_elements_and_numbers_as_written() {
    let records = [
        ("a", r#"{"tag":"x"}"#),
        ("b", r#"{"tag":["x","y"]}"#),
        ("c", r#"{"tag":7.50}"#),
        ("d", r#"{"tag":null}"#),
    ];
    let snapshot = Snapshot::new(indexed(&records, "n"), None);
    assert_eq!(sorted_keys(&snapshot, "x"), ["a", "b"]);
    assert_eq!(sorted_keys(&snapshot, "y"), ["b"]);
    assert_eq!(sorted_keys(&snapshot, "7.50"), ["c"]);
    assert!(sorted_keys(&snapshot, "7.5").is_empty());
    assert!(sorted_keys(&snapshot, "null").is_empty());
}

#[cfg(feature = "http")]
#[test]
fn an_exact_index_lists_in_hash_order_and_resumes_after_any_key() {
    // With this many keys, some are in the same bucket.
    let keys: Vec<_> = (0..12_000).map(|key| key.to_string()).collect();
    let records: Vec<_> = keys.iter().map(|key| (key.as_str(), r#"{"tag":"x"}"#)).collect();
    let snapshot = Snapshot::new(indexed(&records, "n"), None);
    let query = Query::new("tag").value("x");
    let all: Vec<_> = snapshot.iter().map(|record| record.0.key).collect();
    let bucket = |key| KeyHash::of(key).short().bucket();
    assert!(all.windows(2).any(|pair| bucket(pair[0]) == bucket(pair[1])));

    for pair in all.windows(2) {
        let next = snapshot.matches(&query, Some(pair[0])).unwrap().next().unwrap();
        assert_eq!(next.entry.key, pair[1]);
    }
}

#[test]
fn records_with_the_same_short_hash_are_kept_apart_through_changes() {
    let [first, second] = colliding_keys();
    let mut records = vec![(&*first, r#"{"tag":"x","n":2}"#), (&*second, r#"{"tag":"x","n":1}"#)];
    // The other records keep the change small enough for an update.
    let other_keys: Vec<_> = (0..50).map(|number| format!("other {number}")).collect();
    records.extend(other_keys.iter().map(|key| (key.as_str(), "{}")));
    let old = Snapshot::new(indexed(&records, "n:number"), None);
    assert_eq!(keys(&old, Query::new("n")), [&*second, &*first]);

    let new = next(&old, &[(&second, Some(r#"{"tag":"y","n":3}"#))]);
    assert_eq!(sorted_keys(&new, "x"), [&*first]);
    assert_eq!(sorted_keys(&new, "y"), [&*second]);
    assert_eq!(keys(&new, Query::new("n")), [&*first, &*second]);
    assert_eq!(keys(&next(&new, &[(&first, None)]), Query::new("n")), [&*second]);
}

#[test]
fn an_open_range_of_addresses_stays_within_its_ip_version() {
    let records = [("v4", r#"{"ip":"255.0.0.1"}"#), ("v6", r#"{"ip":"2001:db8::"}"#)];
    let snapshot = Snapshot::new(indexed(&records, "ip:ip"), None);
    assert_eq!(keys(&snapshot, Query::new("ip").from("::ffff:1.0.0.0")), ["v4"]);
    assert!(keys(&snapshot, Query::new("ip").to("::1").descending()).is_empty());
    assert_eq!(keys(&snapshot, Query::new("ip")), ["v4", "v6"]);
}

#[test]
fn of_two_indexes_with_one_name_only_a_query_that_needs_an_order_uses_the_ordered_one() {
    let records = [("a", r#"{"tag":"X"}"#), ("b", r#"{"tag":"x"}"#)];
    let snapshot = Snapshot::new(indexed(&records, "tag:nocase"), None);
    assert_eq!(keys(&snapshot, Query::new("tag").value("x")), ["b"]);
    assert_eq!(keys(&snapshot, Query::new("tag").value("x").ascending()), ["a", "b"]);
}

#[test]
fn a_query_that_does_not_suit_its_index_is_refused() {
    let snapshot = Snapshot::new(indexed(&[("a", "{}")], "n:number"), None);
    for query in [
        Query::new("tag"),
        Query::new("tag").value("x").descending(),
        Query::new("tag").value("x").value("y"),
        Query::new("n").value("1").from("1"),
        Query::new("n").prefix("1"),
        Query::new("n").to("ten"),
    ] {
        assert!(matches!(snapshot.query(&query).err(), Some(QueryError::Invalid(_))), "{query:?}");
    }
    assert_eq!(snapshot.get_by("tag", "x").err(), Some(QueryError::NotUnique));
}

#[test]
fn an_index_that_does_not_fit_is_refused_and_leaves_nothing_reserved() {
    let pool = Arc::new(PagePool::new(Some(ByteSize(1500))));
    let mut records = vec![("a", r#"{"tag":1,"n":1}"#)];
    records.extend(["b", "c", "d", "e", "f", "g", "h"].map(|key| (key, "{}")));
    let old = Snapshot::build(indexed(&records, "n"), None, None, &pool).unwrap();
    let used_bytes = pool.total_bytes();

    // The last list is too large even before it is packed into leaves.
    for (field, count) in [("n", 100), ("tag", 5000), ("tag", 800_000)] {
        let record = format!(r#"{{"{field}":{:?}}}"#, Vec::from_iter(0..count));
        let new = EncodedVersion::delta(&old.loaded, &[("a", Some(&record))]).loaded();
        for previous in [None, Some(&old)] {
            let result = Snapshot::build(new.clone(), previous, None, &pool);
            assert!(matches!(result, Err(Error::TooLarge(_))));
            assert_eq!(pool.total_bytes(), used_bytes);
        }
    }
}
