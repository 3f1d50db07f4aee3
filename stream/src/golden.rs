//! Tests that every later release can decode what an earlier release stored, and loses no field.
//!
//! The stored documents are in `tests/format-1`. Never regenerate those files.

use std::sync::Arc;

use serde_json::Value;
use snapsync_common::{
    format::{Document, Report},
    migration::{ApplicationStatus, Switch},
};

use crate::{
    config::StreamConfig,
    model::{Column, RowHeader, TableSchema, schema_fingerprint},
    state::{AdminRequest, Checkpoint, DeadLetter, LastLeader, StreamStatus},
};

/// Decodes the documents in one file, and asserts that each keeps its fields when encoded again.
pub(crate) fn decode_golden_file<T: Document>(name: &str) -> Vec<T> {
    let text = std::fs::read_to_string(format!("tests/format-1/{name}.jsonl")).unwrap();
    let mut documents = Vec::new();
    for line in text.lines() {
        let document = T::decode(line.as_bytes()).unwrap();
        let old: Value = serde_json::from_str(line).unwrap();
        let new: Value = serde_json::from_str(&document.encode()).unwrap();
        assert!(has_all_fields(&new, &old), "{old} has become {new}");
        documents.push(document);
    }
    documents
}

/// Returns true if `new` has every field of `old`, with the same value. It may have more fields.
fn has_all_fields(new: &Value, old: &Value) -> bool {
    match old.as_object() {
        Some(fields) => fields.iter().all(|(name, old)| has_all_fields(&new[name], old)),
        None => new == old,
    }
}

#[test]
fn documents_stored_in_format_1_can_be_decoded() {
    assert_eq!(decode_golden_file::<AdminRequest>("requests").len(), 5);
    assert_eq!(decode_golden_file::<StreamStatus>("status")[0].routes["shards"].parked, 2);
    assert_eq!(decode_golden_file::<LastLeader>("leader")[0].token.len(), 32);
    assert_eq!(decode_golden_file::<Switch>("switch")[0].reads.percent, 12.5);
    assert_eq!(decode_golden_file::<ApplicationStatus>("applications")[0].confirmed, Some(1));
    assert_eq!(decode_golden_file::<Report>("report")[0].datasets.len(), 2);
    let dead_letters = decode_golden_file::<DeadLetter>("parked");
    let ids: Vec<_> = dead_letters.iter().map(DeadLetter::id).collect();
    assert_eq!(ids, ["mirror#1d85134dd629aaec", "shards/1", "shards/3", "#e2516013bed34b89"]);
}

/// A checkpoint has hashes of its route and of its tables. If the way to compute one of them
/// changed, an upgrade would resync every route.
#[test]
fn format_1_checkpoints_still_match_their_routes_and_tables() {
    let config: StreamConfig =
        toml::from_str(include_str!("../tests/format-1/streams.toml")).unwrap();
    let column = |name: &str, declared_type: &str, charset: Option<&str>| Column {
        declared_type: declared_type.into(),
        charset: charset.map(Into::into),
        ..Column::untyped(name)
    };
    let columns = [
        column("id", "int(11)", None),
        column("shop", "int(11)", None),
        column("name", "varchar(40)", Some("latin1")),
    ];
    let table = Arc::new(TableSchema {
        name: "shop.item".into(),
        quoted_name: String::new(),
        columns: columns.into(),
        header: RowHeader::new([""]),
        indexes: [].into(),
        storage_ids: Vec::new(),
        columns_without_old_values: Vec::new(),
    });
    let fingerprint = Some(schema_fingerprint([table].iter()));
    let checkpoints = decode_golden_file::<Checkpoint>("checkpoints");
    for (checkpoint, route) in checkpoints.iter().zip(config.routes.values()) {
        assert_eq!(checkpoint.identity, route.identity());
        assert_eq!(checkpoint.schema, fingerprint);
    }
}
