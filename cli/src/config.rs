//! The config file. Each crate defines its own section; this reads the file and joins them.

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
use snapsync_stream::{Migrations, Streams};
use toml::{
    Spanned,
    de::{DeTable, DeValue, Deserializer},
};
use url::Url;

use crate::exit::Failure;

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
    /// The streams, without the routes that migrations run.
    #[serde(skip)]
    pub(crate) running_streams: Streams,
    #[serde(skip)]
    pub(crate) file: Option<File>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CollectorConfig {
    /// Where to answer probes.
    pub(crate) listen: Option<SocketAddr>,
}

/// Where a config came from.
pub(crate) struct File {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
}

/// What is wrong, and with which bytes of the file.
type Flaw = (Option<Range<usize>>, String);

impl Config {
    pub(crate) fn load(path: &Path) -> Result<Self, Failure> {
        let text = std::fs::read_to_string(path)
            .map_err(|error| Failure::input(error).about(path.display()))?;
        Self::from_text(path, &text)
    }

    pub(crate) fn from_text(path: &Path, text: &str) -> Result<Self, Failure> {
        let refuse = |cause: String| Failure::input(format!("{}{cause}", path.display()));
        // Only the line's number is shown, because the line itself may hold a password.
        let mut config =
            Self::parse(text, &|name| std::env::var(name).ok()).map_err(|(span, cause)| {
                let line = span.map(|span| text[..span.start].matches('\n').count() + 1);
                refuse(line.map_or(format!(": {cause}"), |line| format!(", line {line}: {cause}")))
            })?;
        let folder = path.parent().unwrap_or(Path::new(""));
        config.redis = config.redis.map(|url| url.relative_to(folder));
        config.node.cache_dir = config.node.cache_dir.map(|dir| folder.join(dir));
        config.datasets.values_mut().for_each(|dataset| dataset.source.resolve_paths(folder));
        config.streams.values_mut().for_each(|stream| stream.resolve_paths(folder));
        config
            .check_mirrors()
            .and_then(|()| config.check_owners())
            .map_err(|cause| refuse(format!(": {cause}")))?;
        config.running_streams = config.streams.clone();
        for (name, migration) in &config.migrations {
            migration
                .claim(name, &mut config.running_streams)
                .map_err(|cause| refuse(format!(": {cause}")))?;
        }
        Ok(Self { file: Some(File { path: path.into(), text: text.into() }), ..config })
    }

    /// Whether the two agree in all that is read only when the process starts.
    pub(crate) fn starts_like(&self, other: &Self) -> bool {
        (&self.redis, &self.namespace, &self.notify, &self.node, &self.collector)
            == (&other.redis, &other.namespace, &other.notify, &other.node, &other.collector)
    }

    /// The datasets that routes feed.
    pub(crate) fn streamed(&self) -> impl Iterator<Item = &DatasetName> {
        self.streams.values().flat_map(|stream| stream.datasets())
    }

    fn check_owners(&self) -> Result<(), String> {
        let (mut claimed, mut claims) =
            (BTreeSet::new(), self.streams.values().flat_map(|stream| stream.claims()));
        if let Some(target) = claims.find(|target| !claimed.insert(target.clone())) {
            return Err(format!(
                "two routes have {target} as their target, and would erase each other's rows"
            ));
        }
        let mut published: BTreeSet<_> = self.datasets.keys().collect();
        let repeat = self.streamed().find(|name| !published.insert(name));
        repeat.map_or(Ok(()), |name| {
            Err(format!("the dataset {name} is a route's target, so nothing else may publish it"))
        })
    }

    /// A mirror overwrites its key, so that must belong to nothing else.
    fn check_mirrors(&self) -> Result<(), String> {
        let (mut keys, own) = (Vec::new(), format!("{}:", self.namespace));
        for (name, dataset) in &self.datasets {
            let mirror =
                dataset.policy.settings.as_ref().and_then(|settings| settings.mirror.as_ref());
            let Some(key) = mirror.map(|mirror| mirror.key()) else { continue };
            if key.is_empty() || key.starts_with(&own) || keys.contains(&key) {
                return Err(format!(
                    "the mirror of {name} needs a key of its own, not starting with {own:?}"
                ));
            }
            keys.push(key);
        }
        Ok(())
    }

    fn parse(text: &str, environment: &dyn Fn(&str) -> Option<String>) -> Result<Self, Flaw> {
        let mut table =
            DeTable::parse(text).map_err(|error| (error.span(), error.message().into()))?;
        let mut secrets = Vec::new();
        for (_, value) in table.get_mut().iter_mut() {
            expand(value, environment, &mut secrets)?;
        }
        Self::deserialize(Deserializer::from(table)).map_err(|error| {
            let hide =
                |message: String, secret: &String| message.replace(&format!("{secret:?}"), "\"…\"");
            (error.span(), secrets.iter().fold(error.message().into(), hide))
        })
    }
}

/// Replaces each `${NAME}` in the strings under `value`; `$${` stands for `${` itself.
///
/// Strings that may hold a secret are added to `secrets`, since serde quotes a value it refuses.
fn expand(
    value: &mut Spanned<DeValue<'_>>,
    environment: &dyn Fn(&str) -> Option<String>,
    secrets: &mut Vec<String>,
) -> Result<(), Flaw> {
    let span = value.span();
    match value.get_mut() {
        DeValue::Table(table) => {
            table.iter_mut().try_for_each(|(_, v)| expand(v, environment, secrets))
        }
        DeValue::Array(array) => array.iter_mut().try_for_each(|v| expand(v, environment, secrets)),
        DeValue::String(text) => {
            let expanded = substitute(text, environment).map_err(|cause| (Some(span), cause))?;
            if expanded != *text || text.contains("://") {
                secrets.push(expanded.clone());
            }
            *text = expanded.into();
            Ok(())
        }
        _ => Ok(()),
    }
}

fn substitute(
    mut text: &str,
    environment: &dyn Fn(&str) -> Option<String>,
) -> Result<String, String> {
    let mut done = String::new();
    while let Some((before, after)) = text.split_once("${") {
        done.push_str(before);
        text = if before.ends_with('$') {
            done.push('{');
            after
        } else {
            let (name, rest) = after.split_once('}').ok_or("a `${` is never closed")?;
            done += &environment(name)
                .ok_or_else(|| format!("the environment variable {name} is not set"))?;
            rest
        };
    }
    Ok(done + text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config, (usize, String)> {
        Config::parse(text, &|name| (name == "SET").then(|| "hunter2".into()))
            .map_err(|(span, cause)| (text[..span.unwrap().start].matches('\n').count() + 1, cause))
    }

    #[test]
    fn strings_read_the_environment() {
        let config = parse("[node]\nname = 'a-${SET}-$${SET}-$x'\ndataset = ['${SET}']").unwrap();
        assert_eq!(config.node.name.as_deref(), Some("a-hunter2-${SET}-$x"));
        assert!(config.node.datasets.contains("hunter2"));
    }

    #[test]
    fn a_mistake_gives_its_line_and_no_secret() {
        let dataset = "[datasets.a]\nkey = 'id'\n";
        for (text, line, expected) in [
            ("\nreddis = 'x'".into(), 2, "unknown field `reddis`"),
            ("\n\nredis = '${UNSET}'".into(), 3, "UNSET is not set"),
            ("redis = 'http://:hunter2@a'".into(), 1, "invalid Redis URL"),
            ("notify = ['a:hunter2@b']".into(), 1, "starts with http://"),
            ("[node]\npeer = 'localhost:1'".into(), 2, "starts with http://"),
            ("[node]\npoll = '${SET}'".into(), 2, "is not a time"),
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
            let (found, message) = parse(&text).err().unwrap();
            assert!(message.contains(expected) && !message.contains("hunter2"), "{message}");
            assert_eq!(found, line, "{message}");
        }
    }
}
