//! Runs every decoder on arbitrary bytes, for property tests and fuzzers. It must never panic.

use std::sync::Arc;

use futures_util::stream;

use super::{CatalogEntry, Document, Manifest, Report, Segment, SegmentKind, archive, snapshot};
use crate::{Field, NoCache, PageCache, PageTable, Result, Version, load::apply};

/// What separates the descriptor, the pages and the delta in the input of [`decode`].
pub const SEPARATOR: &[u8] = b"<|>";

/// Decodes `bytes` as a copy, as each document, and as the bodies of three segments.
///
/// The bodies get valid checksums, or hardly any input would reach the code behind those.
pub async fn decode(bytes: &[u8]) -> Result<PageTable> {
    let cache: Arc<dyn PageCache> = Arc::new(NoCache);
    let _ = archive::read(archive::segments(bytes), &cache).await;
    let _ = (Manifest::decode(bytes), Report::decode(bytes), CatalogEntry::decode(bytes));

    let mut rest = bytes;
    let [descriptor, pages, delta] =
        [SegmentKind::Snapshot, SegmentKind::Snapshot, SegmentKind::Delta].map(|kind| {
            let end = memchr::memmem::find(rest, SEPARATOR).unwrap_or(rest.len());
            let body = &rest[..end];
            rest = rest.get(end + SEPARATOR.len()..).unwrap_or_default();
            Segment::encode(kind, Version(1), 0, body)
        });
    let table = snapshot::read(stream::iter([descriptor, pages]), &cache).await?;
    let table = apply(table, vec![delta?], &cache).await?;
    for entry in table.entries_after(None) {
        assert!(table.get(entry.key).is_some(), "a listed key cannot be found");
        Field::from("a.b").values(&entry.value(), &mut drop);
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    fn segments() -> [Segment; 3] {
        let read = |name| std::fs::read(format!("tests/format-1/{name}.bin")).unwrap();
        ["snapshot-0", "snapshot-1", "delta-0"]
            .map(|name| Segment::parse(read(name).into()).unwrap())
    }

    /// Valid inputs, to be spoiled: three bodies, and a whole copy.
    fn valid() -> [Vec<u8>; 2] {
        let copy = std::fs::read("tests/format-1/golden.copy").unwrap();
        [segments().map(|segment| segment.body().unwrap()).join(SEPARATOR), copy]
    }

    #[tokio::main(flavor = "current_thread")]
    async fn records(bytes: &[u8]) -> Result<u64> {
        decode(bytes).await.map(|table| table.records())
    }

    #[test]
    fn unspoiled_input_gets_through_every_decoder() {
        assert_eq!(records(&valid()[0]), Ok(200));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 1000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn spoiled_bytes_never_panic(
            which in 0..2_usize,
            edits in vec(any::<(Index, u8)>(), 0..3),
            cut in any::<Option<Index>>(),
        ) {
            let mut bytes = valid()[which].clone();
            for (at, byte) in edits {
                *at.get_mut(&mut bytes) = byte;
            }
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            // The delta adds one record and removes one, and a spoiled one does little more.
            prop_assert!(records(&bytes).unwrap_or_default() <= 210);
        }

        #[test]
        fn arbitrary_bytes_are_refused(bytes in vec(any::<u8>(), 0..200)) {
            prop_assert!(records(&bytes).is_err());
        }
    }
}
