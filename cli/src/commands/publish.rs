//! `publish`: publishes a file as the next version of a dataset.

use std::time::Duration;

use snapsync_collector::{DatasetConfig, DatasetJob, Format, FormatOptions, Source};
use snapsync_common::format::Indexes;

use super::{App, outcome, wait};
use crate::{args::PublishArgs, exit::Failure, output::bytes_progress};

/// How long to wait for the dataset's lease, which a collector or a crashed publisher may hold.
const LEASE_WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn run(app: &App<'_>, args: PublishArgs) -> Result<(), Failure> {
    let name = args.dataset.clone();
    let wait_timeout = args.wait.wait;
    let store = app.redis();
    let config = dataset_config(args, app.config.datasets.get(&name))?;

    let mut context = app.publish_context(store.clone());
    context.progress = bytes_progress();
    let mut job = DatasetJob::new(&context, &name, &config, app.shutdown).manual();
    let result = job.run_once(LEASE_WAIT_TIMEOUT).await;
    context.progress.finish_and_clear();

    let published = result.map_err(|error| replace_keys_with_flags(error.into()))?;
    outcome::report(app.output, &published)?;
    wait::until_served(app, &*store, &published, wait_timeout).await
}

/// Returns the dataset's section of the config file, if it has one, overridden by the flags.
fn dataset_config(
    args: PublishArgs,
    configured: Option<&DatasetConfig>,
) -> Result<DatasetConfig, Failure> {
    let mut options = FormatOptions {
        format: args.format.or(Format::from_extension(&args.file)),
        encoding: args.encoding,
        delimiter: args.delimiter,
        quote: (args.quote || args.no_quote).then_some(args.quote),
        skip: args.skip,
        at: args.at,
    };
    if let Some(configured) = configured {
        // The configured options do not apply to a file in another format, such as an export.
        let configured_options = configured.source.format_options();
        if options.format.is_none() || options.format == configured_options.format {
            options = options.or(configured_options);
        }
    }
    let source = Source::file(args.file, options);

    let mut config = match (configured, args.key) {
        (Some(configured), key) => {
            let mut config = configured.clone();
            config.source = source;
            config.rules.key = key.unwrap_or(config.rules.key);
            config
        }
        (None, Some(key)) => DatasetConfig::new(source, key),
        (None, None) => {
            return Err(Failure::input(format!(
                "pass --key FIELD, or -c FILE with a [datasets.{}] section",
                args.dataset
            )));
        }
    };
    config.policy.force = args.force;
    let indexes = Indexes::new(&args.index, &args.unique, &args.ordered).map_err(Failure::input)?;
    if !indexes.all().is_empty() {
        config.policy.indexes = Some(indexes);
    }
    Ok(config)
}

/// Rewrites the config keys in the collector's message as the flags of this command.
fn replace_keys_with_flags(mut failure: Failure) -> Failure {
    for key in ["format", "encoding", "delimiter", "skip", "at"] {
        failure.message = failure.message.replace(&format!("`{key}`"), &format!("`--{key}`"));
    }
    for (setting, flag) in [
        ("`quote = false`", "`--no-quote`"),
        ("`quote = true`", "`--quote`"),
        ("`skip = ", "`--skip "),
    ] {
        failure.message = failure.message.replace(setting, flag);
    }
    failure
}
