//! Tests of the typed view on a running node.

use std::sync::Arc;

use serde::Deserialize;
use snapsync_common::store::{EmbeddedStore, seed};

use crate::{
    NodeConfig, TypedError, Unserved,
    testing::{ITEMS, publish_delta, start_node, store_with},
};

const ONE: &str = r#"{"price":1}"#;
const TWO: &str = r#"{"price":2}"#;
const THREE: &str = r#"{"price":3}"#;

#[derive(Debug, Deserialize)]
struct Item {
    price: u32,
}

#[tokio::test]
async fn a_new_version_shows_at_once_and_its_unchanged_records_stay_cached() {
    let store = store_with(&[("kept", ONE), ("changed", TWO), ("deleted", TWO)]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let items = node.typed::<Item>(ITEMS, 100);
    let old = items.snapshot().unwrap();
    let kept = items.get("kept").unwrap().unwrap();
    assert_eq!(items.get("changed").unwrap().unwrap().price, 2);
    assert_eq!(items.get("deleted").unwrap().unwrap().price, 2);

    publish_delta(&store, &[("changed", Some(THREE)), ("deleted", None)]).await;
    node.next(ITEMS, old.version()).await.unwrap();

    assert!(Arc::ptr_eq(&kept, &items.clone().get("kept").unwrap().unwrap()));
    assert_eq!(items.get("changed").unwrap().unwrap().price, 3);
    assert!(items.get("deleted").unwrap().is_none());
    assert_eq!(old.get("changed").unwrap().unwrap().price, 2);
    assert_eq!(old.records(), 3);
}

#[tokio::test]
async fn a_snapshot_lists_and_finds_typed_records() {
    let store = Arc::new(EmbeddedStore::default());
    seed(&*store, ITEMS, &[("a", ONE), ("b", TWO), ("c", TWO)], &["price"]).await.unwrap();
    let node = start_node(&store, NodeConfig::default()).await;
    let items = node.typed::<Item>(ITEMS, 100).snapshot().unwrap();

    assert_eq!(items.iter().map(|item| item.unwrap().price).sum::<u32>(), 5);
    let found: Vec<_> = items.find("price", "2").unwrap().map(|item| item.unwrap().price).collect();
    assert_eq!(found, [2, 2]);
    assert!(items.find("color", "red").is_err());
}

#[tokio::test]
async fn a_record_that_does_not_fit_is_named_and_harms_no_other() {
    let store = store_with(&[("good", ONE), ("bad", "{}")]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let items = node.typed::<Item>(ITEMS, 100);

    assert_eq!(
        items.get("bad").unwrap_err().to_string(),
        r#"the record "bad" does not fit the type: missing field `price` at line 1 column 2"#
    );
    assert_eq!(items.get("good").unwrap().unwrap().price, 1);
}

#[tokio::test]
async fn a_view_of_a_dataset_that_the_node_lacks_says_so() {
    let store = store_with(&[("a", ONE)]).await;
    let node = start_node(&store, NodeConfig::default()).await;
    let missing = node.typed::<Item>("missing", 100);

    assert!(matches!(missing.get("a"), Err(TypedError::Unserved(Unserved::NotHeld))));
    assert!(matches!(missing.snapshot(), Err(TypedError::Unserved(Unserved::NotHeld))));
}
