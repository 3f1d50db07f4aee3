//! When datasets are collected: once by a [`Job`], or by a `keeper` for as long as the process runs.

mod job;
mod metrics;
mod status;
mod store_check;
mod timetable;
mod worker;

use std::collections::BTreeMap;

use snapsync_common::DatasetName;
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

use self::worker::Keeper;
pub use self::{job::Job, status::CollectorStatus, timetable::Schedule};
use crate::{DatasetConfig, PublishContext};

/// The datasets of a config file.
pub type Datasets = BTreeMap<DatasetName, DatasetConfig>;

/// Collects every dataset on its own timetable until `shutdown`, and keeps the store whole.
///
/// When `datasets` changes, only the datasets that differ start afresh.
pub async fn run(
    mut context: PublishContext,
    mut datasets: watch::Receiver<Datasets>,
    board: CollectorStatus,
    shutdown: CancellationToken,
) {
    context.collector = Some(format!("{:016x}", fastrand::u64(..)));
    let (mut keepers, mut running) = (JoinSet::new(), BTreeMap::new());
    for round in 0_u64.. {
        let wanted = datasets.borrow_and_update().clone();
        running.retain(|name, (config, _stops_it)| {
            let stays = wanted.get(name) == Some(config);
            if !stays {
                board.remove(name);
            }
            stays
        });
        for (name, config) in wanted {
            running.entry(name).or_insert_with_key(|name| {
                let stop = shutdown.child_token();
                let job = Job::new(&context, name, &config, &stop);
                keepers
                    .spawn(Keeper::new(job, config.schedule.clone(), board.clone()).run(round > 0));
                (config, stop.drop_guard())
            });
        }
        tokio::select! {
            biased;
            () = shutdown.cancelled() => break,
            Ok(()) = datasets.changed() => {}
            // A collector that went on without one of its keepers would fail unseen.
            Some(ended) = keepers.join_next() => {
                ended.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()));
            }
        }
    }
    keepers.join_all().await;
}
