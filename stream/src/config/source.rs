//! The `source` key of a stream: where its changes come from, and how they are decoded.

use std::{collections::BTreeMap, num::NonZeroU16, path::PathBuf};

use jiff::tz::TimeZone;
use serde::Deserialize;
use snapsync_collector::sql::Server;
use url::Url;

use super::{
    Secret,
    connection::{parse_origin, server_address},
    kind::{check_key, select_kind},
};

/// The kinds of source that read messages, and not the database's own log.
const MESSAGE_KINDS: &[&str] = &["amqp", "kafka", "file"];
const DEFAULT_PREFETCH: u16 = 10_000;
/// The longest queue name that AMQP can carry.
const MAX_QUEUE_NAME_BYTES: usize = 255;
/// The longest name of a slot or a publication in PostgreSQL.
pub(crate) const MAX_SLOT_NAME_BYTES: usize = 63;

/// Says where a stream's changes come from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SourceConfig {
    pub(crate) transport: Transport,
    pub(crate) decoding: DecodingOptions,
    /// The database in which the changes were made.
    pub(crate) origin: Option<Server>,
    /// A replica of the origin, which takes the load of scans.
    pub(crate) replica: Option<Server>,
}

/// The way in which changes reach a stream. `prefetch` limits a broker's unacknowledged messages.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Transport {
    Binlog { server_id: Option<u32> },
    Wal(WalOptions),
    Amqp { url: Secret<Url>, queue: String, prefetch: u16 },
    Kafka { topic: String, properties: Secret<BTreeMap<String, String>>, prefetch: u16 },
    File(PathBuf),
}

/// The names of a stream's objects in PostgreSQL, if the config sets them.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WalOptions {
    pub(crate) slot: Option<String>,
    pub(crate) publication: Option<String>,
}

impl SourceConfig {
    /// Returns true if the changes come from the origin's own log, and so have positions.
    pub(crate) fn reads_log(&self) -> bool {
        matches!(self.transport, Transport::Binlog { .. } | Transport::Wal(_))
    }

    /// Returns true if the changes come from a broker, which must be told what was delivered.
    pub(crate) fn is_broker(&self) -> bool {
        matches!(self.transport, Transport::Amqp { .. } | Transport::Kafka { .. })
    }

    /// Returns true if the changes come from a file, so that the stream ends with it.
    pub(crate) fn is_replay(&self) -> bool {
        matches!(self.transport, Transport::File(_))
    }
}

/// Says how the messages from a broker or a file are decoded.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DecodingOptions {
    pub(crate) format: MessageFormat,
    /// If true, Canal's strings are converted to the values that a query would return.
    pub(crate) is_typed: bool,
    /// The time zone in which Canal writes a TIMESTAMP.
    pub(crate) time_zone: TimeZone,
    /// If true, a table's name starts with its schema, and not with its database.
    pub(crate) names_schemas: bool,
}

/// The change data capture tool that wrote the messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MessageFormat {
    #[default]
    Canal,
    Debezium,
    Maxwell,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SourceSection {
    mysql: Option<String>,
    postgres: Option<String>,
    amqp: Option<String>,
    kafka: Option<String>,
    file: Option<String>,
    origin: Option<String>,
    ca: Option<PathBuf>,
    server_id: Option<u32>,
    slot: Option<String>,
    publication: Option<String>,
    queue: Option<String>,
    topic: Option<String>,
    properties: Option<BTreeMap<String, String>>,
    prefetch: Option<NonZeroU16>,
    format: Option<MessageFormat>,
    typed: Option<bool>,
    timezone: Option<String>,
}

impl SourceSection {
    /// Validates the section. `stream_origin` is used if the section has no `origin` of its own.
    pub(super) fn into_config(
        self,
        stream_origin: Option<String>,
        has_sql_target: bool,
    ) -> Result<SourceConfig, String> {
        let (kind, address) = select_kind([
            ("mysql", self.mysql),
            ("postgres", self.postgres),
            ("amqp", self.amqp),
            ("kafka", self.kafka),
            ("file", self.file),
        ])?;
        let origin_url = self.origin.or(stream_origin);
        check_key(kind, "server_id", &self.server_id, &["mysql"])?;
        check_key(kind, "slot", &self.slot, &["postgres"])?;
        check_key(kind, "publication", &self.publication, &["postgres"])?;
        check_key(kind, "queue", &self.queue, &["amqp"])?;
        check_key(kind, "topic", &self.topic, &["kafka"])?;
        check_key(kind, "properties", &self.properties, &["kafka"])?;
        check_key(kind, "prefetch", &self.prefetch, &["amqp", "kafka"])?;
        check_key(kind, "format", &self.format, MESSAGE_KINDS)?;
        check_key(kind, "typed", &self.typed, MESSAGE_KINDS)?;
        check_key(kind, "timezone", &self.timezone, MESSAGE_KINDS)?;

        let to_server = |url: &String| match kind {
            "mysql" => Server::mysql(url, self.ca.clone()),
            "postgres" => Server::postgres(url, self.ca.clone()),
            _ => parse_origin(url, self.ca.clone()),
        };
        let mut origin = origin_url.as_ref().map(to_server).transpose()?;
        let mut replica = None;
        // The server whose log is read is the origin, and the key `origin` names a replica of it.
        if !MESSAGE_KINDS.contains(&kind) {
            let primary = to_server(&address)?;
            replica = origin.filter(|named| server_address(named) != server_address(&primary));
            origin = Some(primary);
        }
        let prefetch = self.prefetch.map_or(DEFAULT_PREFETCH, NonZeroU16::get);
        let transport = match kind {
            "mysql" => Transport::Binlog { server_id: self.server_id },
            "postgres" => wal_transport(self.slot, self.publication)?,
            "amqp" => amqp_transport(&address, self.queue, prefetch)?,
            "kafka" => kafka_transport(address, self.topic, self.properties, prefetch)?,
            _ => Transport::File(address.into()),
        };
        let format = self.format.unwrap_or_default();
        let names_schemas = origin.as_ref().is_some_and(Server::is_postgres);
        if names_schemas && MESSAGE_KINDS.contains(&kind) && format != MessageFormat::Debezium {
            return Err("a PostgreSQL `origin` needs `format = \"debezium\"`".into());
        }
        let decoding = DecodingOptions {
            format,
            names_schemas,
            is_typed: self.typed.unwrap_or(has_sql_target || origin.is_some()),
            time_zone: find_time_zone(self.timezone.as_deref().unwrap_or("UTC"))?,
        };
        Ok(SourceConfig { transport, decoding, origin, replica })
    }
}

fn wal_transport(slot: Option<String>, publication: Option<String>) -> Result<Transport, String> {
    let has_valid_length = |name: &str| (1..=MAX_SLOT_NAME_BYTES).contains(&name.len());
    if slot
        .as_ref()
        .is_some_and(|name| !has_valid_length(name) || !name.chars().all(is_slot_character))
    {
        return Err("`slot` must be 1 to 63 lowercase letters, digits and underscores".into());
    }
    if publication
        .as_ref()
        .is_some_and(|name| !has_valid_length(name) || name.contains(['\\', '\0']))
    {
        return Err("`publication` must have 1 to 63 bytes, and no backslash".into());
    }
    Ok(Transport::Wal(WalOptions { slot, publication }))
}

pub(crate) fn is_slot_character(character: char) -> bool {
    matches!(character, 'a'..='z' | '0'..='9' | '_')
}

fn amqp_transport(url: &str, queue: Option<String>, prefetch: u16) -> Result<Transport, String> {
    let url = match Url::parse(url) {
        Ok(url) if matches!(url.scheme(), "amqp" | "amqps") => url,
        _ => return Err("`amqp` must be a URL that starts with amqp:// or amqps://".into()),
    };
    let queue = match queue {
        Some(queue) if queue.len() <= MAX_QUEUE_NAME_BYTES => queue,
        _ => return Err("`amqp` needs `queue`".into()),
    };
    Ok(Transport::Amqp { url: Secret(url), queue, prefetch })
}

fn kafka_transport(
    bootstrap_servers: String,
    topic: Option<String>,
    properties: Option<BTreeMap<String, String>>,
    prefetch: u16,
) -> Result<Transport, String> {
    if !cfg!(feature = "kafka") {
        return Err(
            "this snapsync was built without Kafka: install it with `--features kafka`".into()
        );
    }
    let topic = topic.ok_or("`kafka` needs `topic`")?;
    let mut properties = properties.unwrap_or_default();
    properties.insert("bootstrap.servers".into(), bootstrap_servers);
    Ok(Transport::Kafka { topic, properties: Secret(properties), prefetch })
}

fn find_time_zone(name: &str) -> Result<TimeZone, String> {
    TimeZone::get(name).map_err(|_| format!("{name:?} is not a time zone, like \"Asia/Shanghai\""))
}
