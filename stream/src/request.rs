//! What operators ask of a stream. Its leader carries it out, so that no key is ever in flight twice.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use snapsync_common::format::Document;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Host, State, StreamStatus,
    config::{Name, StreamConfig},
    engine::{Assignment, PATIENCE, Role, lead},
    error::Result,
    ledger::{Ledger, Part},
};

/// Something for a stream to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "do", content = "with")]
#[non_exhaustive]
pub enum Request {
    /// Read a part of a route's source afresh, and deliver it.
    Refresh {
        /// The route.
        route: Name,
        /// Which part.
        scope: Scope,
    },
    /// Try the parked changes with these ids again.
    Retry(Vec<String>),
    /// Forget the parked changes with these ids.
    Drop(Vec<String>),
}

/// A part of what a route carries.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// These keys.
    Keys(Vec<String>),
    /// The rows of these tenants.
    Tenants(Vec<String>),
    /// All of it.
    All,
}

impl Document for Request {
    const NAME: &str = "request";
}

impl Part for Request {
    const PART: &str = "requests";
}

impl Request {
    /// Has it carried out, and waits. If no process runs the stream, this one stands in meanwhile.
    pub async fn carry_out(self, host: &Host, stream: &Name, config: &StreamConfig) -> Result<()> {
        let mut config = config.clone();
        if let Self::Refresh { route, scope } = &self {
            config.routes.retain(|name, _| name == route);
            can_refresh(&config, scope)?;
        }
        let (ledger, id) = (Ledger::of_stream(host, stream), fastrand::u64(1..));
        ledger.write(None, [(id.to_string(), Some(self))]).await?;
        let (done, mut last_well) = (CancellationToken::new(), Instant::now());
        let wait = async {
            let _on_return = done.drop_guard_ref();
            while ledger.read::<Self>().await?.contains_key(&id.to_string()) {
                match obstacle(host, stream, &config).await? {
                    Some(cause) if last_well.elapsed() > PATIENCE => {
                        return Err(Error::Unavailable(format!(
                            "the stream has the request, and cannot carry it out yet: {cause}"
                        )));
                    }
                    Some(_) => {}
                    None => last_well = Instant::now(),
                }
                sleep(Duration::from_millis(50)).await;
            }
            Ok(())
        };
        let (stand_in, configs) = (
            Assignment::new(host, stream.clone(), Role::StandIn(id)),
            watch::Sender::new(config.clone()),
        );
        tokio::try_join!(wait, lead(&stand_in, configs.subscribe(), &done)).map(drop)
    }
}

/// What keeps a running leader from delivering on the routes of `config`.
async fn obstacle(host: &Host, stream: &Name, config: &StreamConfig) -> Result<Option<String>> {
    let leader = StreamStatus::read_all(host).await?.remove(stream.as_str());
    let Some(leader) = leader.filter(|leader| leader.state == State::Running) else {
        return Ok(None);
    };
    Ok(config.routes.keys().find_map(|name| match leader.routes.get(name) {
        Some(route) => route.error.clone().or(leader.error.clone()),
        None => Some(format!("its config file has no route {name}")),
    }))
}

fn can_refresh(config: &StreamConfig, scope: &Scope) -> Result<()> {
    let refusal = config.routes.values().find_map(|route| match scope {
        Scope::Tenants(_) if route.tenant_column.is_none() => Some("the route has no `tenant`"),
        _ if config.source.origin.is_some() || !route.target.holds_rows() => None,
        Scope::Keys(_) if route.fetch.is_some() => None,
        _ => Some("a refresh needs `origin`: a database to read rows from"),
    });
    refusal.map_or(Ok(()), |cause| Err(Error::Setup(cause.into())))
}
