use std::{collections::BTreeMap, fmt, num::NonZeroU16, path::PathBuf};

use jiff::tz::TimeZone;
use serde::Deserialize;
use snapsync_collector::sql::Server;
use url::Url;

use super::{one_of, refuse_strays};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SourceConfig {
    pub(crate) transport: Transport,
    pub(crate) dialect: Dialect,
    /// The database that the changes come from.
    pub(crate) origin: Option<Server>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Transport {
    Binlog { server_id: Option<u32> },
    Amqp { url: Secret<Url>, queue: String, prefetch: u16 },
    Kafka { topic: String, properties: Secret<BTreeMap<String, String>>, prefetch: u16 },
    File(PathBuf),
}

/// How to read messages.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Dialect {
    pub(crate) format: Format,
    /// Whether Canal's strings become the values that a query gives.
    pub(crate) is_typed: bool,
    /// The zone in which Canal writes a TIMESTAMP.
    pub(crate) zone: TimeZone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    #[default]
    Canal,
    Debezium,
    Maxwell,
}

/// A setting that may hold a password, and so never prints.
#[derive(Clone, PartialEq)]
pub(crate) struct Secret<T>(pub(crate) T);

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("…")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    mysql: Option<String>,
    amqp: Option<String>,
    kafka: Option<String>,
    file: Option<String>,
    origin: Option<String>,
    ca: Option<PathBuf>,
    server_id: Option<u32>,
    queue: Option<String>,
    topic: Option<String>,
    properties: Option<BTreeMap<String, String>>,
    prefetch: Option<NonZeroU16>,
    format: Option<Format>,
    typed: Option<bool>,
    timezone: Option<String>,
}

impl Section {
    pub(super) fn read(
        self,
        origin: Option<String>,
        needs_types: bool,
    ) -> Result<SourceConfig, String> {
        const MESSAGES: &[&str] = &["amqp", "kafka", "file"];
        let kinds = [
            ("mysql", self.mysql),
            ("amqp", self.amqp),
            ("kafka", self.kafka),
            ("file", self.file),
        ];
        let ((kind, address), origin) = (one_of(kinds)?, self.origin.or(origin));
        refuse_strays(
            kind,
            &[
                ("server_id", self.server_id.is_some(), &["mysql"]),
                ("queue", self.queue.is_some(), &["amqp"]),
                ("topic", self.topic.is_some(), &["kafka"]),
                ("properties", self.properties.is_some(), &["kafka"]),
                ("prefetch", self.prefetch.is_some(), &["amqp", "kafka"]),
                ("origin", origin.is_some(), MESSAGES),
                ("format", self.format.is_some(), MESSAGES),
                ("typed", self.typed.is_some(), MESSAGES),
                ("timezone", self.timezone.is_some(), MESSAGES),
            ],
        )?;
        let origin = if kind == "mysql" { Some(&address) } else { origin.as_ref() };
        let origin = origin.map(|url| Server::mysql(url, self.ca)).transpose()?;
        let prefetch = self.prefetch.map_or(10_000, NonZeroU16::get);
        let transport = match kind {
            "mysql" => Transport::Binlog { server_id: self.server_id },
            "amqp" => {
                let url = Url::parse(&address)
                    .ok()
                    .filter(|url| matches!(url.scheme(), "amqp" | "amqps"));
                let url =
                    Secret(url.ok_or("`amqp` must be a URL that starts with amqp:// or amqps://")?);
                let queue = self.queue.filter(|queue| queue.len() < 256);
                Transport::Amqp { url, queue: queue.ok_or("`amqp` needs `queue`")?, prefetch }
            }
            "kafka" if cfg!(feature = "kafka") => {
                let mut properties = self.properties.unwrap_or_default();
                properties.insert("bootstrap.servers".into(), address);
                let topic = self.topic.ok_or("`kafka` needs `topic`")?;
                Transport::Kafka { topic, properties: Secret(properties), prefetch }
            }
            "kafka" => {
                return Err(
                    "this snapsync was built without Kafka: install it with `--features kafka`"
                        .into(),
                );
            }
            _ => Transport::File(address.into()),
        };
        let zone = self.timezone.as_deref().unwrap_or("UTC");
        let dialect = Dialect {
            format: self.format.unwrap_or_default(),
            is_typed: self.typed.unwrap_or(needs_types || origin.is_some()),
            zone: TimeZone::get(zone)
                .map_err(|_| format!("{zone:?} is no time zone; one is \"Asia/Shanghai\""))?,
        };
        Ok(SourceConfig { transport, dialect, origin })
    }
}
