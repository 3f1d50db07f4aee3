//! A copy: a version as one stream of segments, for the disk cache, peers and held data.
//!
//! It is a snapshot and then a manifest. Any number of steps may follow, each being the segments of
//! some deltas and then a manifest. A manifest vouches for all before it, so a step is atomic.

use std::{
    pin::pin,
    sync::Arc,
    task::{Poll, ready},
};

use futures_util::{Stream, StreamExt, TryStreamExt, future::ready, stream};
use tokio::io::AsyncRead;
use tokio_util::codec::FramedRead;

use super::{Document, Manifest, Segment, SegmentKind, snapshot};
use crate::{Error, LoadedVersion, PageCache, PageTable, Result, load::apply};

/// What was read from a copy.
#[derive(Debug)]
pub struct ReadArchive {
    /// The last whole version.
    pub content: LoadedVersion,
    /// What is wrong with the step after it, if anything follows.
    pub tail: Option<Error>,
}

/// The segments of a copy of `table`, which `manifest` describes.
pub fn write(
    table: &PageTable,
    manifest: &Manifest,
) -> impl Stream<Item = Result<Segment>> + use<> {
    snapshot::write(table, manifest.version).chain(stream::once(ready(encode_manifest(manifest))))
}

/// The segment that closes a snapshot or a step.
pub fn encode_manifest(manifest: &Manifest) -> Result<Segment> {
    Segment::encode(SegmentKind::Manifest, manifest.version, 0, manifest.encode().as_bytes())
}

/// Reads what [`seal`] wrote.
pub fn decode_manifest(segment: &Segment) -> Result<Manifest> {
    Manifest::decode(&segment.body()?)
}

/// Cuts a stream of bytes into checked segments.
pub fn segments(bytes: impl AsyncRead) -> impl Stream<Item = Result<Segment>> {
    FramedRead::with_capacity(bytes, Segment::framing(), 64 << 10)
        .map_err(|error| Error::corrupt(format_args!("a copy is cut short or corrupt: {error}")))
        .and_then(|frame| ready(Segment::parse(frame.freeze())))
}

/// Builds the last whole version in a copy, and checks it against its digest.
pub async fn read(
    segments: impl Stream<Item = Result<Segment>>,
    cache: &Arc<dyn PageCache>,
) -> Result<ReadArchive> {
    let mut segments = pin!(segments.peekable());
    let snapshot = stream::poll_fn(|task| {
        let ends =
            |next: &Result<Segment>| next.as_ref().is_ok_and(|s| s.kind() != SegmentKind::Snapshot);
        match ready!(segments.as_mut().poll_peek(task)) {
            Some(next) if ends(next) => Poll::Ready(None),
            _ => segments.as_mut().poll_next(task),
        }
    });
    let base = snapshot::read(snapshot, cache).await?;

    let cut_short = || Error::corrupt("a copy is cut short");
    let (mut deltas, mut whole, mut last) = (Vec::new(), 0, None);
    let tail = loop {
        match segments.try_next().await {
            Ok(Some(segment)) if segment.kind() == SegmentKind::Delta => deltas.push(segment),
            Ok(Some(segment)) => (whole, last) = (deltas.len(), Some(segment)),
            Ok(None) => break (whole < deltas.len()).then(cut_short),
            Err(error) => break Some(error),
        }
    };
    let manifest = decode_manifest(&last.ok_or_else(|| tail.clone().unwrap_or_else(cut_short))?)?;
    deltas.truncate(whole);
    Ok(ReadArchive {
        content: LoadedVersion::new(manifest, apply(base, deltas, cache).await?)?,
        tail,
    })
}
