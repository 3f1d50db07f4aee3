//! `approve`, `rollback`, `pause`, `resume` and `delete`.

use std::time::Duration;

use snapsync_collector::{LeaseGuard, Operation, Outcome, Policy, Published, Publisher};
use snapsync_common::DatasetName;

use super::{App, outcome, wait};
use crate::exit::Failure;

pub(super) async fn run(
    app: &App<'_>,
    dataset: &DatasetName,
    operation: Operation,
    wait: Option<Duration>,
) -> Result<(), Failure> {
    let store = app.redis();
    let mut context = app.publishing(store.clone());
    context.progress = app.output.progress();
    // A person's decision does not queue behind a collection, which may take minutes.
    let tenure = LeaseGuard::force_acquire(&context, dataset).await?;
    let mut publisher = Publisher::new(context.clone(), dataset.clone(), Policy::default());
    let done = app.interruptible(async { Ok(publisher.operate(&tenure, operation).await?) }).await;
    tenure.release().await;
    context.progress.finish_and_clear();

    let published = done?;
    app.output.result(&published, || describe(&published, operation))?;
    wait::until_served(app, &*store, &published, wait).await
}

fn describe(published: &Published, operation: Operation) -> String {
    let Published { dataset, version, .. } = published;
    let already = if published.outcome == Outcome::Unchanged { "already " } else { "" };
    match operation {
        Operation::Pause => format!("{dataset}: {already}paused, at version {version}"),
        Operation::Resume => {
            format!("{dataset}: {already}taking collections, at version {version}")
        }
        Operation::Delete => {
            format!("{dataset}: {already}deleted and paused, at version {version}")
        }
        Operation::Rollback(_) => format!(
            "{}\nIt is paused. Mend the source, then run `snapsync resume {dataset}`.",
            outcome::describe(published)
        ),
        _ => outcome::describe(published),
    }
}
