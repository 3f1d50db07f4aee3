//! The command line. These comments are the text of `--help`.

mod stream;

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};
use snapsync_collector::{Delimiter, Encoding, Format, KeyFields};
use snapsync_common::{
    DatasetName, Digest, Field, Version, config::duration, net::http::parse_url,
};
use url::Url;

pub(crate) use self::stream::{
    MigrateAction, MigrateArgs, ParkedAction, ParkedArgs, RefreshArgs, VerifyArgs,
};

const AFTER_HELP: &str = "\
Exit status:
  0  done
  1  a service or a source failed, or a wait timed out
  2  bad arguments, config or input
  3  a person is needed: data is held, paused, parked, different or too old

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
    pub(crate) namespace: Option<String>,

    /// The bearer token that nodes require. Give two to accept both; the first is the one sent
    // Strings, for the same reason.
    #[arg(long, global = true, value_delimiter = ',', help_heading = "Common options")]
    #[arg(env = "SNAPSYNC_TOKEN", hide_env_values = true)]
    pub(crate) token: Vec<String>,

    /// How to write logs
    #[arg(long, global = true, default_value = "text", value_name = "FORMAT")]
    #[arg(env = "SNAPSYNC_LOG_FORMAT", help_heading = "Common options")]
    pub(crate) log_format: LogFormat,

    /// Print results as JSON
    #[arg(long, global = true, help_heading = "Common options")]
    pub(crate) json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a collector, the streams and a node in one process; without `redis`, on an embedded store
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
        snapsync export plans | snapsync publish copy - --format jsonl --key id --wait")]
    Publish(PublishArgs),

    /// Show the datasets, every node's version and lag, and the streams
    Status {
        /// Exit with 3 if a dataset is older than this or missing, or a node or a route lags by more or fails
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        max_age: Option<Duration>,
    },

    /// Print a dataset as JSON Lines, sorted by key; `publish` reads them back
    Export {
        /// The dataset's name
        dataset: DatasetName,
        /// An earlier version that Redis still has [default: the newest]
        #[arg(long, value_name = "N")]
        version: Option<Version>,
    },

    /// Validate the config file, read every source, and preview what would be published
    Check,

    /// List a dataset's versions, and mark those that can be restored
    History {
        /// The dataset's name
        dataset: DatasetName,
    },

    /// Show how two versions differ, by key and field
    Diff(DiffArgs),

    /// Publish what a guard has held
    Approve {
        /// The dataset's name
        dataset: DatasetName,
        /// Only if it is still the collection that `diff --held` showed
        #[arg(long)]
        digest: Option<Digest>,
        #[command(flatten)]
        wait: WaitArgs,
    },

    /// Publish the content before the head's again, and pause the dataset
    Rollback {
        /// The dataset's name
        dataset: DatasetName,
        /// A version from `history` [default: the last content that was not rolled back]
        #[arg(long, value_name = "VERSION")]
        to: Option<Version>,
        #[command(flatten)]
        wait: WaitArgs,
    },

    /// Stop publishing collections of a dataset
    Pause {
        /// The dataset's name
        dataset: DatasetName,
    },

    /// End a pause. Content that was rolled back is held from then on
    Resume {
        /// The dataset's name
        dataset: DatasetName,
    },

    /// Remove a dataset from every node, and pause it. `rollback` brings it back
    Delete {
        /// The dataset's name
        dataset: DatasetName,
    },

    /// Carry row changes from the config file's streams to their targets
    #[command(after_help = "Example:\n  snapsync stream -c snapsync.toml")]
    Stream {
        /// Where to answer /health, /version and /metrics [default: `collector.listen`]
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<SocketAddr>,
    },

    /// List, retry or drop the changes that streams could not deliver
    Parked(ParkedArgs),

    /// Compare a route's target with its source, while both change
    #[command(after_help = "Example:\n  snapsync verify -c snapsync.toml products --repair")]
    Verify(VerifyArgs),

    /// Read keys, tenants or all of a route afresh, and deliver them
    #[command(after_help = "Example:\n  snapsync refresh -c snapsync.toml products --key 7 8")]
    Refresh(RefreshArgs),

    /// Move a live table to new ones, a phase at a time
    #[command(after_help = "Example:\n  snapsync migrate -c snapsync.toml points status")]
    Migrate(MigrateArgs),

    /// Print the script that completes commands in a shell
    #[command(after_help = "Example:\n  source <(snapsync completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// Return when every live node serves the version, or else name those that lag. Write --wait=5s [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "30s")]
    pub(crate) wait: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct DiffArgs {
    /// The dataset's name
    pub(crate) dataset: DatasetName,
    /// The earlier version [default: the content before the head's]
    pub(crate) from: Option<Version>,
    /// The later version [default: the head]
    pub(crate) to: Option<Version>,
    /// Compare the head with what a guard has held
    #[arg(long, conflicts_with = "from")]
    pub(crate) held: bool,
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
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub(crate) poll: Option<Duration>,

    /// How long to go on serving after SIGTERM, while /ready says 503 [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) drain: Option<Duration>,

    /// The node's name in `status` [default: HOSTNAME:PORT]
    #[arg(long)]
    pub(crate) name: Option<String>,

    /// Where others reach this node [default: from --listen]
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    pub(crate) advertise: Option<Url>,

    /// Keep a copy of each dataset here, to start from while Redis is down
    #[arg(long, value_name = "DIR")]
    pub(crate) cache_dir: Option<PathBuf>,

    /// A node to copy from while Redis is down; repeat for more. A name may resolve to many
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    pub(crate) peer: Vec<Url>,

    /// Refuse a version that would take the data held past this size, such as 2GiB
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_memory: Option<ByteSize>,

    /// Past this many connections, answer only /health, /ready and /metrics [default: 10000]
    #[arg(long, value_name = "N")]
    pub(crate) max_connections: Option<NonZeroUsize>,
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
    #[arg(long, value_name = "csv|json|jsonl", value_hint = clap::ValueHint::Other)]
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

    /// Let nodes find records by this field; repeat for more [default: the head's indexes]
    #[arg(long, value_name = "FIELD")]
    pub(crate) index: Vec<Field>,

    /// The same, for a field in which no two records may have the same value
    #[arg(long, value_name = "FIELD")]
    pub(crate) unique: Vec<Field>,

    /// Publish past a guard or a pause. The pause stays
    #[arg(long)]
    pub(crate) force: bool,

    #[command(flatten)]
    pub(crate) wait: WaitArgs,
}
