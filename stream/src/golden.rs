//! What a release has stored must open, whole, in every later one. Never regenerate these files.

use serde_json::Value;
use snapsync_common::{
    format::{Document, Report},
    migration::{ApplicationStatus, Switch},
};

use crate::{
    Parked, Request, StreamConfig, StreamStatus,
    checkpoint::Checkpoint,
    ledger::Leader,
    origin::{Column, Table, fingerprint},
    row::Header,
};

/// The documents of a file. Each must still have all that it had when it is written again.
pub(crate) fn opened<T: Document>(name: &str) -> Vec<T> {
    fn has_all(new: &Value, old: &Value) -> bool {
        old.as_object()
            .map_or(new == old, |fields| fields.iter().all(|(name, old)| has_all(&new[name], old)))
    }
    let open = |line: &str| {
        let document = T::decode(line.as_bytes()).unwrap();
        let [new, old] =
            [&*document.encode(), line].map(|json| serde_json::from_str(json).unwrap());
        assert!(has_all(&new, &old), "{old} has become {new}");
        document
    };
    std::fs::read_to_string(format!("tests/format-1/{name}.jsonl"))
        .unwrap()
        .lines()
        .map(open)
        .collect()
}

#[test]
fn format_1_opens() {
    assert_eq!(opened::<Request>("requests").len(), 5);
    assert_eq!(opened::<StreamStatus>("status")[0].routes["shards"].parked, 2);
    assert_eq!(opened::<Leader>("leader")[0].token.len(), 32);
    assert_eq!(opened::<Switch>("switch")[0].reads.percent, 12.5);
    assert_eq!(opened::<ApplicationStatus>("applications")[0].confirmed, Some(1));
    assert_eq!(opened::<Report>("report")[0].datasets.len(), 2);
    let ids: Vec<_> = opened::<Parked>("parked").iter().map(Parked::id).collect();
    assert_eq!(ids, ["mirror#1d85134dd629aaec", "shards/1", "shards/3", "#e2516013bed34b89"]);
}

/// If a hash drifted, an upgrade would resync every route.
#[test]
fn format_1_checkpoints_still_fit_their_routes_and_tables() {
    let config: StreamConfig =
        toml::from_str(include_str!("../tests/format-1/streams.toml")).unwrap();
    let column = |(name, declared, charset): (&str, &str, Option<&str>)| Column {
        declared: declared.into(),
        charset: charset.map(Into::into),
        ..Column::text(name)
    };
    let columns = [
        ("id", "int(11)", None),
        ("shop", "int(11)", None),
        ("name", "varchar(40)", Some("latin1")),
    ]
    .map(column)
    .into();
    let table = Table {
        name: "shop.item".into(),
        quoted: String::new(),
        columns,
        header: Header::new([""]),
        indexes: [].into(),
    };
    let schema = Some(fingerprint([table.into()].iter()));
    for (checkpoint, route) in
        opened::<Checkpoint>("checkpoints").iter().zip(config.routes.values())
    {
        assert_eq!((&checkpoint.identity, &checkpoint.schema), (&route.identity(), &schema));
    }
}
