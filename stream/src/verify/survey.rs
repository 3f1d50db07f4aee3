//! Reads each side once, in its own order, and finds the keys whose hashes disagree.
//!
//! The hashes go to temporary files, by a hash of the key. Only one such part is in memory at a
//! time, and it does not matter how either side sorts or folds its keys.

use std::{
    fs::File,
    io::{
        BufWriter, Read, Seek, Write, {self},
    },
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use foldhash::HashMap;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use snapsync_common::runtime::offload;
use xxhash_rust::xxh3::xxh3_64;

use super::Inquiry;
use crate::{
    Error,
    error::Result,
    origin::{Kind, Selection, Table, quote},
    row::{Key, Row},
    targets::Held,
};

const PARTS: usize = 128;
/// How many suspects are looked at together.
const BATCH: usize = 1000;

#[derive(Clone, Copy)]
enum Side {
    Source = 0,
    Target = 1,
}

/// For each row: its side, the hash of its JSON, and its key.
struct Tally(Vec<BufWriter<File>>);

impl Tally {
    fn new() -> io::Result<Self> {
        (0..PARTS)
            .map(|_| tempfile::tempfile().map(BufWriter::new))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    fn add(&mut self, side: Side, Held { key, json, is_misplaced }: &Held) -> io::Result<()> {
        let hash = xxh3_64(json.as_bytes()) ^ u64::from(*is_misplaced);
        let part = &mut self.0[xxh3_64(key.as_bytes()) as usize % PARTS];
        let head = (side as u128) << 96 | (key.len() as u128) << 64 | u128::from(hash);
        part.write_all(&head.to_le_bytes()).and_then(|()| part.write_all(key.as_bytes()))
    }
}

/// The keys of one part that do not have the same one hash on both sides.
fn disagreements(part: BufWriter<File>) -> io::Result<Vec<Key>> {
    let (mut file, mut bytes) = (part.into_inner()?, Vec::new());
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let (mut rest, mut sums) = (&bytes[..], HashMap::<&[u8], [u64; 2]>::default());
    while let Some((head, tail)) = rest.split_first_chunk() {
        let head = u128::from_le_bytes(*head);
        let (key, tail) = tail.split_at((head >> 64) as u32 as usize);
        let sum = &mut sums.entry(key).or_default()[(head >> 96) as usize];
        (*sum, rest) = (sum.wrapping_add(head as u64), tail);
    }
    Ok(sums
        .into_iter()
        .filter(|(_, [source, target])| source != target)
        .map(|(key, _)| String::from_utf8_lossy(key).into())
        .collect())
}

fn no_room(error: io::Error) -> Error {
    Error::Unavailable(format!(
        "cannot use temporary files in {}: {error}",
        std::env::temp_dir().display()
    ))
}

impl Inquiry {
    /// Batches of keys that may differ.
    pub(crate) async fn suspects(&self) -> Result<BoxStream<'_, Result<Vec<Key>>>> {
        if let Some(since) = self.comparison.since {
            return Ok(self.recent(since).boxed());
        }
        let tally = Mutex::new(Tally::new().map_err(no_room)?);
        let read = async |side, mut chunks: BoxStream<'_, Result<Vec<Held>>>| {
            let pace = Mutex::default();
            while let Some(rows) = chunks.try_next().await? {
                rows.iter().try_for_each(|row| tally.lock().add(side, row)).map_err(no_room)?;
                self.pace(rows.len(), &pace).await;
            }
            Ok::<_, Error>(())
        };
        let (source, target) = (
            read(Side::Source, self.documents().boxed()).boxed(),
            read(Side::Target, self.target.scan(true)).boxed(),
        );
        tokio::try_join!(source, target)?;
        let parts = stream::iter(tally.into_inner().0)
            .then(|part| offload(usize::MAX, || disagreements(part)));
        let keys = parts.map_err(no_room).map_ok(|keys| stream::iter(keys).map(Ok)).try_flatten();
        Ok(keys.try_chunks(BATCH).map_err(|failed| failed.1).boxed())
    }

    /// All that the target should hold.
    fn documents(&self) -> impl Stream<Item = Result<Vec<Held>>> + Send {
        let route = &self.fetcher.route;
        let columns = if route.fetch.is_some() { route.key().to_vec() } else { Vec::new() };
        let complete = move |rows: Vec<Row>| async move {
            self.checked.fetch_add(rows.len() as u64, Relaxed);
            let held = |key, json| Held { key, json, is_misplaced: false };
            if route.fetch.is_none() {
                return Ok(rows
                    .into_iter()
                    .filter_map(|row| Some(held(row.key(route.key()).ok()??, row.into_json())))
                    .collect());
            }
            let documents = self.fetcher.fetch(&self.keys_of(&rows)).await?;
            Ok(documents.into_iter().filter_map(|(key, json)| Some(held(key, json?))).collect())
        };
        self.fetcher
            .scan(move |_| Ok(Selection { columns: columns.clone(), filter: None }))
            .map_ok(complete)
            .try_buffered(2)
    }

    /// The keys of the rows that have changed within `time`.
    fn recent(&self, time: Duration) -> impl Stream<Item = Result<Vec<Key>>> + Send {
        let route = &self.fetcher.route;
        let select = move |table: &Table| {
            let name = route.verify.time_column.as_ref();
            let column = table.column(name.ok_or(Error::Setup(
                "`--since` needs `verify.time_column` in the route".into(),
            ))?)?;
            let (name, seconds) = (quote(&column.name), time.as_secs().max(1));
            let condition = match column.kind {
                Kind::Timestamp => format!("{name} >= NOW() - INTERVAL {seconds} SECOND"),
                // It has no zone, and applications mostly fill it in that of the server.
                Kind::DateTime => format!(
                    "{name} >= CONVERT_TZ(NOW(), '+00:00', @@GLOBAL.time_zone) - INTERVAL {seconds} SECOND"
                ),
                _ => {
                    return Err(Error::Setup(format!(
                        "`time_column` {:?} is no TIMESTAMP or DATETIME",
                        column.name
                    )));
                }
            };
            Ok(Selection { columns: route.key().to_vec(), filter: Some((condition, Vec::new())) })
        };
        let pace = std::sync::Arc::new(Mutex::default());
        self.fetcher.scan(select).and_then(move |rows| {
            let pace = pace.clone();
            async move {
                self.checked.fetch_add(rows.len() as u64, Relaxed);
                self.pace(rows.len(), &pace).await;
                Ok(self.keys_of(&rows))
            }
        })
    }

    fn keys_of(&self, rows: &[Row]) -> Vec<Key> {
        rows.iter().filter_map(|row| row.key(self.fetcher.route.key()).ok()?).collect()
    }
}
