//! Looks for problems that would stop a stream from running. It writes nothing.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;

use crate::{
    Error,
    config::{Name, RouteConfig, Shards, StreamConfig, TargetConfig},
    context::StreamContext,
    error::Result,
    model::{Finding, Key, lists_column},
    origin::{self, Fetcher, Origin},
    sources,
    state::{Checkpoint, StreamStore},
    targets::{self, SqlTarget, Target},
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
    if let Some(replica) = source.origin.as_ref().and_then(|origin| origin.replica()) {
        let replica_findings = check_replica(replica, config).await;
        add_distinct(&mut findings, replica_findings.or_else(setup_error_to_findings)?);
    }
    let can_read_source = findings.iter().all(|finding| !finding.is_fatal);
    let checkpoints = StreamStore::for_stream(context, stream).read::<Checkpoint>().await?;
    for (name, route) in &config.routes {
        let route = Arc::new(route.clone());
        let saved = checkpoints.get(name.as_str());
        let target = check_target(context, format!("{stream}.{name}"), &route, saved).await;
        let mut errors = Vec::from_iter(target.as_ref().err().cloned());
        if can_read_source {
            errors.extend(check_documents(&route, source.origin.clone()).await.err());
        }
        if let Ok(target) = target
            && can_read_source
            && errors.is_empty()
        {
            let fetcher = Fetcher::new(route, source.origin.clone())?;
            match targets::target_warnings(&*target, &fetcher, saved).await {
                Ok(warnings) => {
                    let to_finding = |warning| Finding::warning(format!("{name}: {warning}"));
                    findings.extend(warnings.into_iter().map(to_finding));
                }
                Err(error) => errors.push(error),
            }
        }
        for error in errors {
            findings.extend(setup_error_to_findings(error.context(name))?);
        }
    }
    Ok(findings)
}

/// Returns an example of each key that the stream deletes from a cache, by route.
///
/// If the messages alone decide how a value is spelled, a key has the column's name in its place.
pub async fn example_keys(config: &StreamConfig) -> Result<BTreeMap<Name, Vec<String>>> {
    let has_origin_spelling = config.source.reads_log() || config.source.decoding.is_typed;
    let origin = origin::build(&config.source)?.filter(|_| has_origin_spelling);
    let mut examples = BTreeMap::new();
    for (name, route) in &config.routes {
        if !route.target.stores_rows() {
            let fetcher = Fetcher::new(Arc::new(route.clone()), origin.clone())?;
            examples.insert(name.clone(), targets::example_keys(&fetcher).await?);
        }
    }
    Ok(examples)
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

/// Waits until the replica has caught up, and then checks the tables that it has.
async fn check_replica(replica: &dyn Origin, config: &StreamConfig) -> Result<Vec<Finding>> {
    replica.wait_until_visible(None, Instant::now()).await?;
    check_tables(replica, config).await
}

/// Returns the route's target, if the route can write it. `saved` is the route's checkpoint.
async fn check_target(
    context: &StreamContext,
    owner: String,
    route: &Arc<RouteConfig>,
    saved: Option<&Checkpoint>,
) -> Result<Arc<dyn Target>> {
    let target = targets::build(context, owner, route)?;
    if let Some(token) = saved.and_then(|saved| saved.state_token.as_ref()) {
        target.restore_state(token);
    }
    target.check().await?;
    Ok(target)
}

/// Checks that the route's queries work. Without `fetch`, it checks that an SQL target has a
/// column for each column of the source.
async fn check_documents(route: &Arc<RouteConfig>, origin: Option<Arc<dyn Origin>>) -> Result<()> {
    let fetcher = Fetcher::new(route.clone(), origin)?;
    let sample_key = |columns: &[String]| Key::from(vec!["0"; columns.len()].join(":"));
    for (entry, table) in route.tables.iter().enumerate() {
        if table.affects.is_some() {
            let result =
                fetcher.affected_keys(entry, &[sample_key(table.key.names())], None, 1).await;
            // The tables have just been read, so it is the query that is wrong.
            result.map_err(|error| Error::Setup(error.to_string()))?;
        }
    }
    if route.fetch.is_some() {
        fetcher.fetch(&[sample_key(route.key_columns())]).await?;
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
            if let Err(error) = target_table.column(&column.name)
                && !lists_column(&fetcher.route.omit, &column.name)
            {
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
