//! Runs the verifications that routes have on a schedule, while this process leads their stream.

use snapsync_collector::Schedule;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::sleep,
};
use tracing::Instrument;

use super::{Difference, Verifier, VerifyOptions, VerifyReport};
use crate::{
    config::{Name, StreamConfig},
    context::StreamContext,
    engine::Leadership,
    error::Result,
};

/// How many differences of one verification are logged.
const MAX_LOGGED_DIFFERENCES: usize = 20;

/// Starts the schedules each time this process becomes the leader of `stream`, and stops them when
/// it is no longer the leader.
pub(crate) async fn run_schedules(
    context: StreamContext,
    stream: Name,
    configs: watch::Receiver<StreamConfig>,
    mut leaderships: mpsc::UnboundedReceiver<Leadership>,
) {
    while let Some(Leadership { config, verify_results }) = leaderships.recv().await {
        let mut tasks = JoinSet::new();
        for (name, route) in config.routes {
            let Some(schedule) = route.verify.schedule else { continue };
            let job = ScheduledVerify {
                context: context.clone(),
                stream: stream.clone(),
                route: name,
                configs: configs.clone(),
                options: VerifyOptions { repair: route.verify.repair, ..VerifyOptions::default() },
            };
            tasks.spawn(job.run(schedule, verify_results.clone()).in_current_span());
        }
        // The channel closes when this process stops leading. Dropping `tasks` then aborts them.
        verify_results.closed().await;
    }
}

/// The scheduled verification of one route.
struct ScheduledVerify {
    context: StreamContext,
    stream: Name,
    route: Name,
    configs: watch::Receiver<StreamConfig>,
    options: VerifyOptions,
}

impl ScheduledVerify {
    /// Verifies the route at each scheduled time, and sends the number of remaining differences.
    async fn run(self, schedule: Schedule, results: mpsc::UnboundedSender<(Name, u64)>) {
        loop {
            let now = self.context.clock.now();
            sleep(schedule.time_until_next(now, now)).await;
            match self.verify_once().await {
                Ok(report @ VerifyReport { checked, repaired, .. }) => {
                    let left = report.remaining();
                    tracing::info!(route = %self.route, checked, repaired, left, "verified");
                    // The send fails only if this process has stopped leading, and then nobody
                    // needs the result.
                    let _ = results.send((self.route.clone(), left));
                }
                Err(error) => {
                    tracing::error!(route = %self.route, "the scheduled verify failed: {error}");
                }
            }
        }
    }

    async fn verify_once(&self) -> Result<VerifyReport> {
        let mut logged = 0;
        let log_difference = |difference: Difference| {
            if logged < MAX_LOGGED_DIFFERENCES {
                logged += 1;
                tracing::warn!(route = %self.route, "{difference}");
            }
        };
        let config = self.configs.borrow().clone();
        let names = (&self.stream, &self.route);
        Verifier::new(&self.context, names, &config, &self.options)?.run(log_difference).await
    }
}
