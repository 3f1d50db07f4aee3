//! Keeps the rows of a mirror as the fields of one hash.

use futures_util::{StreamExt, stream, stream::BoxStream};
use redis::cmd;

use super::marker::MirrorMarker;
use crate::{
    error::Result,
    model::Key,
    targets::{Mutation, TargetRow},
};

/// The COUNT of each HSCAN. It is small, because Redis serves no other client during the call.
const SCAN_PAGE_FIELDS: usize = 250;

/// The reply to HSCAN: the next cursor, and pairs of a field and its value.
type ScanReply = (u64, Vec<(Vec<u8>, Vec<u8>)>);

pub(super) struct RowHash(pub(super) String);

impl RowHash {
    pub(super) async fn write(
        &self,
        marker: &MirrorMarker,
        mutations: &[Mutation<'_>],
    ) -> Result<()> {
        let mut fields = Vec::with_capacity(mutations.len());
        for mutation in mutations {
            fields.push((&**mutation.key, mutation.json.as_deref().unwrap_or("")));
        }
        marker.write(&[], fields).await
    }

    pub(super) async fn get(&self, marker: &MirrorMarker, keys: &[Key]) -> Result<Vec<TargetRow>> {
        let fields: Vec<&str> = keys.iter().map(|key| &**key).collect();
        let values: Vec<Option<Vec<u8>>> =
            marker.client.query(cmd("HMGET").arg(&self.0).arg(fields)).await?;
        let mut rows = Vec::new();
        for (key, value) in keys.iter().zip(values) {
            if let Some(json) = value {
                rows.push(TargetRow::new(key.clone(), String::from_utf8_lossy(&json)));
            }
        }
        Ok(rows)
    }

    pub(super) fn scan<'a>(
        &'a self,
        marker: &'a MirrorMarker,
    ) -> BoxStream<'a, Result<Vec<TargetRow>>> {
        // The cursor is `None` after the last page.
        let read_page = move |cursor: Option<u64>| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let mut hscan = cmd("HSCAN");
            hscan.arg(&self.0).arg(cursor).arg("COUNT").arg(SCAN_PAGE_FIELDS);
            let (next_cursor, fields): ScanReply = marker.client.query(&hscan).await?;
            let rows = fields.iter().map(|(key, json)| {
                TargetRow::new(String::from_utf8_lossy(key), String::from_utf8_lossy(json))
            });
            let next_cursor = if next_cursor == 0 { None } else { Some(next_cursor) };
            Ok(Some((rows.collect(), next_cursor)))
        };
        stream::try_unfold(Some(0), read_page).boxed()
    }
}
