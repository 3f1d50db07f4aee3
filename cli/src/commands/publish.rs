use std::time::Duration;

use snapsync_collector::{
    DatasetConfig, FileSource, Format, Outcome, Published, Source, Syntax, publish_once,
};

use super::App;
use crate::{args::PublishArgs, exit::Failure, output::Output};

/// How long to wait while a collector, or a dead publisher's lease, has the dataset.
const PATIENCE: Duration = Duration::from_secs(60);

pub(super) async fn run(app: &App<'_>, args: PublishArgs) -> Result<(), Failure> {
    let name = args.dataset.clone();
    let config = settings(args, app.config.datasets.get(&name))?;
    let mut context = app.publishing(app.redis());
    context.progress = app.output.progress();
    let published = publish_once(&context, &name, &config, PATIENCE, app.shutdown).await;
    context.progress.finish_and_clear();
    print(app.output, &published?)
}

/// The dataset's settings from the config file, if it is in there, under those of the flags.
fn settings(
    args: PublishArgs,
    configured: Option<&DatasetConfig>,
) -> Result<DatasetConfig, Failure> {
    let PublishArgs { dataset, file, key, format, encoding, delimiter, at } = args;
    let mut syntax = Syntax { format: format.or(Format::of(&file)), encoding, delimiter, at };
    // How the configured source is written says nothing of a file in another format, such as an export.
    if let Some(usual) = configured.map(|config| config.source.syntax())
        && (syntax.format.is_none() || syntax.format == usual.format)
    {
        syntax = syntax.or(usual);
    }
    let source = Source::File(FileSource { paths: vec![file], syntax });
    let key = key.or(configured.map(|config| config.key.clone())).ok_or_else(|| {
        Failure::input(format!("pass --key FIELD, or -c FILE with a [datasets.{dataset}] section"))
    })?;
    let mut config =
        configured.cloned().unwrap_or_else(|| DatasetConfig::new(source.clone(), key.clone()));
    (config.source, config.key) = (source, key);
    Ok(config)
}

pub(super) fn print(output: &Output, published: &Published) -> Result<(), Failure> {
    let Published { dataset, version, records, counts, .. } = published;
    output.result(published, || match published.outcome {
        Outcome::Published => format!(
            "{dataset}: published version {version}, {records} records ({} added, {} changed, {} removed)",
            counts.added, counts.changed, counts.removed
        ),
        _ => format!("{dataset}: unchanged at version {version}, {records} records"),
    })
}
