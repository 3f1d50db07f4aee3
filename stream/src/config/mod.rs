//! The `[streams.NAME]` sections of the config file.
//!
//! A type whose name ends in `Section` has the keys as the user writes them. It is validated and
//! converted to the type that the rest of the crate uses, whose name ends in `Config`.
//!
//! - `stream`: a whole stream, and the checks that span its source and its routes.
//! - `source`: where the changes come from.
//! - `route`: one route, with its `fetch` and `verify` settings.
//! - `tables`: the tables that a route follows.
//! - `used_columns`: the columns that a route depends on.
//! - `flow`: the settings of a route that can change while it runs.
//! - `target`: where a route delivers.
//! - `part`: the entries of a shared target that belong to one route.
//! - `shards`: which table of an SQL target a row belongs in.
//! - `template`: the Redis keys of a row.
//! - `connection`: HTTP endpoints, database addresses and secrets.
//! - `kind`: checks for sections that come in several kinds.

mod connection;
mod flow;
mod kind;
mod part;
mod route;
mod shards;
mod source;
mod stream;
mod tables;
mod target;
mod template;
mod used_columns;

pub use self::stream::{Name, StreamConfig, Streams, check_shared_targets, find_route};
pub(crate) use self::{
    connection::{Endpoint, Secret},
    flow::{FlowControl, Priority, Rate, TenantFilter},
    part::Part,
    route::{FetchConfig, RouteConfig},
    shards::{ShardHash, Shards},
    source::{
        DecodingOptions, MAX_SLOT_NAME_BYTES, MessageFormat, SourceConfig, Transport, WalOptions,
        is_slot_character,
    },
    tables::{MARKERS_TABLE, MIGRATIONS_TABLE, ONE_SIDED_TABLE, TableConfig, TablePattern},
    target::{MirrorLayout, SearchConfig, TargetConfig},
    template::KeyTemplate,
};
