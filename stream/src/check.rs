//! Looks for problems that would stop a stream from running. It writes nothing.

use std::sync::Arc;

use crate::{
    Error,
    config::{Name, RouteConfig, Shards, StreamConfig, TargetConfig},
    context::StreamContext,
    error::Result,
    model::Finding,
    origin::{Fetcher, Origin},
    sources,
    targets::{self, SqlTarget},
};

/// Returns the problems with a stream's source, tables and targets.
///
/// It fails if one of them cannot be reached.
pub async fn check(
    context: &StreamContext,
    stream: &Name,
    config: &StreamConfig,
) -> Result<Vec<Finding>> {
    let source = sources::build(context, stream, config)?;
    let mut findings = source.changes.check().await.or_else(setup_error_to_findings)?;
    if let Some(origin) = &source.origin {
        let table_findings = check_tables(&**origin, config).await;
        add_distinct(&mut findings, table_findings.or_else(setup_error_to_findings)?);
    }
    let can_read_source = findings.iter().all(|finding| !finding.is_fatal);
    for (name, route) in &config.routes {
        let route = Arc::new(route.clone());
        let mut results = vec![check_target(context, format!("{stream}.{name}"), &route).await];
        if can_read_source {
            results.push(check_documents(&route, source.origin.clone()).await);
        }
        for result in results {
            if let Err(error) = result {
                findings.extend(setup_error_to_findings(error.context(name))?);
            }
        }
    }
    Ok(findings)
}

/// Returns the problems with a stream's source and its tables. It does not check the targets.
pub(crate) async fn check_source(
    context: &StreamContext,
    stream: &Name,
    config: &StreamConfig,
) -> Result<Vec<Finding>> {
    let source = sources::build(context, stream, config)?;
    let mut findings = source.changes.check().await?;
    if let Some(origin) = &source.origin {
        add_distinct(&mut findings, check_tables(&**origin, config).await?);
    }
    Ok(findings)
}

async fn check_tables(origin: &dyn Origin, config: &StreamConfig) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for route in config.routes.values() {
        findings.extend(origin.check(route).await?);
    }
    Ok(findings)
}

async fn check_target(
    context: &StreamContext,
    owner: String,
    route: &Arc<RouteConfig>,
) -> Result<()> {
    targets::build(context, owner, route)?.check().await
}

/// Checks that the route's `fetch` works. Without `fetch`, it checks that an SQL target has a
/// column for each column of the source.
async fn check_documents(route: &Arc<RouteConfig>, origin: Option<Arc<dyn Origin>>) -> Result<()> {
    let fetcher = Fetcher::new(route.clone(), origin)?;
    if route.fetch.is_some() {
        let sample_key = vec!["0"; route.key_columns().len()].join(":");
        fetcher.fetch(&[sample_key.into()]).await?;
    } else if let TargetConfig::Sql(shards) = &route.target
        && fetcher.origin.is_some()
    {
        check_target_columns(&fetcher, shards).await?;
    }
    Ok(())
}

/// Fails if one of the target tables lacks a column that one of the source tables has.
async fn check_target_columns(fetcher: &Fetcher, shards: &Shards) -> Result<()> {
    let source_tables = fetcher.tables().await?;
    let target = SqlTarget::new(shards.clone(), fetcher.route.key_columns())?;
    for shard in 0..shards.count {
        // `check_target` has already reported a table that is missing or unsuitable.
        let Ok(target_table) = target.table_schema(shard).await else { break };
        for column in source_tables.iter().flat_map(|table| &table.columns) {
            if let Err(error) = target_table.column(&column.name) {
                return Err(error.context("add the column to the target"));
            }
        }
    }
    Ok(())
}

/// Adds the `new` findings that are not yet listed, because several checks can find one problem.
fn add_distinct(findings: &mut Vec<Finding>, new: Vec<Finding>) {
    for finding in new {
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
}

/// Turns a setup error into a fatal finding, so that the check goes on. Returns any other error.
fn setup_error_to_findings(error: Error) -> Result<Vec<Finding>> {
    match error {
        Error::Setup(cause) => Ok(vec![Finding::fatal(cause)]),
        other => Err(other),
    }
}
