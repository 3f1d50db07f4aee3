//! `history`: lists the versions of a dataset.

use serde_json::json;
use snapsync_common::{DatasetName, Version, format::ChangeCounts, overview::VersionView};

use super::{App, versions::VersionReader};
use crate::{exit::Failure, output::format_table};

pub(super) async fn run(app: &App<'_>, dataset: &DatasetName) -> Result<(), Failure> {
    let store = app.redis();
    let versions = VersionReader::open(&*store, dataset).await?;
    let head = versions.head()?.version;
    let views = VersionView::all(&versions.history);
    app.output.print(&json!({ "dataset": dataset, "versions": views }), || {
        let header = ["VERSION", "TIME", "REASON", "RECORDS", "CHANGES", "STATE", "BY", "WHY"];
        format_table(header, views.iter().map(|view| table_row(view, head)))
    })
}

fn table_row(view: &VersionView, head: Version) -> [String; 8] {
    let ChangeCounts { added, changed, removed } = view.counts;
    // The table shows the reason's JSON name, with spaces between its words.
    let mut reason = json!(view.reason).as_str().unwrap_or_default().replace('_', " ");
    if view.rules_changed {
        reason += ", new rules";
    }
    [
        view.version.to_string(),
        view.time.clone(),
        reason,
        view.records.to_string(),
        format!("+{added} ~{changed} -{removed}"),
        describe_state(view, head),
        view.by.clone().unwrap_or_default(),
        view.why.clone().unwrap_or_default(),
    ]
}

fn describe_state(view: &VersionView, head: Version) -> String {
    let mut labels = Vec::new();
    if view.version == head {
        labels.push("head");
        if view.paused {
            labels.push("paused");
        }
    } else if view.restorable {
        labels.push("restorable");
    }
    if view.rejected {
        labels.push("rejected");
    }
    labels.join(", ")
}
