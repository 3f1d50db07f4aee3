//! A plain copy of a dataset. It is built under another name and renamed, so it is never half there.

use futures_util::{StreamExt, TryStreamExt, stream};
use redis::{Script, cmd};

use super::client::RedisClient;
use crate::{
    Error, LoadedVersion, Result,
    format::{Entry, Mirror},
};

/// A batch ends at this many records or bytes, so that no script holds Redis up for long.
const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: usize = 1 << 20;
const BATCHES_IN_FLIGHT: usize = 4;

pub(super) async fn write(
    link: &RedisClient,
    mirror: &Mirror,
    content: &LoadedVersion,
) -> Result<()> {
    let (key, version, table) = (mirror.key(), content.id().version.0, content.table());
    let is_hash = matches!(mirror, Mirror::Hash(_));
    let (kind, count) = if is_hash { ("hash", "HLEN") } else { ("zset", "ZCARD") };
    let marker = format!("{}:snapsync", same_slot(key));
    let draft = format!("{marker}:{:016x}", fastrand::u64(..));
    let script = Script::new(include_str!("mirror.lua"));
    let call = |operation: &str| {
        let mut call = script.prepare_invoke();
        call.key(key).key(&marker).key(&draft).arg((
            operation,
            kind,
            count,
            version,
            table.records(),
        ));
        call
    };
    if link.invoke(&call("is-current")).await? {
        return Ok(());
    }

    let mut entries = table.entries_after(None).peekable();
    let batches = std::iter::from_fn(|| {
        entries.peek()?;
        let (mut add, mut bytes) = (call("add"), 0);
        for entry @ Entry { key, .. } in entries.by_ref().take(BATCH_RECORDS) {
            let value = entry.value();
            bytes += value.len();
            if is_hash { add.arg(key) } else { add.arg(version) }.arg(value);
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        Some(async move { link.invoke::<()>(&add).await })
    });
    let added = stream::iter(batches).buffered(BATCHES_IN_FLIGHT).boxed().try_collect::<()>().await;
    if let Err(error) = added {
        let _expires_anyway = link.query::<()>(cmd("UNLINK").arg(&draft)).await;
        return Err(error);
    }
    let swapped: bool = link.invoke(&call("swap")).await?;
    swapped.then_some(()).ok_or_else(|| Error::corrupt("a part of the new mirror vanished"))
}

/// A prefix for keys that a Cluster keeps in the slot of `key`.
fn same_slot(key: &str) -> String {
    if key.contains('{') { key.into() } else { format!("{{{key}}}") }
}
