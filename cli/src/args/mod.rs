//! The command line. The doc comments in this folder are the text of `--help`.
//!
//! - `source`: the flags that say how to read a file.
//! - `stream`: the arguments of the commands for streams and migrations.

mod source;
mod stream;

use std::{net::SocketAddr, num::NonZeroUsize, path::PathBuf, time::Duration};

use bytesize::ByteSize;
use clap::{Args, Parser, Subcommand, ValueEnum};
use snapsync_common::{
    DatasetName, Digest, FieldList, Version, config::duration, net::http::parse_url,
};
use url::Url;

pub(crate) use self::{
    source::SourceArgs,
    stream::{
        MigrateAction, MigrateArgs, ParkedAction, ParkedArgs, RefreshArgs, ReindexArgs, VerifyArgs,
    },
};

/// The longest `--why` and `--by`. Each version's manifest has a copy.
const MAX_NOTE_BYTES: usize = 1000;

const AFTER_HELP: &str = "\
Exit status:
  0  success
  1  a service or a source failed, or a wait timed out
  2  bad arguments, config or input
  3  a person must act: data is held, paused, parked, different or too old

Results go to standard output, logs to standard error. SNAPSYNC_LOG sets the log level.";

/// Serves base data from memory, on nodes that keep working when Redis or the source is down.
#[derive(Parser)]
#[command(name = "snapsync", version, after_help = AFTER_HELP, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,

    /// The config file. Flags and the environment override it
    #[arg(short, long, global = true, value_name = "FILE", help_heading = "Common options")]
    pub(crate) config: Option<PathBuf>,

    /// The address of Redis [default: redis://127.0.0.1:6379]
    // This is a string, because clap would print an invalid URL together with its password.
    #[arg(long, global = true, value_name = "URL", help_heading = "Common options")]
    #[arg(env = "SNAPSYNC_REDIS", hide_env_values = true)]
    pub(crate) redis: Option<String>,

    /// The prefix of every Redis key [default: snapsync]
    #[arg(long, global = true, env = "SNAPSYNC_NAMESPACE", help_heading = "Common options")]
    pub(crate) namespace: Option<String>,

    /// The bearer token that nodes require. If two are given, both are accepted and the first
    /// is sent
    // These are strings, because clap would print an invalid token.
    #[arg(long, global = true, value_delimiter = ',', help_heading = "Common options")]
    #[arg(env = "SNAPSYNC_TOKEN", hide_env_values = true)]
    pub(crate) token: Vec<String>,

    /// A PEM file with the only certificates to trust when reaching nodes over HTTPS
    #[arg(
        long,
        global = true,
        env = "SNAPSYNC_CA",
        value_name = "FILE",
        help_heading = "Common options"
    )]
    pub(crate) ca: Option<String>,

    /// The format of the logs
    #[arg(long, global = true, default_value = "text", value_name = "FORMAT")]
    #[arg(env = "SNAPSYNC_LOG_FORMAT", help_heading = "Common options")]
    pub(crate) log_format: LogFormat,

    /// Print results as JSON
    #[arg(long, global = true, help_heading = "Common options")]
    pub(crate) json: bool,

    /// The reason for the versions that this command makes, which `history` shows
    #[arg(long, global = true, value_name = "TEXT", value_parser = parse_note, help_heading = "Common options")]
    pub(crate) why: Option<String>,

    /// Who makes those versions [default: USER@HOST]
    #[arg(long, global = true, value_name = "NAME", value_parser = parse_note, help_heading = "Common options")]
    pub(crate) by: Option<String>,
}

fn parse_note(text: &str) -> Result<String, String> {
    if text.len() > MAX_NOTE_BYTES {
        return Err(format!("it may have {MAX_NOTE_BYTES} bytes at most"));
    }
    Ok(text.into())
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Serve a file, or run a config's collector, streams and node in one process. Without `redis`,
    /// use an embedded store
    #[command(after_help = "Examples:\n  snapsync up prices.xlsx --key sku\n  \
        snapsync up -c snapsync.toml")]
    Up(Box<UpArgs>),

    /// Collect the config file's datasets on their schedules, and publish what changed
    #[command(after_help = "Example:\n  snapsync collector -c snapsync.toml --once")]
    Collector {
        /// Collect every dataset once and exit, for use with cron
        #[arg(long)]
        once: bool,
    },

    /// Follow datasets in Redis, or on other nodes, and serve them over HTTP
    #[command(after_help = "Example:\n  snapsync node --listen 0.0.0.0:8080 --dataset plans")]
    Node(NodeArgs),

    /// Publish a file as the next version of a dataset
    #[command(after_help = "Examples:\n  snapsync publish plans plans.csv --key id\n  \
        snapsync export plans | snapsync publish copy - --format jsonl --key id --wait")]
    Publish(PublishArgs),

    /// Show the datasets, every node's version and lag, and the streams
    Status {
        /// Exit with 3 if a dataset is missing or older than this, or if a node or a route fails or
        /// lags by more than this. If a dataset has its own `max_age`, that is used for its age
        #[arg(long, value_name = "TIME", value_parser = duration::parse)]
        max_age: Option<Duration>,
    },

    /// Print a dataset as JSON Lines, sorted by key. `publish` can read this output
    Export {
        /// The dataset's name
        dataset: DatasetName,
        /// An earlier version that Redis still has [default: the newest]
        #[arg(long, value_name = "N")]
        version: Option<Version>,
        /// Print only this table
        #[arg(long)]
        table: Option<String>,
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

    /// Publish the data that a guard has held
    Approve {
        /// The dataset's name
        dataset: DatasetName,
        /// Approve only if the held data still has this digest, which `diff --held` shows
        #[arg(long)]
        digest: Option<Digest>,
        #[command(flatten)]
        wait: WaitArgs,
    },

    /// Publish the dataset's previous content again, or abort its rollout, and pause the dataset
    Rollback {
        /// The dataset's name
        dataset: DatasetName,
        /// A version from `history` [default: the last content that was not rolled back]
        #[arg(long, value_name = "VERSION")]
        to: Option<Version>,
        #[command(flatten)]
        wait: WaitArgs,
    },

    /// Move a staged rollout on at once, without its bake and its check
    Promote {
        /// The dataset's name
        dataset: DatasetName,
        /// Skip the remaining stages too, so that every node gets the version
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        wait: WaitArgs,
    },

    /// Stop publishing the data that is collected for a dataset
    Pause {
        /// The dataset's name
        dataset: DatasetName,
    },

    /// End a pause. If content that was rolled back is collected again, it is held
    Resume {
        /// The dataset's name
        dataset: DatasetName,
    },

    /// Remove a dataset from every node, and pause it. `rollback` brings it back
    Delete {
        /// The dataset's name
        dataset: DatasetName,
    },

    /// Deliver row changes from the config file's streams to their targets
    #[command(after_help = "Example:\n  snapsync stream -c snapsync.toml")]
    Stream {
        /// Where to serve /health, /version and /metrics [default: `collector.listen`]
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<SocketAddr>,
    },

    /// List, retry or drop the changes that streams could not deliver
    Parked(ParkedArgs),

    /// Compare a route's target with its source. Both may be changing meanwhile
    #[command(after_help = "Example:\n  snapsync verify -c snapsync.toml products --repair")]
    Verify(VerifyArgs),

    /// Read some keys, some tenants or all rows of a route again, and deliver them
    #[command(after_help = "Example:\n  snapsync refresh -c snapsync.toml products --key 7 8")]
    Refresh(RefreshArgs),

    /// Fill a new search index while the old one stays current, verify it, and move the alias
    #[command(after_help = "Example:\n  snapsync reindex -c snapsync.toml goods --into goods_v2")]
    Reindex(ReindexArgs),

    /// Drop the PostgreSQL slot and publication of a stopped stream, and forget its position
    #[command(after_help = "Example:\n  snapsync retire -c snapsync.toml shop")]
    Retire {
        /// The stream's name
        stream: DatasetName,
    },

    /// Move a table that is in use to new tables, one phase at a time
    #[command(after_help = "Example:\n  snapsync migrate -c snapsync.toml points status")]
    Migrate(MigrateArgs),

    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(snapsync completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// Wait until every live node serves the version. After a timeout, name the nodes that lag. Set
    /// the timeout with --wait=5s [default: 30s, besides the time that a rollout bakes]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    #[arg(num_args = 0..=1, require_equals = true)]
    pub(crate) wait: Option<Option<Duration>>,
}

#[derive(Args)]
pub(crate) struct DiffArgs {
    /// The dataset's name
    pub(crate) dataset: DatasetName,
    /// The earlier version [default: the last one whose content differs from the newest]
    pub(crate) from: Option<Version>,
    /// The later version [default: the newest]
    pub(crate) to: Option<Version>,
    /// Compare the newest version with the data that a guard has held
    #[arg(long, conflicts_with = "from")]
    pub(crate) held: bool,
    /// Compare only this table
    #[arg(long)]
    pub(crate) table: Option<String>,
}

#[derive(Args)]
pub(crate) struct UpArgs {
    /// A file, a pattern, a URL or an s3:// address to serve in place of a config. The dataset gets
    /// the file's name, or the one that --dataset gives
    pub(crate) file: Option<PathBuf>,

    /// How often to read FILE again [default: 1s, or 5s for a URL; less often if reading is slow]
    #[arg(long, value_name = "TIME", value_parser = duration::parse, requires = "file")]
    pub(crate) every: Option<Duration>,

    #[command(flatten)]
    pub(crate) node: NodeArgs,

    #[command(flatten)]
    pub(crate) source: SourceArgs,
}

#[derive(Args)]
pub(crate) struct NodeArgs {
    /// Where to serve HTTP [default: 127.0.0.1:8080]
    #[arg(long, value_name = "IP:PORT")]
    pub(crate) listen: Option<SocketAddr>,

    /// Follow only this dataset; repeat for more [default: every dataset, new ones too]
    #[arg(long, value_name = "NAME")]
    pub(crate) dataset: Vec<DatasetName>,

    /// How often to check for new versions, in case a notice was lost [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub(crate) poll: Option<Duration>,

    /// How long to keep serving after SIGTERM, while /ready returns 503 [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) drain: Option<Duration>,

    /// The node's name in `status` [default: HOSTNAME:PORT]
    #[arg(long)]
    pub(crate) name: Option<String>,

    /// The URL at which others can reach this node [default: from --listen]
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    pub(crate) advertise: Option<Url>,

    /// Keep a copy of each dataset here, so that the node can start while Redis is down
    #[arg(long, value_name = "DIR")]
    pub(crate) cache_dir: Option<PathBuf>,

    /// A node to copy from while Redis is down; repeat for more. One DNS name may resolve to many
    /// nodes
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    pub(crate) peer: Vec<Url>,

    /// A node to follow in place of Redis; repeat for more
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    pub(crate) upstream: Vec<Url>,

    /// The node's stage in rollouts, such as canary [default: it gets new content last]
    #[arg(long, value_name = "NAME")]
    pub(crate) stage: Option<DatasetName>,

    /// Serve HTTPS with the certificate chain in this PEM file. A renewed one needs no restart
    #[arg(long, value_name = "FILE")]
    pub(crate) tls_cert: Option<PathBuf>,

    /// The PEM file with that certificate's private key
    #[arg(long, value_name = "FILE")]
    pub(crate) tls_key: Option<PathBuf>,

    /// Refuse a version that would make the data in memory larger than this, such as 2GiB
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_memory: Option<ByteSize>,

    /// Above this many connections, answer only /health, /ready and /metrics [default: 10000]
    #[arg(long, value_name = "N")]
    pub(crate) max_connections: Option<NonZeroUsize>,
}

#[derive(Args)]
pub(crate) struct PublishArgs {
    /// The dataset's name. With -c, its settings in that file apply
    pub(crate) dataset: DatasetName,

    /// A CSV, JSON, JSON Lines, spreadsheet or Parquet file, which may be compressed. It can also
    /// be several files, a pattern such as 'parts/*.csv', a URL, an s3:// address, or - for
    /// standard input
    #[arg(required = true)]
    pub(crate) file: Vec<PathBuf>,

    /// Let nodes find records by this field, or by these together; repeat for more indexes
    /// [default: the newest version's indexes]
    #[arg(long, value_name = "FIELD[,FIELD]")]
    pub(crate) index: Vec<FieldList>,

    /// Like --index, but no two records may have the same values
    #[arg(long, value_name = "FIELD[,FIELD]")]
    pub(crate) unique: Vec<FieldList>,

    /// Like --index, but also for ranges and prefixes. A field may end with :nocase, :number or :ip
    #[arg(long, value_name = "FIELD[,FIELD]")]
    pub(crate) ordered: Vec<FieldList>,

    /// Publish even if a guard objects, the key is another one, or the dataset is paused, and skip
    /// a rollout's stages. A paused dataset stays paused
    #[arg(long)]
    pub(crate) force: bool,

    #[command(flatten)]
    pub(crate) wait: WaitArgs,

    #[command(flatten)]
    pub(crate) source: SourceArgs,
}
