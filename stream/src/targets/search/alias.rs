//! Reads which index an alias points to, and moves it to another one.

use std::{collections::BTreeMap, sync::Arc};

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    api::{SearchApi, is_not_found},
    index::{Index, Resolution},
};
use crate::{Error, config::SearchConfig, error::Result};

/// The alias that a route writes to.
pub(crate) struct Alias {
    config: SearchConfig,
    api: SearchApi,
}

/// What the response to `_alias` has for one index.
#[derive(Deserialize)]
struct AliasesOfIndex {
    /// The settings of each alias, such as its filter.
    aliases: BTreeMap<String, Map<String, Value>>,
}

impl Alias {
    pub(crate) fn new(config: &SearchConfig) -> Result<Self> {
        Ok(Self { config: config.clone(), api: SearchApi::new(config.clone())? })
    }

    /// Returns the one index that the alias points to.
    pub(crate) async fn current_index(&self) -> Result<String> {
        Ok(self.read().await?.0)
    }

    /// Returns the index and the alias's settings. Fails if a reindex cannot move the alias.
    async fn read(&self) -> Result<(String, Map<String, Value>)> {
        let name = &self.config.index;
        let request = self.api.request(Method::GET, &["_alias", name], None);
        let indexes: Option<BTreeMap<String, AliasesOfIndex>> =
            self.api.send(request, is_not_found).await?;
        let mut indexes = indexes.unwrap_or_default();
        let Some((index, mut found)) = indexes.pop_first().filter(|_| indexes.is_empty()) else {
            return Err(Error::Setup(format!(
                "{name} is no alias for one index: create one, and name it in the route's `index`"
            )));
        };
        let settings = found.aliases.remove(name).unwrap_or_default();
        if settings.contains_key("index_routing") {
            return Err(Error::Setup(format!(
                "the alias {name} has a fixed routing, which writes to a new index would lack"
            )));
        }
        Ok((index, settings))
    }

    /// Fails unless `index` exists and is no alias, and a fill would delete nobody's documents.
    pub(crate) async fn require_index(&self, index: &str) -> Result<()> {
        let api = Arc::new(self.api_for(index)?);
        let resolution = api.resolve().await?;
        if resolution != Resolution::Index(index.into()) {
            return Err(Error::Setup(format!(
                "there is no index {index}: create it with its mapping"
            )));
        }
        let found = Index::read(&api, resolution, String::new()).await?;
        if found.is_some_and(|found| found.has_marker()) {
            return Ok(());
        }
        api.refresh(|_| false).await?;
        let request = api.request(Method::GET, &[index, "_count"], None);
        let reply: Option<Value> = api.send(request, |_| false).await?;
        if reply.is_some_and(|reply| reply["count"] == 0) {
            return Ok(());
        }
        Err(Error::Setup(format!(
            "{index} has documents that no route has written, and a reindex would delete them: \
             name an empty index"
        )))
    }

    /// Points the alias to `index` in one step, and keeps its settings.
    pub(crate) async fn move_to(&self, index: &str) -> Result<()> {
        // Readers must find the newest documents as soon as they get to the index.
        self.api_for(index)?.refresh(|_| false).await?;
        let (old_index, mut add) = self.read().await?;
        let name = &self.config.index;
        add.extend([("index".into(), index.into()), ("alias".into(), name.as_str().into())]);
        let actions = json!([{ "remove": { "index": old_index, "alias": name } }, { "add": add }]);
        let request = self.api.request(Method::POST, &["_aliases"], None);
        self.api.send::<Value>(request.json(&json!({ "actions": actions })), |_| false).await?;
        Ok(())
    }

    fn api_for(&self, index: &str) -> Result<SearchApi> {
        SearchApi::new(SearchConfig { pinned_index: Some(index.into()), ..self.config.clone() })
    }
}
