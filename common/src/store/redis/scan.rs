//! Lists keys with `SCAN`, on every master of a Cluster.

use futures_util::{Stream, TryStreamExt, stream};

use super::{client::RedisClient, connect::Connection, url::Address};
use crate::Result;

/// The `COUNT` argument of `SCAN`.
const SCAN_COUNT: usize = 1000;

/// A scan in progress.
struct KeyScan {
    pattern: String,
    /// One cursor for each master that is not finished yet.
    cursors: Vec<ScanCursor>,
}

struct ScanCursor {
    master: Option<Address>,
    position: u64,
}

impl RedisClient {
    /// Returns the keys that match `pattern` on all masters, in small batches.
    pub fn scan(&self, pattern: String) -> impl Stream<Item = Result<Vec<Vec<u8>>>> + '_ {
        let scan_masters = move |masters: Vec<Option<Address>>| {
            let cursors = masters.into_iter().map(|master| ScanCursor { master, position: 0 });
            let scan = KeyScan { pattern: pattern.clone(), cursors: cursors.collect() };
            stream::try_unfold(scan, move |scan| self.continue_scan(scan))
        };
        stream::once(self.call(Connection::masters)).map_ok(scan_masters).try_flatten()
    }

    /// Returns the next batch of keys and the rest of the scan, or `None` if the scan is finished.
    async fn continue_scan(&self, mut scan: KeyScan) -> Result<Option<(Vec<Vec<u8>>, KeyScan)>> {
        let Some(ScanCursor { master, position }) = scan.cursors.pop() else { return Ok(None) };
        let mut command = redis::cmd("SCAN");
        command.arg((position, "MATCH", &scan.pattern, "COUNT", SCAN_COUNT));
        let (position, keys) =
            self.call(|connection| connection.query_at(master.clone(), command.clone())).await?;
        if position != 0 {
            scan.cursors.push(ScanCursor { master, position });
        }
        Ok(Some((keys, scan)))
    }
}
