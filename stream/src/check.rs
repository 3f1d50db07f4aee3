//! Looks for what would keep a stream from running. It writes nothing.

use std::sync::Arc;

use crate::{
    Error, Finding, Host, capture,
    config::{Name, RouteConfig, StreamConfig, TargetConfig, Transport},
    error::Result,
    fetch::Fetcher,
    origin::Database,
    targets::{
        Tables, {self},
    },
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
            async { if can_read { try_source(&route, origin.clone()).await } else { Ok(()) } };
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
    let is_binlog = matches!(config.source.transport, Transport::Binlog { .. });
    let mut findings = if is_binlog { binlog_findings(origin, config).await? } else { Vec::new() };
    for route in config.routes.values() {
        for finding in origin.table_findings(route, is_binlog).await? {
            if !findings.contains(&finding) {
                findings.push(finding);
            }
        }
    }
    Ok(findings)
}

pub(crate) async fn binlog_findings(
    origin: &Database,
    config: &StreamConfig,
) -> Result<Vec<Finding>> {
    let patterns: Vec<_> = config.patterns().map(|pattern| pattern.to_string()).collect();
    let databases: Vec<_> =
        patterns.iter().filter_map(|pattern| pattern.split('.').next()).collect();
    origin.binlog_findings(&databases).await
}

/// Whether what the route reads suits its target.
async fn try_source(route: &Arc<RouteConfig>, origin: Option<Arc<Database>>) -> Result<()> {
    let fetcher = Fetcher::new(route.clone(), origin)?;
    if route.fetch.is_some() {
        let key = vec!["0"; route.key().len()].join(":");
        fetcher.fetch(&[key.into()]).await?;
    } else if let (TargetConfig::Sql(shards), Some(_)) = (&route.target, &fetcher.origin) {
        let (sources, target) =
            (fetcher.tables().await?, Tables::new(shards.clone(), route.key())?);
        for shard in 0..shards.count {
            // The probe has reported a table that is unfit.
            let Ok(table) = target.table(shard).await else { break };
            for column in sources.iter().flat_map(|source| &source.columns) {
                table
                    .column(&column.name)
                    .map_err(|error| error.about("add the column to the target"))?;
            }
        }
    }
    Ok(())
}

fn as_findings(result: Result<Vec<Finding>>) -> Result<Vec<Finding>> {
    match result {
        Err(Error::Setup(cause)) => Ok(vec![Finding::fatal(cause)]),
        other => other,
    }
}
