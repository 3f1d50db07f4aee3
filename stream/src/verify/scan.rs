//! Reads the origin and the target once each, and finds the keys whose rows have different hashes.
//!
//! The hashes are written to temporary files, which are partitioned by a hash of the key. Only one
//! partition is in memory at a time. Each side is read in its own order, so it does not matter
//! which collation it uses for its keys.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, BufWriter, Read, Seek, Write},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use futures_util::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream, TryChunksError},
};
use parking_lot::Mutex;
use snapsync_common::runtime::offload;
use tokio::time::{Instant, sleep};
use xxhash_rust::xxh3::xxh3_64;

use super::Verifier;
use crate::{
    Error,
    engine::scheduler::RateLimiter,
    error::Result,
    model::{Key, Row},
    origin::RowFilter,
    targets::{ScanContent, TargetRow},
};

const PARTITION_COUNT: usize = 128;
/// How many candidates are rechecked together.
const CANDIDATE_BATCH_SIZE: usize = 1000;
/// How many chunks of source rows have their documents fetched at the same time.
const MAX_CONCURRENT_FETCHES: usize = 2;

/// The positions of the side and of the key's length in the header of an entry.
const SIDE_SHIFT: u32 = 96;
const KEY_LEN_SHIFT: u32 = 64;

#[derive(Clone, Copy)]
enum ComparedSide {
    Origin = 0,
    Target = 1,
}

/// Temporary files that have one entry for each row of each side.
///
/// An entry is a 128-bit header, followed by the key. From its highest bits to its lowest, the
/// header has the side (32 bits), the length of the key (32 bits) and the row's hash (64 bits).
struct HashPartitions {
    files: Vec<BufWriter<File>>,
}

impl HashPartitions {
    fn new() -> io::Result<Self> {
        let mut files = Vec::with_capacity(PARTITION_COUNT);
        for _ in 0..PARTITION_COUNT {
            files.push(BufWriter::new(tempfile::tempfile()?));
        }
        Ok(Self { files })
    }

    fn add(&mut self, side: ComparedSide, row: &TargetRow) -> io::Result<()> {
        let key = row.key.as_bytes();
        // A row in the wrong shard gets another hash, so that it becomes a candidate.
        let hash = xxh3_64(row.json.as_bytes()) ^ u64::from(row.is_misplaced);
        let header =
            (side as u128) << SIDE_SHIFT | (key.len() as u128) << KEY_LEN_SHIFT | u128::from(hash);
        let file = &mut self.files[xxh3_64(key) as usize % PARTITION_COUNT];
        file.write_all(&header.to_le_bytes())?;
        file.write_all(key)
    }
}

/// Reads one partition, and returns the keys whose hashes differ between the sides.
fn keys_with_different_hashes(partition: BufWriter<File>) -> io::Result<Vec<Key>> {
    let mut file = partition.into_inner()?;
    file.rewind()?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;

    // The hashes of a key are added up for each side. The sums therefore also differ if one side
    // lacks the key, or has it twice.
    let mut hash_sums = HashMap::<&[u8], [u64; 2]>::default();
    let mut unread = bytes.as_slice();
    while let Some((header, after_header)) = unread.split_first_chunk() {
        let header = u128::from_le_bytes(*header);
        let side = (header >> SIDE_SHIFT) as usize;
        let key_len = (header >> KEY_LEN_SHIFT) as u32 as usize;
        let hash = header as u64;
        let (key, after_key) = after_header.split_at(key_len);
        let sum = &mut hash_sums.entry(key).or_default()[side];
        *sum = sum.wrapping_add(hash);
        unread = after_key;
    }

    let differing = hash_sums.into_iter().filter(|(_, [source, target])| source != target);
    Ok(differing.map(|(key, _)| String::from_utf8_lossy(key).into()).collect())
}

fn temp_file_error(error: io::Error) -> Error {
    let directory = std::env::temp_dir();
    Error::Unavailable(format!("cannot use temporary files in {}: {error}", directory.display()))
}

impl Verifier {
    /// Returns the keys that may differ, in batches.
    pub(crate) async fn candidate_keys(&self) -> Result<BoxStream<'_, Result<Vec<Key>>>> {
        if let Some(max_age) = self.options.since {
            return Ok(self.recently_changed_keys(max_age)?.boxed());
        }
        let partitions = Mutex::new(HashPartitions::new().map_err(temp_file_error)?);
        let source_rows = self.expected_rows().boxed();
        let target_rows = self.target.scan(ScanContent::Rows);
        tokio::try_join!(
            self.hash_rows(ComparedSide::Origin, source_rows, &partitions).boxed(),
            self.hash_rows(ComparedSide::Target, target_rows, &partitions).boxed(),
        )?;

        // The size `usize::MAX` makes sure that the file is never read on an async thread.
        let keys_by_partition = stream::iter(partitions.into_inner().files)
            .then(|file| offload(usize::MAX, || keys_with_different_hashes(file)))
            .map_err(temp_file_error);
        let keys = keys_by_partition.map_ok(|keys| stream::iter(keys).map(Ok)).try_flatten();
        let batches = keys.try_chunks(CANDIDATE_BATCH_SIZE);
        Ok(batches.map_err(|TryChunksError(_, error)| error).boxed())
    }

    /// Adds all rows of one side to `partitions`. Each side has its own rate limit.
    async fn hash_rows(
        &self,
        side: ComparedSide,
        mut chunks: BoxStream<'_, Result<Vec<TargetRow>>>,
        partitions: &Mutex<HashPartitions>,
    ) -> Result<()> {
        let limiter = Mutex::default();
        while let Some(rows) = chunks.try_next().await? {
            for row in &rows {
                partitions.lock().add(side, row).map_err(temp_file_error)?;
            }
            self.count_and_throttle(rows.len(), &limiter).await;
        }
        Ok(())
    }

    /// Scans the origin, and returns all the rows that the target should have.
    fn expected_rows(&self) -> impl Stream<Item = Result<Vec<TargetRow>>> + Send {
        let route = &self.fetcher.route;
        // With `fetch`, the scan needs only the keys. An empty list selects all columns.
        let columns = if route.fetch.is_some() { route.key_columns().to_vec() } else { Vec::new() };
        let chunks = self.fetcher.scan(columns, RowFilter::All);
        chunks.map_ok(|rows| self.expected_rows_for(rows)).try_buffered(MAX_CONCURRENT_FETCHES)
    }

    /// Returns what the target should have for one chunk of source rows. That is either the rows
    /// themselves or, if the route has `fetch`, their documents.
    async fn expected_rows_for(&self, rows: Vec<Row>) -> Result<Vec<TargetRow>> {
        self.checked_rows.fetch_add(rows.len() as u64, Relaxed);
        let expected = |key, json| TargetRow { key, json, is_misplaced: false };
        if self.fetcher.route.fetch.is_none() {
            let rows = rows.into_iter().filter_map(|row| {
                let key = self.key_of(&row)?;
                Some(expected(key, self.fetcher.route.document(Cow::Owned(row))))
            });
            return Ok(rows.collect());
        }
        let documents = self.fetcher.fetch(&self.keys_of(&rows)).await?;
        Ok(documents.into_iter().filter_map(|(key, json)| Some(expected(key, json?))).collect())
    }

    /// Returns the keys of the origin rows that have changed within `max_age`.
    fn recently_changed_keys(
        &self,
        max_age: Duration,
    ) -> Result<impl Stream<Item = Result<Vec<Key>>> + Send> {
        let route = &self.fetcher.route;
        let Some(column) = route.verify.time_column.clone() else {
            return Err(Error::Setup("`--since` needs `verify.time_column` in the route".into()));
        };
        let filter = RowFilter::ChangedWithin { column, age: max_age };
        let chunks = self.fetcher.scan(route.key_columns().to_vec(), filter);
        let limiter = Arc::new(Mutex::default());
        let key_chunks = chunks.and_then(move |rows| {
            let limiter = limiter.clone();
            async move {
                self.checked_rows.fetch_add(rows.len() as u64, Relaxed);
                self.count_and_throttle(rows.len(), &limiter).await;
                Ok(self.keys_of(&rows))
            }
        });
        // Several rows can have one key, such as those in different tables of a glob.
        let mut seen = HashSet::default();
        Ok(key_chunks.map_ok(move |mut keys| {
            keys.retain(|key| seen.insert(key.clone()));
            keys
        }))
    }

    /// Adds `row_count` to the progress, and then waits as long as the route's rate limit requires.
    async fn count_and_throttle(&self, row_count: usize, limiter: &Mutex<RateLimiter>) {
        self.options.progress.fetch_add(row_count as u64, Relaxed);
        if let Some(rate) = self.fetcher.route.verify.rate {
            limiter.lock().consume(row_count, rate, Instant::now());
            let wait_time = limiter.lock().wait_time(Instant::now());
            sleep(wait_time).await;
        }
    }

    /// Returns the key of an origin row, or `None` if the row has no valid key.
    fn key_of(&self, row: &Row) -> Option<Key> {
        row.key(self.fetcher.route.key_columns()).ok().flatten()
    }

    fn keys_of(&self, rows: &[Row]) -> Vec<Key> {
        rows.iter().filter_map(|row| self.key_of(row)).collect()
    }
}
