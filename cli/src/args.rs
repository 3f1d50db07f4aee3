//! The command line. These comments are the text of `--help`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use snapsync_collector::{Delimiter, Encoding, Format, KeyFields};
use snapsync_common::{DatasetName, Namespace, Version, task::interval};
use url::Url;

const AFTER_HELP: &str = "\
Exit status:
  0  done
  1  a service or a source failed, or a wait timed out
  2  bad arguments, config or input

Results go to standard output, logs to standard error. SNAPSYNC_LOG sets the log level.";

/// Serves base data from memory, on nodes that outlive Redis and the source.
#[derive(Parser)]
#[command(name = "snapsync", version, after_help = AFTER_HELP, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,

    /// The config file. Flags and the environment override it
    #[arg(short, long, global = true, value_name = "FILE", help_heading = "Common options")]
    pub(crate) config: Option<PathBuf>,

    /// Where Redis is [default: redis://127.0.0.1:6379]
    // A string, because clap would print a URL that fails to parse, password and all.
    #[arg(long, global = true, value_name = "URL", help_heading = "Common options")]
    #[arg(env = "SNAPSYNC_REDIS", hide_env_values = true)]
    pub(crate) redis: Option<String>,

    /// The prefix of every Redis key [default: snapsync]
    #[arg(long, global = true, env = "SNAPSYNC_NAMESPACE", help_heading = "Common options")]
    pub(crate) namespace: Option<Namespace>,

    /// Print results as JSON
    #[arg(long, global = true, help_heading = "Common options")]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a collector and a node in one process; without `redis`, on an embedded store
    #[command(after_help = "Example:\n  snapsync up -c snapsync.toml")]
    Up(NodeArgs),

    /// Collect the config file's datasets on their schedules, and publish what changed
    #[command(after_help = "Example:\n  snapsync collector -c snapsync.toml --once")]
    Collector {
        /// Collect every dataset once and exit, for cron
        #[arg(long)]
        once: bool,
    },

    /// Follow datasets in Redis and serve them over HTTP
    #[command(after_help = "Example:\n  snapsync node --listen 0.0.0.0:8080 --dataset plans")]
    Node(NodeArgs),

    /// Publish a file as the next version of a dataset
    #[command(after_help = "Examples:\n  snapsync publish plans plans.csv --key id\n  \
        ./report.sh | snapsync publish stock - --format jsonl --key tenant,sku")]
    Publish(PublishArgs),

    /// Show the datasets, and every node's version and lag
    Status,

    /// Print a dataset as JSON Lines, sorted by key; `publish` reads them back
    Export {
        /// The dataset's name
        dataset: DatasetName,
        /// An earlier version that Redis still has [default: the newest]
        #[arg(long, value_name = "N")]
        version: Option<Version>,
    },
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    /// Where to serve HTTP [default: 127.0.0.1:8080]
    #[arg(long, value_name = "IP:PORT")]
    pub(crate) listen: Option<SocketAddr>,

    /// Follow only this dataset; repeat for more [default: every dataset, new ones too]
    #[arg(long, value_name = "NAME")]
    pub(crate) dataset: Vec<DatasetName>,

    /// How often to look for a version whose notice was lost [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = interval)]
    pub(crate) poll: Option<Duration>,

    /// How long to go on serving after SIGTERM, while /ready says 503 [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) drain: Option<Duration>,

    /// The node's name in `status` [default: HOSTNAME:PORT]
    #[arg(long)]
    pub(crate) name: Option<String>,

    /// Where others reach this node [default: from --listen]
    #[arg(long, value_name = "URL")]
    pub(crate) advertise: Option<Url>,
}

#[derive(Args)]
pub(crate) struct PublishArgs {
    /// The dataset's name. With -c, its settings in that file apply
    pub(crate) dataset: DatasetName,

    /// A CSV, JSON or JSON Lines file, or - for standard input
    pub(crate) file: PathBuf,

    /// The field that identifies a record; the values of several are joined with ":"
    #[arg(long, value_name = "FIELD[,FIELD]")]
    pub(crate) key: Option<KeyFields>,

    /// The file's format [default: from its extension]
    #[arg(long, value_name = "csv|json|jsonl")]
    pub(crate) format: Option<Format>,

    /// The file's encoding, such as gbk [default: from its byte-order mark, or UTF-8]
    #[arg(long, value_name = "NAME")]
    pub(crate) encoding: Option<Encoding>,

    /// What separates CSV cells [default: a comma, semicolon, tab or bar, as in the header]
    #[arg(long, value_name = "CHARACTER")]
    pub(crate) delimiter: Option<Delimiter>,

    /// Where the array of records is in a JSON document, such as /data
    #[arg(long, value_name = "POINTER")]
    pub(crate) at: Option<String>,
}
