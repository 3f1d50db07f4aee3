//! Looks for what would keep a stream from running. It writes nothing.

use std::sync::Arc;

use crate::{
    Error, Finding, Host, capture,
    config::{Name, RouteConfig, StreamConfig, Transport},
    error::Result,
    fetch::Fetcher,
    origin::Database,
    targets,
};

/// What is wrong with a stream's source, tables and targets. It fails if one of them cannot be reached.
pub async fn check(host: &Host, stream: &Name, config: &StreamConfig) -> Result<Vec<Finding>> {
    let origin = config.source.origin.as_ref().map(Database::new).transpose()?.map(Arc::new);
    let mut findings =
        as_findings(capture::probe(&config.source.transport).await.map(|()| Vec::new()))?;
    if let Some(origin) = &origin {
        findings.extend(as_findings(source_findings(origin, config).await)?);
    }
    let can_read = findings.iter().all(|finding| !finding.is_fatal);
    for (name, route) in &config.routes {
        let route = Arc::new(route.clone());
        let target =
            async { targets::build(host, format!("{stream}.{name}"), &route)?.probe().await };
        let fetch =
            async { if can_read { try_fetch(&route, origin.clone()).await } else { Ok(()) } };
        for tried in [target.await, fetch.await] {
            findings.extend(as_findings(
                tried.map(|()| Vec::new()).map_err(|error| error.about(name)),
            )?);
        }
    }
    Ok(findings)
}

/// What is wrong with the database's settings, grants and tables.
pub(crate) async fn source_findings(
    origin: &Database,
    config: &StreamConfig,
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    if let Transport::Binlog { .. } = config.source.transport {
        let patterns: Vec<_> = config.patterns().map(|pattern| pattern.to_string()).collect();
        let databases: Vec<_> =
            patterns.iter().filter_map(|pattern| pattern.split('.').next()).collect();
        findings = origin.binlog_findings(&databases).await?;
    }
    for route in config.routes.values() {
        for finding in origin.table_findings(route).await? {
            findings.extend((!findings.contains(&finding)).then_some(finding));
        }
    }
    Ok(findings)
}

async fn try_fetch(route: &Arc<RouteConfig>, origin: Option<Arc<Database>>) -> Result<()> {
    if route.fetch.is_some() {
        let key = vec!["0"; route.key().len()].join(":");
        Fetcher::new(route.clone(), origin)?.fetch(&[key.into()]).await?;
    }
    Ok(())
}

fn as_findings(result: Result<Vec<Finding>>) -> Result<Vec<Finding>> {
    match result {
        Err(Error::Setup(cause)) => Ok(vec![Finding::fatal(cause)]),
        other => other,
    }
}
