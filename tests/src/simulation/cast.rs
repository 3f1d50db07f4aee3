//! Starts the processes of a run, each on a link of its own.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use snapsync_collector::{
    CollectorStatus, DatasetConfig, Job, LeaseGuard, Operation, Policy, PublishContext, Publisher,
};
use snapsync_common::{Clock, DatasetName, Services, Timestamp, store::EmbeddedStore};
use snapsync_node::{Node, NodeConfig};
use tokio::{sync::watch, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{
    link::{Link, Weather},
    referee::Referee,
};
use crate::harness::InterceptedStore;

pub(super) const DATASET: &str = "d";
pub(super) const NODES: [&str; 3] = ["node0", "node1", "node2"];
pub(super) const COLLECTORS: [&str; 2] = ["collector0", "collector1"];

pub(super) struct Cast {
    pub(super) store: Arc<EmbeddedStore>,
    referee: Arc<Referee>,
    config: DatasetConfig,
    /// The commands that were started.
    visitors: Vec<Link>,
    is_calm: bool,
    tasks: JoinSet<()>,
}

impl Cast {
    pub(super) fn new(referee: Arc<Referee>, config: DatasetConfig) -> Self {
        let (store, visitors, is_calm, tasks) = Default::default();
        Self { store, referee, config, visitors, is_calm, tasks }
    }

    /// Ends the commands that are still running. Later ones meet no faults.
    pub(super) fn calm_down(&mut self) {
        self.is_calm = true;
        self.visitors.iter().for_each(|link| link.crash.cancel());
    }

    /// Counts a panic in any process as a breach.
    pub(super) fn dismiss(mut self) {
        while let Some(ended) = self.tasks.try_join_next() {
            ended.unwrap_or_else(|panic| self.referee.blow_whistle(panic.to_string()));
        }
    }

    pub(super) fn restart(&mut self, link: &Link) -> Link {
        link.crash.cancel();
        self.start(&link.name)
    }

    /// Starts a node or a collector. The newcomer gets no help from peers, so it tests the store.
    pub(super) fn start(&mut self, name: &str) -> Link {
        let (link, never) = (Link::new(name, &self.referee), CancellationToken::new());
        let mut services = self.services(&link);
        if COLLECTORS.contains(&name) {
            let (_, datasets) = watch::channel([(dataset(), self.config.clone())].into());
            self.spawn(
                &link,
                snapsync_collector::run(
                    PublishContext::new(services),
                    datasets,
                    CollectorStatus::default(),
                    never,
                ),
            );
            return link;
        }
        let (mut config, address) =
            (NodeConfig::default(), |name| format!("http://{name}").parse().unwrap());
        (config.name, config.advertise) = (Some(name.into()), Some(address(name)));
        config.peers = NODES.into_iter().filter(|_| fastrand::bool()).map(address).collect();
        if !NODES.contains(&name) {
            let alone = Link::new(name, &self.referee);
            alone.set_weather(Weather::Cut);
            services.peers = Arc::new(alone);
        }
        let node = Node::new(config, services);
        self.referee.watch(node.clone(), link.clone());
        self.spawn(&link, async move { node.run(never).await });
        link
    }

    /// Runs an operator's command, or else a one-shot collection.
    pub(super) fn visit(&mut self, operation: Option<Operation>) -> String {
        let (link, context) = self.visitor();
        let Some(operation) = operation else {
            let mut job = Job::new(&context, &dataset(), &self.config, &CancellationToken::new());
            self.spawn(&link, async move { drop(job.once(Duration::ZERO).await) });
            return format!("{} collects, and is {:?}", link.name, link.weather());
        };
        let referee = self.referee.clone();
        self.spawn(&link, async move {
            let Ok(tenure) = LeaseGuard::force_acquire(&context, &dataset()).await else { return };
            let done = Publisher::new(context, dataset(), Policy::default())
                .operate(&tenure, operation)
                .await;
            referee.told(operation, done);
            tenure.release().await;
        });
        format!("{} asks for {operation:?}, and is {:?}", link.name, link.weather())
    }

    /// Publishes past a pause whose version is lost everywhere, as the message then advises.
    pub(super) fn force(&mut self) -> String {
        let ((link, context), mut config) = (self.visitor(), self.config.clone());
        config.policy.force = true;
        let mut job = Job::new(&context, &dataset(), &config, &CancellationToken::new());
        self.spawn(&link, async move { drop(job.once(Duration::ZERO).await) });
        link.name
    }

    fn visitor(&mut self) -> (Link, PublishContext) {
        let link = Link::new(&format!("command{}", self.visitors.len()), &self.referee);
        if !self.is_calm && fastrand::u8(..3) == 0 {
            link.set_weather(Weather::Stormy);
            link.state.lock().clock_error = fastrand::i64(-60_000..60_000);
        }
        self.visitors.push(link.clone());
        let context = PublishContext::new(self.services(&link));
        (link, context)
    }

    fn services(&self, link: &Link) -> Services {
        let mut services = Services::new(Arc::new(InterceptedStore {
            store: self.store.clone(),
            interceptor: link.clone(),
        }));
        let (began, state) = (self.referee.began, link.state.clone());
        services.peers = Arc::new(link.clone());
        services.clock = Clock::new(move || {
            let now = 1_000_000 + began.elapsed().as_millis() as u64;
            Timestamp(now.saturating_add_signed(state.lock().clock_error))
        });
        services
    }

    fn spawn(&mut self, link: &Link, process: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(link.crash.clone().run_until_cancelled_owned(process).map(drop));
    }
}

fn dataset() -> DatasetName {
    DATASET.parse().unwrap()
}
