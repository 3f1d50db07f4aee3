//! Writes a mirror, which is a plain copy of a dataset in one Redis key.
//!
//! The records are written to a draft key that is then renamed, so readers never see half a copy.

use futures_util::{StreamExt, TryStreamExt, stream};
use redis::{Script, cmd};

use super::{client::RedisClient, url::RedisUrl};
use crate::{Error, LoadedVersion, Result, format::Mirror};

/// A batch ends at this many records, so that no script blocks Redis for long.
const MAX_BATCH_RECORDS: usize = 1000;
/// A batch also ends once its values have reached this size.
const MAX_BATCH_BYTES: usize = 1 << 20;
const MAX_BATCHES_IN_FLIGHT: usize = 4;

/// Makes `mirror` contain `loaded`, unless it already contains that version or a later one.
pub(super) async fn write(
    client: &RedisClient,
    mirror: &Mirror,
    loaded: &LoadedVersion,
) -> Result<()> {
    let version = loaded.id().version.0;
    let table = loaded.table();
    let key_type = match mirror {
        Mirror::Hash(_) => "hash",
        Mirror::Zset(_) => "zset",
    };
    let marker_key = marker_key(&client.url, mirror.key());
    let draft_key = format!("{marker_key}:{:016x}", fastrand::u64(..));
    let script = Script::new(include_str!("mirror.lua"));
    let prepare = |operation: &str| {
        let mut call = script.prepare_invoke();
        call.key(mirror.key()).key(&marker_key).key(&draft_key);
        call.arg((operation, key_type, version, table.records()));
        call
    };
    let is_current: bool = client.invoke(&prepare("is-current")).await?;
    if is_current {
        return Ok(());
    }

    let mut entries = table.entries_after(None).peekable();
    let batches = std::iter::from_fn(|| {
        entries.peek()?;
        let mut call = prepare("add");
        let mut batch_bytes = 0;
        for entry in entries.by_ref().take(MAX_BATCH_RECORDS) {
            let value = entry.value();
            batch_bytes += value.len();
            match mirror {
                Mirror::Hash(_) => call.arg(entry.key).arg(value),
                Mirror::Zset(_) => call.arg(version).arg(value),
            };
            if batch_bytes >= MAX_BATCH_BYTES {
                break;
            }
        }
        Some(async move { client.invoke::<()>(&call).await })
    });
    let results = stream::iter(batches).buffered(MAX_BATCHES_IN_FLIGHT).boxed();
    if let Err(error) = results.try_collect::<()>().await {
        // If this fails too, the draft expires by itself.
        let _ = client.query::<()>(cmd("UNLINK").arg(&draft_key)).await;
        return Err(error);
    }

    let is_swapped: bool = client.invoke(&prepare("swap")).await?;
    if !is_swapped {
        return Err(Error::corrupt("a part of the new mirror vanished"));
    }
    Ok(())
}

/// Returns the name of the key that has the mirror's version. A Cluster keeps it beside `key`.
fn marker_key(url: &RedisUrl, key: &str) -> String {
    let prefix = if key.contains('{') { key.into() } else { format!("{{{key}}}") };
    url.key_beside(key, format!("{prefix}:snapsync"))
}
