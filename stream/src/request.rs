//! What operators ask of a stream. Its leader carries it out, so that no key is ever in flight twice.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use snapsync_common::format::Document;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Host,
    config::{Name, StreamConfig},
    engine::{Assignment, Role, lead},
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
        self.see_through(&Assignment::new(host, stream.clone(), Role::StandIn), config).await
    }

    pub(crate) async fn see_through(
        self,
        stand_in: &Assignment,
        config: StreamConfig,
    ) -> Result<()> {
        let (ledger, id) = (
            Ledger::of_stream(&stand_in.host, &stand_in.name),
            format!("{:016x}", fastrand::u64(..)),
        );
        ledger.write(None, [(id.clone(), Some(self))]).await?;
        let (done, (_config, configs)) =
            (CancellationToken::new(), tokio::sync::watch::channel(config));
        let wait = async {
            let _on_return = done.drop_guard_ref();
            while ledger.read::<Self>().await?.contains_key(&id) {
                sleep(Duration::from_millis(50)).await;
            }
            Ok(())
        };
        tokio::try_join!(wait, lead(stand_in, configs, &done)).map(drop)
    }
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
