//! Starts and stops the streams of a config file, each with its scheduled verification.

use std::collections::BTreeMap;

use snapsync_common::runtime::propagate_panic;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use crate::{
    Error,
    config::{Name, StreamConfig, Streams},
    context::StreamContext,
    engine::{Role, StreamTask, run_stream},
    error::Result,
    state::{StreamStatus, StreamStatuses, status_store},
    verify::run_schedules,
};

/// Runs `streams` until `shutdown` is cancelled, or until all streams have ended. When the channel
/// delivers a new config, streams are started, updated and stopped to match it.
///
/// A stream ends by itself at the end of its input file, or with an error that only a person can
/// fix. This function returns those errors.
pub async fn run(
    context: StreamContext,
    mut streams: watch::Receiver<Streams>,
    statuses: StreamStatuses,
    shutdown: CancellationToken,
) -> Vec<Error> {
    let mut supervisor = Supervisor {
        context,
        statuses,
        tasks: JoinSet::new(),
        handles: BTreeMap::new(),
        errors: BTreeMap::new(),
    };
    // The first config is handled like any later one.
    streams.mark_changed();
    loop {
        tokio::select! {
            biased;
            Ok(()) = streams.changed(), if !shutdown.is_cancelled() => {
                let configs = streams.borrow_and_update().clone();
                supervisor.apply_configs(configs, &shutdown);
            }
            joined = supervisor.tasks.join_next() => match joined {
                Some(joined) => supervisor.handle_exit(propagate_panic(joined)).await,
                None => return supervisor.errors.into_values().collect(),
            },
        }
    }
}

/// Owns the tasks of all streams in this process.
struct Supervisor {
    context: StreamContext,
    statuses: StreamStatuses,
    tasks: JoinSet<StreamExit>,
    /// A handle for each stream in the current config, even if its task has ended.
    handles: BTreeMap<Name, StreamHandle>,
    /// The errors of the streams that have failed since the config last changed.
    errors: BTreeMap<Name, Error>,
}

/// Controls the task of one stream.
struct StreamHandle {
    configs: watch::Sender<StreamConfig>,
    stop: CancellationToken,
}

/// What the task of a stream returns.
struct StreamExit {
    name: Name,
    result: Result<()>,
}

impl Supervisor {
    /// Stops the streams that `configs` lacks, updates the others, and starts the new ones.
    /// A stream that has failed is started again.
    fn apply_configs(&mut self, configs: Streams, shutdown: &CancellationToken) {
        let removed = self.handles.extract_if(.., |name, _| !configs.contains_key(name));
        for (name, handle) in removed {
            self.errors.remove(&name);
            handle.stop.cancel();
        }
        for (name, config) in configs {
            let has_failed = self.errors.remove(&name).is_some();
            match self.handles.get(&name) {
                Some(handle) if !has_failed => {
                    handle.configs.send_replace(config);
                }
                _ => self.start_stream(name, config, shutdown.child_token()),
            }
        }
    }

    fn start_stream(&mut self, name: Name, config: StreamConfig, stop: CancellationToken) {
        let (sender, configs) = watch::channel(config);
        let task = StreamTask {
            statuses: self.statuses.clone(),
            ..StreamTask::new(&self.context, name.clone(), Role::Leader)
        };
        self.handles.insert(name.clone(), StreamHandle { configs: sender, stop: stop.clone() });
        self.tasks.spawn(async move {
            let result = run_and_verify(task, configs, &stop).await;
            StreamExit { name, result }
        });
    }

    /// Deletes the status of a stream that is no longer configured, or records a stream's error.
    async fn handle_exit(&mut self, StreamExit { name, result }: StreamExit) {
        let was_removed = !self.handles.contains_key(&name);
        if was_removed {
            self.statuses.lock().remove(&name);
            let deletion = [(name.to_string(), None)];
            // A failure is harmless: `status` then shows the stream as stopped.
            let _ = status_store(&self.context).write::<StreamStatus>(None, deletion).await;
        } else if let Err(error) = result {
            // The last stream's error is not logged, because `run` is about to return it.
            if !self.tasks.is_empty() {
                tracing::error!(stream = %name, "the stream has stopped: {error}");
            }
            let error = error.context(&name);
            self.errors.insert(name, error);
        }
    }
}

/// Runs one stream, and verifies its routes on their schedules while this process leads it.
async fn run_and_verify(
    mut task: StreamTask,
    configs: watch::Receiver<StreamConfig>,
    stop: &CancellationToken,
) -> Result<()> {
    let (sender, leaderships) = mpsc::unbounded_channel();
    task.on_leadership = Some(sender);
    let schedules =
        run_schedules(task.context.clone(), task.name.clone(), configs.clone(), leaderships);
    let span = tracing::info_span!("stream", name = %task.name);
    let _schedules = AbortOnDropHandle::new(tokio::spawn(schedules.instrument(span)));
    run_stream(&task, configs, stop).await
}
