//! Reads the config file.
//!
//! Each crate defines its own section. This module joins the sections, and checks the rules that
//! involve more than one. `variables` substitutes environment variables.

mod variables;

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    ops::Range,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use snapsync_collector::Datasets;
use snapsync_common::{DatasetName, Namespace, net::http::read_urls, store::RedisUrl};
use snapsync_node::NodeConfig;
use snapsync_stream::{Migrations, Streams, check_shared_targets};
use toml::de::{DeTable, Deserializer};
use url::Url;

use self::variables::{Environment, Substitution};
use crate::exit::Failure;

/// The whole config file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    pub(crate) redis: Option<RedisUrl>,
    pub(crate) namespace: Namespace,
    #[serde(deserialize_with = "read_urls")]
    pub(crate) notify: Vec<Url>,
    pub(crate) node: NodeConfig,
    pub(crate) collector: CollectorConfig,
    pub(crate) datasets: Datasets,
    pub(crate) streams: Streams,
    pub(crate) migrations: Migrations,
    /// The streams that `stream` and `up` run. They lack the routes that belong to migrations.
    #[serde(skip)]
    pub(crate) runnable_streams: Streams,
    /// The file that this was read from, or `None` if no file was given.
    #[serde(skip)]
    pub(crate) file: Option<ConfigFile>,
}

/// The `[collector]` section.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CollectorConfig {
    /// The address of the probe server.
    pub(crate) listen: Option<SocketAddr>,
}

/// The path of a config file, and its text when it was read.
pub(crate) struct ConfigFile {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
}

/// A mistake in the config file.
#[derive(Debug)]
struct ConfigError {
    /// The bytes of the file that are wrong, if they are known.
    span: Option<Range<usize>>,
    message: String,
}

impl ConfigError {
    /// Returns the number of the line of `text` on which the mistake starts.
    fn line_in(&self, text: &str) -> Option<usize> {
        let start = self.span.as_ref()?.start;
        Some(text[..start].matches('\n').count() + 1)
    }
}

impl Config {
    /// Reads, parses and checks the file at `path`.
    pub(crate) fn load(path: &Path) -> Result<Self, Failure> {
        let text = std::fs::read_to_string(path)
            .map_err(|error| Failure::input(error).context(path.display()))?;
        Self::from_text(path, &text)
    }

    /// Parses and checks `text`, which was read from `path`.
    pub(crate) fn from_text(path: &Path, text: &str) -> Result<Self, Failure> {
        let mut config = Self::parse(text, &|name| std::env::var(name).ok()).map_err(|error| {
            // Only the line's number is shown, because the line itself may contain a password.
            let location = match error.line_in(text) {
                Some(line) => format!("{}, line {line}", path.display()),
                None => path.display().to_string(),
            };
            Failure::input(error.message).context(location)
        })?;
        let file_error = |cause: String| Failure::input(cause).context(path.display());
        config.load_files(path).map_err(file_error)?;
        config.node.check_readers().map_err(file_error)?;
        config.check_mirror_keys().map_err(file_error)?;
        config.check_one_writer_per_target().map_err(file_error)?;
        config.runnable_streams = config.streams_without_migration_routes().map_err(file_error)?;
        config.file = Some(ConfigFile { path: path.into(), text: text.into() });
        Ok(config)
    }

    /// Returns whether both configs agree on the settings that are read only at startup.
    pub(crate) fn has_same_startup_settings(&self, other: &Self) -> bool {
        self.redis == other.redis
            && self.namespace == other.namespace
            && self.notify == other.notify
            && self.node == other.node
            && self.collector == other.collector
    }

    /// Returns the datasets that are targets of routes.
    pub(crate) fn streamed_datasets(&self) -> impl Iterator<Item = &DatasetName> {
        self.streams.values().flat_map(|stream| stream.datasets())
    }

    fn parse(text: &str, environment: &Environment) -> Result<Self, ConfigError> {
        let mut table = DeTable::parse(text)
            .map_err(|error| ConfigError { span: error.span(), message: error.message().into() })?;
        let mut substitution = Substitution::new(environment);
        for (_, value) in table.get_mut().iter_mut() {
            substitution.apply(value)?;
        }
        Self::deserialize(Deserializer::from(table)).map_err(|error| ConfigError {
            span: error.span(),
            message: substitution.hide_secrets(error.message()),
        })
    }

    /// Makes relative paths start at the folder of the config file at `path`, and reads the schemas
    /// that the guards name.
    fn load_files(&mut self, path: &Path) -> Result<(), String> {
        let folder = path.parent().unwrap_or(Path::new(""));
        if let Some(url) = self.redis.take() {
            self.redis = Some(url.relative_to(folder));
        }
        let NodeConfig { cache_dir, ca, tls_cert, tls_key, .. } = &mut self.node;
        for relative in [cache_dir, ca, tls_cert, tls_key].into_iter().flatten() {
            *relative = folder.join(&relative);
        }
        for (name, dataset) in &mut self.datasets {
            dataset.load_files(path).map_err(|cause| format!("[datasets.{name}]: {cause}"))?;
        }
        for stream in self.streams.values_mut() {
            stream.resolve_paths(folder);
            stream.load_schemas(folder)?;
        }
        Ok(())
    }

    /// Checks that nothing else uses a mirror's Redis key, because the mirror overwrites that key.
    fn check_mirror_keys(&self) -> Result<(), String> {
        let reserved_prefix = format!("{}:", self.namespace);
        let mut used_keys = Vec::new();
        for (name, dataset) in &self.datasets {
            let Some(settings) = &dataset.policy.settings else { continue };
            let Some(mirror) = &settings.mirror else { continue };
            let key = mirror.key();
            if key.is_empty() || key.starts_with(&reserved_prefix) || used_keys.contains(&key) {
                return Err(format!(
                    "the mirror of {name} needs a key of its own, \
                     not starting with {reserved_prefix:?}"
                ));
            }
            used_keys.push(key);
        }
        Ok(())
    }

    /// Checks that no two routes share a target, and that no dataset has two publishers.
    fn check_one_writer_per_target(&self) -> Result<(), String> {
        check_shared_targets(&self.streams)?;
        let mut published: BTreeSet<_> = self.datasets.keys().collect();
        for name in self.streamed_datasets() {
            if !published.insert(name) {
                return Err(format!(
                    "the dataset {name} is a route's target, so nothing else may publish it"
                ));
            }
        }
        Ok(())
    }

    /// Returns the streams without the routes of migrations. Fails if a route is unsuitable for its
    /// migration.
    fn streams_without_migration_routes(&self) -> Result<Streams, String> {
        let mut streams = self.streams.clone();
        for (name, migration) in &self.migrations {
            migration.take_route(name, &mut streams).map_err(|error| error.to_string())?;
        }
        Ok(streams)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `text` in an environment whose only variable is `SET`.
    fn parse(text: &str) -> Result<Config, ConfigError> {
        Config::parse(text, &|name| (name == "SET").then(|| "hunter2".into()))
    }

    #[test]
    fn environment_variables_are_substituted_in_strings() {
        let config = parse("[node]\nname = 'a-${SET}-$${SET}-$x'\ndataset = ['${SET}']").unwrap();
        assert_eq!(config.node.name.as_deref(), Some("a-hunter2-${SET}-$x"));
        assert!(config.node.datasets.contains("hunter2"));
    }

    #[test]
    fn an_error_gives_its_line_number_and_shows_no_secret() {
        let dataset = "[datasets.a]\nkey = 'id'\n";
        for (text, line, expected) in [
            ("\nreddis = 'x'".into(), 2, "unknown field `reddis`"),
            ("\n\nredis = '${UNSET}'".into(), 3, "UNSET is not set"),
            ("redis = 'http://:hunter2@a'".into(), 1, "invalid Redis URL"),
            ("notify = ['a:hunter2@b']".into(), 1, "starts with http://"),
            ("[node]\npeer = 'localhost:1'".into(), 2, "starts with http://"),
            ("[node]\npoll = '${SET}'".into(), 2, "is not a time"),
            ("[node.readers]\nshop = 'hunter2'".into(), 1, "a reader is a table"),
            ("[datasets.'a/b']".into(), 1, "not a valid name"),
            (format!("{dataset}source = {{ file = 'a', fromat = 'csv' }}"), 3, "`fromat`"),
            (format!("{dataset}source = 'mysql://a:hunter2@b'"), 3, "expected a table"),
            (
                format!("{dataset}source = {{ sql = 'mysql://a:hunter2/@b', query = '' }}"),
                3,
                "no valid URL",
            ),
            (format!("{dataset}source = {{ file = 'a', query = 'b' }}"), 3, "`query` does not go"),
            (
                format!("{dataset}source = {{ http = 'http://a', headers.b = \"hunter2\\n.\" }}"),
                3,
                "header",
            ),
            (format!("{dataset}source.file = 'a.json'\ntypes.b = 'number'"), 1, "no effect"),
            (format!("{dataset}source.file = 'a'\nguard.max_shrink = '20'"), 4, "like \"20%\""),
            (format!("{dataset}source.file = 'a'\nevery = '0s'"), 4, "is not a time"),
            (format!("{dataset}source.file = 'a'\nlimits.key = '1MiB'"), 4, "at most 65535"),
        ] {
            let error = parse(&text).err().unwrap();
            let message = &error.message;
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
            assert_eq!(error.line_in(&text), Some(line), "{message}");
        }
    }
}
