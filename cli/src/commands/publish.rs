use std::time::Duration;

use snapsync_collector::{DatasetConfig, Format, FormatOptions, Job, Source};
use snapsync_common::format::Indexes;

use super::{App, outcome, wait};
use crate::{args::PublishArgs, exit::Failure};

/// How long to wait while a collector, or a dead publisher's lease, has the dataset.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn run(app: &App<'_>, args: PublishArgs) -> Result<(), Failure> {
    let (name, wait, store) = (args.dataset.clone(), args.wait.wait, app.redis());
    let config = settings(args, app.config.datasets.get(&name))?;
    let mut context = app.publishing(store.clone());
    context.progress = app.output.progress();
    let published = Job::new(&context, &name, &config, app.shutdown).once(PATIENCE).await;
    context.progress.finish_and_clear();

    let published = published.map_err(|error| in_flags(error.into()))?;
    outcome::report(app.output, &published)?;
    wait::until_served(app, &*store, &published, wait).await
}

/// The dataset's settings from the config file, if it is in there, under those of the flags.
fn settings(
    args: PublishArgs,
    configured: Option<&DatasetConfig>,
) -> Result<DatasetConfig, Failure> {
    let PublishArgs {
        dataset,
        file,
        key,
        format,
        encoding,
        delimiter,
        at,
        index,
        unique,
        force,
        ..
    } = args;
    let mut syntax =
        FormatOptions { format: format.or(Format::of(&file)), encoding, delimiter, at };
    // How the configured source is written says nothing of a file in another format, such as an export.
    if let Some(usual) = configured.map(|config| config.source.format_options())
        && (syntax.format.is_none() || syntax.format == usual.format)
    {
        syntax = syntax.or(usual);
    }
    let source = Source::file(file, syntax);
    let key = key.or(configured.map(|config| config.rules.key.clone())).ok_or_else(|| {
        Failure::input(format!("pass --key FIELD, or -c FILE with a [datasets.{dataset}] section"))
    })?;
    let mut config =
        configured.cloned().unwrap_or_else(|| DatasetConfig::new(source.clone(), key.clone()));
    (config.source, config.rules.key, config.policy.force) = (source, key, force);
    if !index.is_empty() || !unique.is_empty() {
        config.policy.indexes = Some(Indexes::new(index, unique).map_err(Failure::input)?);
    }
    Ok(config)
}

/// The collector's messages name config keys, which are flags here.
fn in_flags(mut failure: Failure) -> Failure {
    for key in ["format", "encoding", "delimiter", "at"] {
        failure.message = failure.message.replace(&format!("`{key}`"), &format!("`--{key}`"));
    }
    failure
}
