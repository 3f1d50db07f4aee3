//! A snapshot is all records of a version: a descriptor segment, and then segments of pages.

use std::{
    ops::Range,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::{FutureExt, Stream, StreamExt, future::ready, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::{
    Document, Page, Segment, SegmentKind, SymbolTable, ValueEncoder,
    segment::{items, push_item},
};
use crate::{Digest, Error, KeyHash, PageCache, PageTable, Result, Version, runtime::offload};

/// How many segments of the usual size are encoded or decoded at the same time.
const MAX_SEGMENTS_IN_FLIGHT: usize = 4;
/// How many segments a reader has in stored form for each one that it decodes: that one, the next
/// one, and one in the connection's buffer.
const STORED_SEGMENTS_PER_DECODE: usize = 3;
/// An upper bound on the bytes that a page's index, digest and length take in a body.
const PAGE_OVERHEAD_BYTES: usize = 32;

/// A page's index, its digest and its bytes. The digest lets a reader skip a page that it has.
type StoredPage<'a> = (u32, [u8; 16], &'a [u8]);

/// The segment at position 0, which has what a reader needs to decode the pages.
#[derive(Serialize, Deserialize)]
struct SnapshotHeader {
    page_bits: u8,
    symbols: Vec<String>,
}

impl Document for SnapshotHeader {
    const NAME: &str = "snapshot descriptor";
}

/// Encodes `table` as the snapshot of `version`. It works a few segments ahead of the consumer.
pub fn write(table: &PageTable, version: Version) -> impl Stream<Item = Result<Segment>> + use<> {
    let descriptor = SnapshotHeader { page_bits: table.bits(), symbols: table.symbols().to_hex() };
    let descriptor_segment =
        Segment::encode(SegmentKind::Snapshot, version, 0, descriptor.encode().as_bytes());

    let encoder = ValueEncoder::new(table.symbols().clone());
    let writer = Arc::new(SegmentWriter { table: table.clone(), encoder, version });
    let ranges = split_into_segments(table);
    let largest_bytes = ranges.iter().map(|range| range.bytes).max().unwrap_or(0);
    let in_flight = MAX_SEGMENTS_IN_FLIGHT / segment_weight(largest_bytes);
    let positioned_ranges = ranges.into_iter().zip(1..);
    let page_segments = stream::iter(positioned_ranges).map(move |(range, position)| {
        let writer = writer.clone();
        offload(range.bytes, move || writer.encode(range, position))
    });
    stream::once(ready(descriptor_segment)).chain(page_segments.buffered(in_flight))
}

/// Returns for how many segments of the usual size a body of `bytes` counts. A page is never split,
/// so a segment with a large record is larger than usual.
fn segment_weight(bytes: usize) -> usize {
    (bytes / Segment::TARGET_BODY_BYTES).clamp(1, MAX_SEGMENTS_IN_FLIGHT)
}

/// Encodes the page segments of one snapshot. Several threads share it.
struct SegmentWriter {
    table: PageTable,
    encoder: ValueEncoder,
    version: Version,
}

impl SegmentWriter {
    fn encode(&self, range: PageRange, position: u32) -> Result<Segment> {
        let mut body = Vec::with_capacity(range.bytes + PAGE_OVERHEAD_BYTES * range.indexes.len());
        for index in range.indexes {
            let Some(page) = self.table.page(index) else { continue };
            let bytes = page.encode(&self.encoder);
            let item: StoredPage<'_> = (index as u32, page.digest().0, &bytes);
            push_item(&mut body, item);
        }
        Segment::encode(SegmentKind::Snapshot, self.version, position, &body)
    }
}

/// The pages that go into one segment.
struct PageRange {
    indexes: Range<usize>,
    /// The total size of the pages.
    bytes: usize,
}

fn split_into_segments(table: &PageTable) -> Vec<PageRange> {
    let mut ranges: Vec<PageRange> = Vec::new();
    for (index, page) in table.pages() {
        match ranges.last_mut() {
            Some(range) if range.bytes + page.size() <= Segment::TARGET_BODY_BYTES => {
                range.indexes.end = index + 1;
                range.bytes += page.size();
            }
            _ => ranges.push(PageRange { indexes: index..index + 1, bytes: page.size() }),
        }
    }
    ranges
}

/// Builds a table from the segments of a snapshot, and decodes them while later ones arrive.
///
/// When it returns, even with an error, nothing is still adding pages to `cache`.
pub async fn read(
    segments: impl Stream<Item = Result<Segment>>,
    cache: &Arc<dyn PageCache>,
) -> Result<PageTable> {
    let mut segments = pin!(segments);
    let first = segments.next().await.ok_or_else(|| Error::corrupt("a snapshot is empty"))?;
    let SnapshotHeader { page_bits, symbols } = SnapshotHeader::decode(&first?.body()?)?;
    if page_bits > PageTable::MAX_BITS {
        return Err(Error::corrupt("a snapshot claims more pages than any can have"));
    }
    let symbols = Arc::new(SymbolTable::from_hex(&symbols)?);

    let decode_permits = Arc::new(Semaphore::new(MAX_SEGMENTS_IN_FLIGHT));
    let wait_for_permits = |segment: Result<Segment>| {
        let size = segment.as_ref().map_or(0, Segment::raw_len);
        let permits = decode_permits.clone().acquire_many_owned(segment_weight(size) as u32);
        permits.map(move |permits| (segment, size, permits))
    };
    // After an error, no further segment is started. Those that have started are still awaited,
    // because they add pages to `cache`.
    let failed = AtomicBool::new(false);
    let decoded = segments
        .take_while(|_| ready(!failed.load(Relaxed)))
        .then(wait_for_permits)
        .map(|(segment, size, permits)| {
            let symbols = symbols.clone();
            let cache = cache.clone();
            let pages = offload(size, move || read_pages(&segment?, page_bits, &symbols, &*cache));
            pages.inspect(move |_| drop(permits))
        })
        .buffer_unordered(MAX_SEGMENTS_IN_FLIGHT);
    let mut decoded = pin!(decoded);
    let mut results = Vec::new();
    while let Some(result) = decoded.next().await {
        if result.is_err() {
            failed.store(true, Relaxed);
        }
        results.push(result);
    }
    let pages = results.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(PageTable::from_pages(page_bits, symbols.clone(), pages.into_iter().flatten()))
}

/// Returns the pages in one segment, with their indexes.
fn read_pages(
    segment: &Segment,
    bits: u8,
    symbols: &Arc<SymbolTable>,
    cache: &dyn PageCache,
) -> Result<Vec<(usize, Page)>> {
    let stored_bytes = STORED_SEGMENTS_PER_DECODE * segment.bytes().len();
    // The body counts twice, because the allocator may still keep the last one of another thread.
    let _scratch = cache.reserve_scratch(stored_bytes + 2 * segment.raw_len())?;
    let body = segment.body()?;
    let mut pages = Vec::new();
    for item in items::<StoredPage<'_>>(&body) {
        let (index, digest, bytes) = item?;
        let index = index as usize;
        let page = find_or_decode_page(Digest(digest), bytes, symbols, cache)?;
        // The digest does not cover a page's index, and reads would not find the records of a page
        // that is at the wrong index.
        let first_and_last = [page.entries().next(), page.entries().next_back()];
        if first_and_last
            .iter()
            .flatten()
            .any(|entry| KeyHash::of(entry.key).page_index(bits) != index)
        {
            return Err(Error::corrupt("a page is in the wrong place"));
        }
        pages.push((index, page));
    }
    Ok(pages)
}

/// Returns the cached page with `digest`. If there is none, it decodes `bytes` and caches the page.
fn find_or_decode_page(
    digest: Digest,
    bytes: &[u8],
    symbols: &Arc<SymbolTable>,
    cache: &dyn PageCache,
) -> Result<Page> {
    if let Some(cached) = cache.find(digest) {
        return Ok(cached);
    }
    let page = Page::decode(bytes, symbols)?;
    if page.digest() != digest {
        return Err(Error::corrupt("a page does not match its digest"));
    }
    cache.insert(&page)?;
    Ok(page)
}
