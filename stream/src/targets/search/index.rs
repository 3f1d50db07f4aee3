//! What the server says about an index, and the marker in the `_meta` of its mapping.
//!
//! A user who may only read and write documents can still run a route. The index then has no
//! marker, and only its name identifies it.

use std::{collections::BTreeMap, fmt, sync::Arc};

use async_trait::async_trait;
use reqwest::Method;
use serde_json::{Value, json};

use super::api::{Rejection, SearchApi};
use crate::{
    error::Result,
    targets::ownership::{Claim, ClaimResult, Marker, MarkerState},
};

/// The field of `_meta` that has the marker. A slot's name is added to it.
const MARKER_FIELD: &str = "snapsync";

/// What the name in the config stands for.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Resolution {
    Missing,
    /// The name of an index, which is never an alias.
    Index(String),
    /// The server does not tell.
    Unknown,
}

/// An index as it was at one moment.
pub(super) struct Index {
    api: Arc<SearchApi>,
    pub(super) resolution: Resolution,
    name: String,
    /// The route's slot in the marker.
    slot: String,
    /// The mapping, or null if the user may not read it.
    mapping: Value,
    /// The settings below `index`, or null if the user may not read them.
    settings: Value,
}

impl Index {
    /// Reads the mapping and the settings. Returns `None` if the index is missing.
    pub(super) async fn read(
        api: &Arc<SearchApi>,
        resolution: Resolution,
        slot: String,
    ) -> Result<Option<Self>> {
        let name = match &resolution {
            Resolution::Missing => return Ok(None),
            Resolution::Index(name) => name.clone(),
            Resolution::Unknown => api.index.clone(),
        };
        let get = |part: &str| {
            let request = api.request(Method::GET, &[&name, part], None);
            api.send::<Value>(request, Rejection::is_unsupported)
        };
        let (mappings, settings) = tokio::try_join!(get("_mapping"), get("_settings"))?;
        let mapping = mappings.unwrap_or_default()[&name]["mappings"].clone();
        let settings = settings.unwrap_or_default()[&name]["settings"]["index"].clone();
        Ok(Some(Self { api: api.clone(), resolution, name, slot, mapping, settings }))
    }

    /// Returns a text that changes when the index is created again or restored from a snapshot.
    pub(super) fn instance(&self) -> String {
        let uuid = self.settings["uuid"].as_str().unwrap_or("");
        let history_uuid = self.settings["history"]["uuid"].as_str().unwrap_or("");
        format!("{} {uuid} {history_uuid}", self.name)
    }

    /// Returns true if reading a document and writing it back is known to change nothing.
    pub(super) fn stores_documents_unchanged(&self) -> bool {
        stores_documents_unchanged(&self.mapping, &self.settings)
    }

    /// Fails if a write that was meant for this index went to `written_index`, because the alias
    /// moved at that moment. If that index has an owner, the owner is made to resync.
    pub(super) async fn check_received_write(&self, written_index: String) -> Result<()> {
        if self.resolution == Resolution::Unknown || written_index == self.name {
            return Ok(());
        }
        let resolution = Resolution::Index(written_index);
        if let Some(other) = Self::read(&self.api, resolution, self.slot.clone()).await?
            && let Some(claim) = Claim::decode(other.claims().get(&self.slot).map(String::as_str))
        {
            other.replace_claim(None, &claim.into_damaged().encode(), &[]).await?;
        }
        Err(self.api.unavailable("the alias moved during a write"))
    }

    /// Returns true if some route has written to the index.
    pub(super) fn has_marker(&self) -> bool {
        !self.claims().is_empty()
    }

    /// Returns the claims by slot.
    ///
    /// A mapping is often copied to a new index, so a claim counts only in the index that it names.
    fn claims(&self) -> BTreeMap<String, String> {
        let to_claim = |(field, marker): (&String, &Value)| {
            let claim =
                marker["claim"].as_str().filter(|_| marker["index"] == self.settings["uuid"])?;
            Some((field.strip_prefix(MARKER_FIELD)?.into(), claim.into()))
        };
        self.mapping["_meta"].as_object().into_iter().flatten().filter_map(to_claim).collect()
    }
}

fn stores_documents_unchanged(mapping: &Value, settings: &Value) -> bool {
    let source = &mapping["_source"];
    let has_entries = |list: &Value| list.as_array().is_some_and(|list| !list.is_empty());
    let is_set_except_to = |value: &Value, default: &str| {
        value.as_str().is_some_and(|text| !text.eq_ignore_ascii_case(default))
    };
    let is_filtered = has_entries(&source["excludes"]) || has_entries(&source["includes"]);
    let is_not_stored = source["enabled"] == false
        || is_set_except_to(&source["mode"], "stored")
        || is_set_except_to(&settings["mapping"]["source"]["mode"], "stored")
        || is_set_except_to(&settings["derived_source"]["enabled"], "false");
    let has_pipeline = is_set_except_to(&settings["default_pipeline"], "_none")
        || is_set_except_to(&settings["final_pipeline"], "_none");
    !mapping.is_null() && !is_filtered && !is_not_stored && !has_pipeline
}

#[async_trait]
impl Marker for Index {
    /// The marker counts no writes, because each change to a mapping involves the whole cluster.
    async fn read(&self) -> Result<MarkerState> {
        let mut other_claims = self.claims();
        Ok(MarkerState { claim: other_claims.remove(&self.slot), writes: 0, other_claims })
    }

    /// A mapping has no conditional update. Of two claims at the same moment the later one stays,
    /// and the other route stops at its next heartbeat.
    async fn replace_claim(
        &self,
        _: Option<&str>,
        new: &str,
        obsolete_slots: &[String],
    ) -> Result<ClaimResult> {
        if self.mapping.is_null() {
            return Ok(ClaimResult::Forbidden("the user may not read the mapping".into()));
        }
        // The request replaces all of `_meta`, so it repeats the user's own fields.
        let mut meta = self.mapping["_meta"].as_object().cloned().unwrap_or_default();
        for slot in obsolete_slots {
            meta.remove(&format!("{MARKER_FIELD}{slot}"));
        }
        let marker = json!({ "index": self.settings["uuid"], "claim": new });
        meta.insert(format!("{MARKER_FIELD}{}", self.slot), marker);
        let request = self.api.request(Method::PUT, &[&self.name, "_mapping"], None);
        match self.api.try_send::<Value>(request.json(&json!({ "_meta": meta }))).await? {
            Ok(_) => Ok(ClaimResult::Stored),
            Err(rejection) if rejection.is_unsupported() => {
                Ok(ClaimResult::Forbidden(format!("the mapping cannot be changed: {rejection}")))
            }
            Err(rejection) => Err(self.api.rejected(&rejection)),
        }
    }

    fn how_to_release(&self, slot: &str) -> String {
        format!("send PUT /{}/_mapping with a `_meta` that lacks `{MARKER_FIELD}{slot}`", self.name)
    }

    /// Each route that shares the index writes all of `_meta`, as it was a moment before.
    fn can_lose_claim(&self) -> bool {
        !self.slot.is_empty()
    }
}

impl fmt::Display for Index {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the index {}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_cannot_be_written_back_if_the_index_filters_or_changes_its_source() {
        let plain = json!({});
        assert!(stores_documents_unchanged(&plain, &json!({ "default_pipeline": "_none" })));
        assert!(stores_documents_unchanged(&json!({ "_source": { "excludes": [] } }), &plain));
        for source in [
            json!({ "excludes": ["a"] }),
            json!({ "includes": ["a"] }),
            json!({ "enabled": false }),
            json!({ "mode": "synthetic" }),
        ] {
            assert!(!stores_documents_unchanged(&json!({ "_source": source }), &plain));
        }
        assert!(!stores_documents_unchanged(&plain, &json!({ "final_pipeline": "p" })));
        assert!(!stores_documents_unchanged(&Value::Null, &Value::Null));
    }
}
