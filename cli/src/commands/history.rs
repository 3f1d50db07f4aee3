use serde_json::json;
use snapsync_common::{DatasetName, Version, format::ChangeCounts, overview::VersionView};

use super::{App, versions::Versions};
use crate::{exit::Failure, output::table};

pub(super) async fn run(app: &App<'_>, dataset: &DatasetName) -> Result<(), Failure> {
    let store = app.redis();
    let versions = Versions::read(&*store, dataset).await?;
    let (head, rows) = (versions.manifest(None)?.version, VersionView::all(&versions.history));
    app.output.result(&json!({ "dataset": dataset, "versions": rows }), || {
        let header = ["VERSION", "TIME", "REASON", "RECORDS", "CHANGES", "STATE"];
        table(header, rows.iter().map(|row| cells(row, head)))
    })
}

fn cells(row: &VersionView, head: Version) -> [String; 6] {
    let ChangeCounts { added, changed, removed } = row.counts;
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
        json!(row.reason).as_str().unwrap_or_default().replace('_', " "),
        row.records.to_string(),
        format!("+{added} ~{changed} -{removed}"),
        marks.join(", "),
    ]
}
