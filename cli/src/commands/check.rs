use std::sync::Arc;

use serde_json::json;
use snapsync_collector::{Job, Outcome, Published};
use snapsync_common::store::{EmbeddedStore, Store};

use super::{App, outcome, stream};
use crate::{exit::Failure, output::plural};

pub(super) async fn run(app: &App<'_>) -> Result<(), Failure> {
    app.require_work()?;
    let (mut store, mut failures): (Arc<dyn Store>, _) = (app.redis(), Vec::new());
    if let Err(error) = store.catalog().await {
        tracing::warn!("without Redis, each dataset is previewed as a first publish");
        // A config without `redis` may be meant for `up`, which needs none.
        if app.config.redis.is_some() {
            failures.push(error.into());
        }
        store = Arc::new(EmbeddedStore::default());
    }
    for (name, config) in &app.config.datasets {
        let mut context = app.publishing(store.clone());
        context.progress = app.output.progress().with_message(name.to_string());
        let preview = Job::new(&context, name, config, app.shutdown).preview().await;
        context.progress.finish_and_clear();
        match preview {
            Ok(preview) => {
                let mut shown = json!(preview);
                shown["preview"] = true.into();
                app.output.result(&shown, || describe(&preview))?;
                if matches!(preview.outcome, Outcome::Held { .. } | Outcome::Paused) {
                    failures.push(Failure::attention("it would not be published").about(name));
                }
            }
            Err(error) => failures.push(Failure::from(error).about(name)),
        }
    }
    failures.extend(stream::check(app, store).await?);
    outcome::combine(failures)
}

fn describe(Published { dataset, records, counts, outcome, .. }: &Published) -> String {
    let verdict = match outcome {
        Outcome::Published => format!("would be published ({})", outcome::changes(*counts)),
        Outcome::Held { reason, .. } => format!("would be held, because {reason}"),
        Outcome::Paused => "would not be published, because the dataset is paused".into(),
        _ => "the same as the head".into(),
    };
    format!("{dataset}: {}, {verdict}", plural(*records, "record"))
}
