//! Decides under which routing a document is written, and under which its old copies are deleted.
//!
//! The routing selects a shard, and an id is unique only within its shard. A document whose routing
//! value has changed would therefore exist twice, unless the old one is deleted.

use foldhash::HashMap;

use super::api::SearchApi;
use crate::{
    error::Result,
    model::{Key, Location, Row},
    targets::{Mutation, ScanContent},
};

/// A document's routing value. With `None`, its id selects the shard.
pub(super) type Routing = Option<Location>;

/// All that a bulk request does for one key.
pub(super) struct DocumentWrite<'a> {
    pub(super) key: &'a Key,
    /// The routings under which the key is deleted first.
    pub(super) deletes: Vec<Routing>,
    pub(super) document: Option<(Routing, &'a str)>,
}

impl SearchApi {
    /// Returns the routing value of a row of the route's first table, or of a document.
    pub(super) fn routing_of_row(&self, row: &Row) -> Result<Routing, String> {
        let Some(field) = &self.routing else { return Ok(None) };
        match row.text(field)? {
            Some(value) if !value.is_empty() => Ok(Some(value.into())),
            _ => Err(format!("the routing column {field:?} is NULL or empty")),
        }
    }

    pub(super) fn routing_of(&self, json: &str) -> Result<Routing, String> {
        match self.routing {
            Some(_) => self.routing_of_row(&Row::parse(json)?),
            None => Ok(None),
        }
    }

    /// Plans the writes for `mutations`, whose documents must all have a routing value.
    pub(super) async fn plan_writes<'a>(
        &self,
        mutations: &'a [Mutation<'a>],
    ) -> Result<Vec<DocumentWrite<'a>>> {
        let mut found_routings = self.find_routings(mutations).await?;
        let mut writes = Vec::with_capacity(mutations.len());
        for Mutation { key, json, old_locations } in mutations {
            let document =
                json.as_deref().map(|json| (self.routing_of(json).unwrap_or_default(), json));
            let mut deletes = match old_locations {
                _ if self.routing.is_none() => vec![None],
                Some(locations) => locations.iter().cloned().map(Some).collect(),
                None => found_routings.remove(&***key).unwrap_or_default(),
            };
            deletes.retain(|old| document.as_ref().is_none_or(|(new, _)| new != old));
            if document.is_some() || !deletes.is_empty() {
                writes.push(DocumentWrite { key, deletes, document });
            }
        }
        Ok(writes)
    }

    /// Asks the index for the routings of those keys whose earlier changes may have been missed.
    async fn find_routings(
        &self,
        mutations: &[Mutation<'_>],
    ) -> Result<HashMap<String, Vec<Routing>>> {
        let mut routings = HashMap::<_, Vec<_>>::default();
        if self.routing.is_some() {
            let unknown = mutations.iter().filter(|mutation| mutation.old_locations.is_none());
            let keys: Vec<_> = unknown.map(|mutation| mutation.key.clone()).collect();
            for hit in self.search_by_id(&keys, ScanContent::Keys).await? {
                routings.entry(hit.id).or_default().push(hit.routing.map(Location::from));
            }
        }
        Ok(routings)
    }
}
