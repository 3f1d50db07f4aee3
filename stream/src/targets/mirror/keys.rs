//! Keeps each row of a mirror under a Redis key of its own.

use std::time::Duration;

use futures_util::{StreamExt, future::try_join_all, stream::BoxStream};
use redis::cmd;

use super::marker::{KEYS_MARKER_PREFIX, MirrorMarker};
use crate::{
    config::KeyTemplate,
    error::Result,
    model::{Key, Location, Row},
    targets::{Mutation, TargetRow},
};

pub(super) struct RowKeys {
    pub(super) template: KeyTemplate,
    pub(super) ttl: Option<Duration>,
    pub(super) key_columns: Vec<String>,
    /// The prefix of snapsync's own keys, which may be in the same Redis.
    pub(super) namespace_prefix: String,
}

impl RowKeys {
    pub(super) async fn write(
        &self,
        marker: &MirrorMarker,
        mutations: &[Mutation<'_>],
    ) -> Result<()> {
        let mut entries = Vec::with_capacity(mutations.len());
        for Mutation { key, json, .. } in mutations {
            let names = self.template.render_key(key, &self.key_columns);
            // Only the row itself can say which of several names is its own.
            let own_name =
                json.as_deref().filter(|_| names.len() > 1).and_then(|json| self.name_of(json));
            for name in names {
                let is_own = own_name.as_ref().is_none_or(|own_name| *own_name == name);
                entries.push((name, json.as_deref().filter(|_| is_own).unwrap_or("")));
            }
        }
        if marker.client.is_cluster() {
            // A script can use the keys of only one slot, so here it only counts the write.
            marker.ownership.claim(marker).await?;
            marker.ownership.check_lease()?;
            try_join_all(entries.drain(..).map(|(name, json)| self.write_one(marker, name, json)))
                .await?;
        }
        let (names, values): (Vec<&str>, Vec<&str>) =
            entries.iter().map(|(name, json)| (&**name, *json)).unzip();
        marker.write(&names, (self.ttl.unwrap_or_default().as_millis() as u64, values)).await
    }

    /// Stores `json` under `name`, or deletes that key if `json` is empty.
    async fn write_one(&self, marker: &MirrorMarker, name: Location, json: &str) -> Result<()> {
        let mut command = cmd(if json.is_empty() { "UNLINK" } else { "SET" });
        command.arg(&*name);
        if !json.is_empty() {
            command.arg(json).arg(self.ttl.map(|ttl| ("PX", ttl.as_millis() as u64)));
        }
        Ok(marker.client.query(&command).await?)
    }

    pub(super) async fn get(&self, marker: &MirrorMarker, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let mut names = Vec::with_capacity(keys.len());
        for key in keys {
            let names_of_key = self.template.render_key(key, &self.key_columns);
            names.extend(names_of_key.into_iter().map(|name| (key.clone(), name)));
        }
        let found = read(marker, names).await?;
        Ok(found.into_iter().map(|(row, _)| row).collect())
    }

    pub(super) fn scan<'a>(
        &'a self,
        marker: &'a MirrorMarker,
    ) -> BoxStream<'a, Result<Vec<TargetRow>>> {
        let read_page = move |names: snapsync_common::Result<Vec<Vec<u8>>>| async move {
            let names =
                names?.into_iter().filter_map(|name| self.with_key(String::from_utf8(name).ok()?));
            let found = read(marker, names.collect()).await?;
            Ok(found
                .into_iter()
                .filter(|(row, name)| self.is_own(row, name))
                .map(|(row, _)| row)
                .collect())
        };
        marker.client.scan(self.template.scan_pattern(None)).then(read_page).boxed()
    }

    /// Pairs a name that SCAN has found with the route's key for it. Skips snapsync's own keys.
    fn with_key(&self, name: String) -> Option<(Key, Location)> {
        if name.starts_with(&self.namespace_prefix) || name.starts_with(KEYS_MARKER_PREFIX) {
            return None;
        }
        Some((self.template.parse_key(&name, &self.key_columns)?, name.into()))
    }

    /// Returns false for a key like `user:7:sessions`, which only seems to fit `user:{id}`, and for
    /// an object that belongs under another name, such as a row of the route `user:s{id}`.
    fn is_own(&self, row: &TargetRow, name: &Location) -> bool {
        let has_colon_in_value = row.key.matches(':').count() >= self.key_columns.len();
        let may_be_foreign = has_colon_in_value || row.json.starts_with('{');
        !may_be_foreign || self.name_of(&row.json).as_ref() == Some(name)
    }

    fn name_of(&self, json: &str) -> Option<Location> {
        self.template.render(&Row::parse(json).ok()?).ok()?
    }
}

/// Returns those of `names` that are strings in Redis, each as a row with the given key.
async fn read(
    marker: &MirrorMarker,
    names: Vec<(Key, Location)>,
) -> Result<Vec<(TargetRow, Location)>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let args: Vec<&str> = names.iter().map(|(_, name)| &**name).collect();
    let values: Vec<Option<Vec<u8>>> = marker.client.query(cmd("MGET").arg(args)).await?;
    let to_row = |((key, name), value): (_, Option<Vec<u8>>)| {
        Some((TargetRow::new(key, String::from_utf8_lossy(&value?)), name))
    };
    Ok(names.into_iter().zip(values).filter_map(to_row).collect())
}
