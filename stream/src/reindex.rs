//! Rebuilds a route's search index under another name, and moves the route's alias to it.
//!
//! The stream's leader does the filling, because of an entry in its state. This file writes that
//! entry, waits, verifies and moves the alias. It may therefore be interrupted at any point.

use std::time::Duration;

use serde::Serialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Error,
    admin::delivery_problem,
    config::{Name, SearchConfig, StreamConfig, TargetConfig},
    context::StreamContext,
    engine::{MAX_FAILURE_DURATION, Role, StreamTask, run_stream},
    error::Result,
    state::{ReindexState, StreamStatuses, StreamStore},
    targets::Alias,
    verify::{Difference, VerifyOptions, VerifyReport, verify},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The alias moves only while the new index lags by less than this.
const MAX_LAG_SECONDS: f64 = 1.0;
/// If the leader stops meanwhile, a standby gets this long to take over before the command does.
const STANDBY_WAIT: Duration = Duration::from_secs(12);

/// A handle on the reindexes of one route.
pub struct Reindex<'a> {
    context: &'a StreamContext,
    stream: &'a Name,
    route: &'a Name,
    config: &'a StreamConfig,
    search: &'a SearchConfig,
    alias: Alias,
    store: StreamStore,
    /// Shows the stream's status while the command waits.
    statuses: &'a StreamStatuses,
}

/// How a reindex has ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ReindexOutcome {
    /// The alias that the route writes to.
    pub alias: String,
    /// The index that the alias now points to.
    pub index: String,
    /// The index that it has left, or `None` if it has not moved.
    pub previous: Option<String>,
    /// The comparison of the new index, unless an earlier run has moved the alias.
    pub verified: Option<VerifyReport>,
}

impl<'a> Reindex<'a> {
    /// Creates the handle. It fails if the route cannot be reindexed.
    pub fn new(
        context: &'a StreamContext,
        (stream, route): (&'a Name, &'a Name),
        config: &'a StreamConfig,
        statuses: &'a StreamStatuses,
    ) -> Result<Self> {
        let refuse =
            |cause: &str| Err(Error::Setup(format!("{route} cannot be reindexed: {cause}")));
        let TargetConfig::Search(search) = &config.routes[route].target else {
            return refuse("its target is no search index");
        };
        if search.part.is_some() {
            return refuse(
                "it has only a `part` of its index, and the new one would lack the others",
            );
        }
        if config.source.origin.is_none() || config.source.is_replay() {
            return refuse(
                "that needs a stream that goes on running, and an `origin` to read rows from",
            );
        }
        let store = StreamStore::for_stream(context, stream);
        Ok(Self {
            context,
            stream,
            route,
            config,
            search,
            alias: Alias::new(search)?,
            store,
            statuses,
        })
    }

    /// Fills the index `into`, verifies it, and moves the alias to it. It calls `on_difference` for
    /// each difference that it finds and tries to repair.
    pub async fn run(
        &self,
        into: &str,
        on_difference: impl FnMut(Difference),
    ) -> Result<ReindexOutcome> {
        let Some(state) = self.resume_or_begin(into).await? else {
            return Ok(self.outcome(into.into(), None));
        };
        let stop = CancellationToken::new();
        let work = async {
            let _stop_guard = stop.drop_guard_ref();
            self.complete(state, on_difference).await
        };
        let (outcome, ()) =
            tokio::try_join!(Box::pin(work), Box::pin(self.lead_if_nobody_does(&stop)))?;
        Ok(outcome)
    }

    /// Stops keeping the new index current. If the alias has already moved, that stands.
    pub async fn cancel(&self) -> Result<ReindexOutcome> {
        let index = self.alias.current_index().await?;
        let moved = self.read_state().await?.filter(|state| state.into == index);
        let previous = moved.as_ref().map(|state| state.from.clone());
        self.write_state(moved.map(|state| ReindexState { has_moved: true, ..state })).await?;
        Ok(self.outcome(index, previous))
    }

    /// Returns the state of the reindex into `into`, or `None` if there is nothing to do.
    async fn resume_or_begin(&self, into: &str) -> Result<Option<ReindexState>> {
        let current = self.alias.current_index().await?;
        match self.read_state().await? {
            Some(state) if state.into == into && (current == state.from || current == into) => {
                return Ok(Some(state));
            }
            Some(ReindexState { into: other, .. }) => {
                return Err(Error::Blocked(format!(
                    "a reindex into {other} has begun: finish it, or end it with --cancel"
                )));
            }
            None if current == into => return Ok(None),
            None => self.alias.require_index(into).await?,
        }
        let plain_name = into.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        let route = format!("{}-into-{plain_name}", self.route).parse::<Name>();
        let state = ReindexState {
            alias: self.search.index.clone(),
            from: current,
            into: into.into(),
            route: route.map_err(|error| Error::Setup(error.to_string()))?,
            has_moved: false,
        };
        self.write_state(Some(state.clone())).await?;
        Ok(Some(state))
    }

    async fn complete(
        &self,
        state: ReindexState,
        on_difference: impl FnMut(Difference),
    ) -> Result<ReindexOutcome> {
        let mut verified = None;
        if self.alias.current_index().await? != state.into {
            let mut config = self.config.clone();
            state.apply_to(&mut config, self.route.as_str());
            config.routes.retain(|name, _| *name == state.route);
            self.wait_until_current(&state, &config).await?;
            let options = VerifyOptions { repair: true, ..VerifyOptions::default() };
            let names = (self.stream, &state.route);
            let report = verify(self.context, names, &config, &options, on_difference).await?;
            if report.remaining() > 0 {
                return Err(Error::Blocked(format!(
                    "{} of the documents in {} differ, so the alias stays: see `snapsync parked \
                     list`, and run this again",
                    report.remaining(),
                    state.into
                )));
            }
            verified = Some(report);
            self.wait_until_current(&state, &config).await?;
            self.alias.move_to(&state.into).await?;
        }
        self.write_state(Some(ReindexState { has_moved: true, ..state.clone() })).await?;
        // The leader removes the state when the route has taken over the new index.
        while self.read_state().await?.is_some() {
            sleep(POLL_INTERVAL).await;
        }
        Ok(ReindexOutcome { verified, ..self.outcome(state.into, Some(state.from)) })
    }

    /// Waits until the one route of `config` has filled the new index, and hardly lags.
    async fn wait_until_current(&self, state: &ReindexState, config: &StreamConfig) -> Result<()> {
        let started = self.context.clock.now();
        let mut last_healthy_at = Instant::now();
        loop {
            if self.read_state().await?.as_ref() != Some(state) {
                let cause = "the reindex was cancelled, or Redis has lost it: run this again";
                return Err(Error::Blocked(cause.into()));
            }
            let status = self.statuses.follow_leader(self.context, self.stream).await?;
            match status.as_ref().and_then(|status| delivery_problem(status, config)) {
                Some(cause) if last_healthy_at.elapsed() > MAX_FAILURE_DURATION => {
                    return Err(Error::Unavailable(format!(
                        "the stream cannot fill {} yet, and will keep trying: {cause}",
                        state.into
                    )));
                }
                Some(_) => {}
                None => {
                    last_healthy_at = Instant::now();
                    let fresh = status.filter(|status| status.time > started);
                    let route = fresh.and_then(|mut status| status.routes.remove(&state.route));
                    if route.is_some_and(|route| {
                        !route.is_catching_up() && route.lag_seconds < MAX_LAG_SECONDS
                    }) {
                        return Ok(());
                    }
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Runs the stream in this process until `stop`, if no other process leads it.
    async fn lead_if_nobody_does(&self, stop: &CancellationToken) -> Result<()> {
        let mut last_led_at: Option<Instant> = None;
        while !stop.is_cancelled() {
            if self.statuses.follow_leader(self.context, self.stream).await?.is_some() {
                last_led_at = Some(Instant::now());
            } else if last_led_at.is_none_or(|time| time.elapsed() > STANDBY_WAIT) {
                tracing::warn!("no process runs the stream, so this one does until it ends");
                let task = StreamTask::new(self.context, self.stream.clone(), Role::Leader);
                let configs = watch::Sender::new(self.config.clone());
                return run_stream(&task, configs.subscribe(), stop).await;
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    fn outcome(&self, index: String, previous: Option<String>) -> ReindexOutcome {
        ReindexOutcome { alias: self.search.index.clone(), index, previous, verified: None }
    }

    async fn read_state(&self) -> Result<Option<ReindexState>> {
        Ok(self.store.read().await?.remove(self.route.as_str()))
    }

    async fn write_state(&self, state: Option<ReindexState>) -> Result<()> {
        Ok(self.store.write(None, [(self.route.to_string(), state)]).await?)
    }
}
