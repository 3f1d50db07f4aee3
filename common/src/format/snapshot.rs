//! A snapshot: a full copy of a version, as a descriptor and then segments of pages.

use std::{
    ops::Range,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::{Stream, StreamExt, future::ready, stream};
use serde::{Deserialize, Serialize};

use super::{
    Coder, Document, Page, Segment, SegmentKind, Symbols,
    segment::{items, push_item},
};
use crate::{Digest, Error, KeyHash, PageCache, PageTable, Result, Version, runtime::offload};

/// How many segments are packed or unpacked at once.
const IN_FLIGHT: usize = 4;

/// A page's index, its digest and its bytes. The digest lets a reader skip a page that it has.
type Item<'a> = (u32, [u8; 16], &'a [u8]);

/// The segment at position 0: how to read the pages.
#[derive(Serialize, Deserialize)]
struct Descriptor {
    page_bits: u8,
    symbols: Vec<String>,
}

impl Document for Descriptor {
    const NAME: &str = "snapshot descriptor";
}

/// Packs `table` as the snapshot of `version`, a few segments ahead of the consumer.
pub fn write(table: &PageTable, version: Version) -> impl Stream<Item = Result<Segment>> + use<> {
    let descriptor = Descriptor { page_bits: table.bits(), symbols: table.symbols().to_hex() };
    let descriptor =
        Segment::encode(SegmentKind::Snapshot, version, 0, descriptor.encode().as_bytes());
    let job = Arc::new((table.clone(), Coder::new(table.symbols().clone())));
    let segments = stream::iter(spans(table).into_iter().zip(1..)).map(move |(span, position)| {
        let job = job.clone();
        offload(span.size, move || {
            let (table, coder) = &*job;
            let mut body = Vec::with_capacity(span.size + 32 * span.pages.len());
            for (index, page) in span.pages.filter_map(|at| Some((at, table.page(at)?))) {
                push_item(&mut body, (index as u32, page.digest().0, &*page.encode(coder)));
            }
            Segment::encode(SegmentKind::Snapshot, version, position, &body)
        })
    });
    stream::once(ready(descriptor)).chain(segments.buffered(IN_FLIGHT))
}

/// The pages that go into one segment.
struct Span {
    pages: Range<usize>,
    size: usize,
}

fn spans(table: &PageTable) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for (index, page) in table.pages() {
        match spans.last_mut() {
            Some(span) if span.size + page.size() <= Segment::TARGET => {
                span.pages.end = index + 1;
                span.size += page.size();
            }
            _ => spans.push(Span { pages: index..index + 1, size: page.size() }),
        }
    }
    spans
}

/// Builds a table from the segments of a snapshot, unpacking while later ones arrive.
///
/// When it returns, even with an error, nothing is still adding pages to `cache`.
pub async fn read(
    segments: impl Stream<Item = Result<Segment>>,
    cache: &Arc<dyn PageCache>,
) -> Result<PageTable> {
    let mut segments = pin!(segments);
    let first = segments.next().await.ok_or_else(|| Error::corrupt("a snapshot is empty"))?;
    let Descriptor { page_bits, symbols } = Descriptor::decode(&first?.body()?)?;
    if page_bits > PageTable::MAX_BITS {
        return Err(Error::corrupt("a snapshot claims more pages than any can have"));
    }
    let symbols = Arc::new(Symbols::from_hex(&symbols)?);

    let failed = AtomicBool::new(false);
    let unpack = |segment: Result<Segment>| {
        let (symbols, cache) = (symbols.clone(), cache.clone());
        let size = segment.as_ref().map_or(0, Segment::raw_len);
        offload(size, move || read_pages(&segment?, page_bits, &symbols, &*cache))
    };
    let unpacked: Vec<_> = segments
        .take_while(|_| ready(!failed.load(Relaxed)))
        .map(unpack)
        .buffer_unordered(IN_FLIGHT)
        .inspect(|pages| _ = failed.fetch_or(pages.is_err(), Relaxed))
        .collect()
        .await;
    let pages = unpacked.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(PageTable::from_pages(page_bits, symbols, pages.into_iter().flatten()))
}

fn read_pages(
    segment: &Segment,
    bits: u8,
    symbols: &Arc<Symbols>,
    cache: &dyn PageCache,
) -> Result<Vec<(usize, Page)>> {
    let body = segment.body()?;
    let read = |item: Result<Item<'_>>| {
        let (index, digest, bytes) = item?;
        let (index, digest) = (index as usize, Digest(digest));
        let page = match cache.find(digest) {
            Some(held) => held,
            None => match Page::decode(bytes, symbols)? {
                new if new.digest() == digest => cache.insert(&new).map(|()| new)?,
                _ => return Err(Error::corrupt("a page does not match its digest")),
            },
        };
        // The digest ignores where a page sits, and a misplaced one would hide its records.
        let ends = [page.entries().next(), page.entries().next_back()];
        if ends.iter().flatten().any(|entry| KeyHash::of(entry.key).page(bits) != index) {
            return Err(Error::corrupt("a page is in the wrong place"));
        }
        Ok((index, page))
    };
    items(&body).map(read).collect()
}
