//! Runs every decoder on arbitrary bytes, for property tests and fuzzers. It must never panic.

use futures_util::stream;

use super::{
    CatalogEntry, Document, Manifest, Report, Segment, SegmentKind, archive, delta, snapshot,
};
use crate::{Field, NoCache, PageTable, Result, Version};

/// The bytes that separate the descriptor, the pages and the delta in the input of [`decode`].
pub const SEPARATOR: &[u8] = b"<|>";

/// Decodes `bytes` as an archive, as each kind of document, and as the bodies of three segments.
///
/// The bodies are given valid checksums. Otherwise almost no input would get past that check.
pub async fn decode(bytes: &[u8]) -> Result<PageTable> {
    let cache = NoCache::shared();
    // These decoders may succeed or fail. It only matters that they do not panic.
    let _ = archive::read(archive::segments(bytes), &cache).await;
    let _ = Manifest::decode(bytes);
    let _ = Report::decode(bytes);
    let _ = CatalogEntry::decode(bytes);

    let mut rest = bytes;
    let descriptor = take_segment(&mut rest, SegmentKind::Snapshot);
    let pages = take_segment(&mut rest, SegmentKind::Snapshot);
    let changes = take_segment(&mut rest, SegmentKind::Delta);
    let table = snapshot::read(stream::iter([descriptor, pages]), &cache).await?;
    let (table, _) = delta::apply(table, vec![changes?], &cache).await?;
    for entry in table.entries_after(None) {
        assert!(table.get(entry.key).is_some(), "a listed key cannot be found");
        Field::from("a.b").values(&entry.value(), &mut drop);
    }
    Ok(table)
}

/// Removes the bytes up to the next separator from `input`, and makes them a segment's body.
fn take_segment(input: &mut &[u8], kind: SegmentKind) -> Result<Segment> {
    let end = memchr::memmem::find(input, SEPARATOR).unwrap_or(input.len());
    let body = &input[..end];
    *input = input.get(end + SEPARATOR.len()..).unwrap_or_default();
    Segment::encode(kind, Version(1), 0, body)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    fn golden_segments() -> [Segment; 3] {
        let read = |name| std::fs::read(format!("tests/format-1/{name}.bin")).unwrap();
        ["snapshot-0", "snapshot-1", "delta-0"]
            .map(|name| Segment::parse(read(name).into()).unwrap())
    }

    /// Returns two valid inputs: the bodies of three segments, and a whole archive.
    fn valid_inputs() -> [Vec<u8>; 2] {
        let bodies = golden_segments().map(|segment| segment.body().unwrap());
        let archive = std::fs::read("tests/format-1/golden.copy").unwrap();
        [bodies.join(SEPARATOR), archive]
    }

    #[tokio::main(flavor = "current_thread")]
    async fn count_records(bytes: &[u8]) -> Result<u64> {
        decode(bytes).await.map(|table| table.records())
    }

    #[test]
    fn valid_segments_are_decoded() {
        assert_eq!(count_records(&valid_inputs()[0]), Ok(200));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn corrupted_input_never_causes_a_panic(
            input in 0..2_usize,
            edits in vec(any::<(Index, u8)>(), 0..3),
            cut in any::<Option<Index>>(),
        ) {
            let mut bytes = valid_inputs()[input].clone();
            for (index, byte) in edits {
                *index.get_mut(&mut bytes) = byte;
            }
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            // The delta adds one record and removes one, and a corrupted one changes only a few
            // more.
            prop_assert!(count_records(&bytes).unwrap_or_default() <= 210);
        }

        #[test]
        fn arbitrary_bytes_are_refused(bytes in vec(any::<u8>(), 0..200)) {
            prop_assert!(count_records(&bytes).is_err());
        }
    }
}
