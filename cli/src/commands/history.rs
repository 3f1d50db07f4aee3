use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use snapsync_common::{
    DatasetName, Digest, Version,
    format::{Counts, Manifest, Reason},
};

use super::{App, versions::Versions};
use crate::{exit::Failure, output::table};

#[derive(Serialize)]
struct Listing<'a> {
    dataset: &'a DatasetName,
    /// The newest first.
    versions: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    version: Version,
    time: String,
    reason: Reason,
    records: u64,
    #[serde(flatten)]
    counts: Counts,
    digest: Digest,
    paused: bool,
    /// Whether `rollback --to` can reach it.
    restorable: bool,
    /// Whether its content was rolled back.
    rejected: bool,
}

pub(super) async fn run(app: &App<'_>, dataset: &DatasetName) -> Result<(), Failure> {
    let store = app.redis();
    let versions = Versions::read(&*store, dataset).await?;
    let head = versions.manifest(None)?;
    let row = |manifest: &Manifest| Row {
        version: manifest.version,
        time: humantime::format_rfc3339_seconds(
            UNIX_EPOCH + Duration::from_millis(manifest.time.0),
        )
        .to_string(),
        reason: manifest.reason,
        records: manifest.records,
        counts: manifest.counts,
        digest: manifest.digest,
        paused: manifest.controls.paused,
        restorable: !manifest.controls.deleted && versions.history.can_restore(manifest.version),
        rejected: head.controls.rejected.contains(&manifest.digest),
    };
    let listing =
        Listing { dataset, versions: versions.history.manifests().iter().rev().map(row).collect() };
    app.output.result(&listing, || {
        let header = ["VERSION", "TIME", "REASON", "RECORDS", "CHANGES", "STATE"];
        table(header, listing.versions.iter().map(|row| cells(row, head.version)))
    })
}

fn cells(row: &Row, head: Version) -> [String; 6] {
    let Counts { added, changed, removed } = row.counts;
    let marks = [
        (row.version == head, "head"),
        (row.version == head && row.paused, "paused"),
        (row.version != head && row.restorable, "restorable"),
        (row.rejected, "rejected"),
    ];
    let marks: Vec<_> =
        marks.into_iter().filter_map(|(is_so, mark)| is_so.then_some(mark)).collect();
    [
        row.version.to_string(),
        row.time.clone(),
        serde_json::json!(row.reason).as_str().unwrap_or_default().replace('_', " "),
        row.records.to_string(),
        format!("+{added} ~{changed} -{removed}"),
        marks.join(", "),
    ]
}
