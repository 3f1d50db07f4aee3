//! `check`: previews each dataset's publish, and checks each stream and migration.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::json;
use snapsync_collector::{DatasetJob, Outcome, PublishSummary};
use snapsync_common::store::{EmbeddedStore, Store};
use snapsync_stream::{Finding, Migration, Name};

use super::{App, outcome::describe_changes};
use crate::{
    exit::{Failure, combine_failures},
    output::{bytes_progress, plural},
};

pub(super) async fn run(app: &App<'_>) -> Result<(), Failure> {
    app.require_datasets_or_streams()?;
    let mut store = app.redis();
    let mut failures = Vec::new();
    if let Err(error) = store.catalog().await {
        tracing::warn!("without Redis, each dataset is previewed as a first publish");
        // A config that does not set `redis` may be meant for `up`, which works without Redis.
        if app.config.redis.is_some() {
            failures.push(error.into());
        }
        store = Arc::new(EmbeddedStore::default());
    }
    failures.extend(preview_datasets(app, &store).await?);
    failures.extend(check_streams_and_migrations(app, store).await?);
    combine_failures(failures)
}

/// Prints what each dataset would publish. Returns a failure for each one that has a problem.
async fn preview_datasets(app: &App<'_>, store: &Arc<dyn Store>) -> Result<Vec<Failure>, Failure> {
    let mut failures = Vec::new();
    for (name, config) in &app.config.datasets {
        let mut context = app.publish_context(store.clone());
        context.progress = bytes_progress().with_message(name.to_string());
        let result = DatasetJob::new(&context, name, config, app.shutdown).preview().await;
        context.progress.finish_and_clear();
        match result {
            Ok(preview) => {
                let mut json = json!(preview);
                json["preview"] = true.into();
                app.output.print(&json, || describe_preview(&preview))?;
                if matches!(preview.outcome, Outcome::Held { .. } | Outcome::Paused) {
                    failures.push(Failure::attention("it would not be published").context(name));
                }
            }
            Err(error) => failures.push(Failure::from(error).context(name)),
        }
    }
    Ok(failures)
}

fn describe_preview(preview: &PublishSummary) -> String {
    let outcome = match &preview.outcome {
        Outcome::Published => format!("would be published ({})", describe_changes(preview.counts)),
        Outcome::Held { reason, .. } => format!("would be held, because {reason}"),
        Outcome::Paused => "would not be published, because the dataset is paused".into(),
        Outcome::Staged { stage } => {
            format!("would be staged on {stage} ({})", describe_changes(preview.counts))
        }
        Outcome::Waiting => "would wait for the rollout in progress".into(),
        _ => "the same as the head".into(),
    };
    format!("{}: {}, {outcome}", preview.dataset, plural(preview.records, "record"))
}

/// The result of checking one stream or migration.
struct CheckResult<'a> {
    /// Either "stream" or "migration".
    kind: &'static str,
    name: &'a Name,
    findings: Result<Vec<Finding>, snapsync_stream::Error>,
    /// An example of each cache key that a route deletes, by route.
    example_keys: BTreeMap<Name, Vec<String>>,
}

/// Prints the findings of each stream and migration. Returns a failure for each fatal one.
async fn check_streams_and_migrations(
    app: &App<'_>,
    store: Arc<dyn Store>,
) -> Result<Vec<Failure>, Failure> {
    let context = app.stream_context(store);
    let mut results = Vec::new();
    for (name, config) in &app.config.streams {
        let findings = snapsync_stream::check(&context, name, config).await;
        // Whatever keeps the examples from being read is already among the findings.
        let example_keys = match findings {
            Ok(_) => snapsync_stream::example_keys(config).await.unwrap_or_default(),
            Err(_) => BTreeMap::new(),
        };
        results.push(CheckResult { kind: "stream", name, findings, example_keys });
    }
    for (name, config) in &app.config.migrations {
        let migration = Migration::new(&context, name, config, &app.config.streams)?;
        let findings = migration.check().await;
        results.push(CheckResult {
            kind: "migration",
            name,
            findings,
            example_keys: BTreeMap::new(),
        });
    }

    let mut failures = Vec::new();
    for CheckResult { kind, name, findings, example_keys } in results {
        match findings {
            Ok(findings) => {
                let mut json = json!({ kind: name, "findings": findings });
                if !example_keys.is_empty() {
                    json["example_keys"] = json!(example_keys);
                }
                app.output.print(&json, || {
                    describe_findings(kind, name, &findings) + &describe_keys(name, &example_keys)
                })?;
                for finding in findings.iter().filter(|finding| finding.is_fatal) {
                    failures.push(Failure::input(&finding.message).context(name));
                }
            }
            Err(error) => failures.push(Failure::from(error).context(name)),
        }
    }
    Ok(failures)
}

/// Returns a line for each route that deletes cache keys. Each line starts with a line break.
fn describe_keys(stream: &Name, example_keys: &BTreeMap<Name, Vec<String>>) -> String {
    let mut text = String::new();
    for (route, keys) in example_keys {
        text += &format!("\n{stream}: {route} deletes keys such as {keys:?}");
    }
    text
}

/// Returns a summary and the warnings. Fatal findings are only counted, as they become errors.
fn describe_findings(kind: &str, name: &Name, findings: &[Finding]) -> String {
    let fatal_count = findings.iter().filter(|finding| finding.is_fatal).count();
    let mut text = match fatal_count {
        0 => format!("{name}: the {kind} is ready"),
        _ => format!("{name}: {}", plural(fatal_count as u64, "problem")),
    };
    for warning in findings.iter().filter(|finding| !finding.is_fatal) {
        text += &format!("\n{name}: warning: {}", warning.message);
    }
    text
}
