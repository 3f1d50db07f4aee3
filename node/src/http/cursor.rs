//! The cursors with which a client asks for the next page of a listing, or for the next changes.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use snapsync_common::{Version, VersionId};

/// The `filter_hash` of the change feed's cursors, which name only a version.
const FEED_FILTER_HASH: u32 = u32::MAX;

/// A position in a listing.
///
/// It names a key instead of a page, so it means the same on a node with other page sizes.
#[derive(Debug, PartialEq)]
pub(super) struct Cursor {
    pub(super) version_id: VersionId,
    /// A hash of the listing's query, or 0 if it lists all records.
    pub(super) filter_hash: u32,
    /// The last key that the client has received. For a sorted index, an ordinal comes before it.
    pub(super) position: Vec<u8>,
}

impl Cursor {
    pub(super) fn encode(&self) -> String {
        let version = self.version_id.version.0.to_be_bytes();
        let digest = u128::from(self.version_id.digest).to_be_bytes();
        let filter_hash = self.filter_hash.to_be_bytes();
        URL_SAFE_NO_PAD.encode([&version[..], &digest, &filter_hash, &self.position].concat())
    }

    pub(super) fn decode(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (version, rest) = bytes.split_first_chunk()?;
        let (digest, rest) = rest.split_first_chunk()?;
        let (filter_hash, position) = rest.split_first_chunk()?;
        Some(Self {
            version_id: VersionId {
                version: Version(u64::from_be_bytes(*version)),
                digest: u128::from_be_bytes(*digest).into(),
            },
            filter_hash: u32::from_be_bytes(*filter_hash),
            position: position.into(),
        })
    }
}

pub(super) fn encode_for_feed(version_id: VersionId) -> String {
    Cursor { version_id, filter_hash: FEED_FILTER_HASH, position: Vec::new() }.encode()
}

pub(super) fn decode_for_feed(text: &str) -> Option<VersionId> {
    let cursor = Cursor::decode(text)?;
    let is_of_feed = cursor.filter_hash == FEED_FILTER_HASH && cursor.position.is_empty();
    (is_of_feed && cursor.version_id.version <= Version::MAX).then_some(cursor.version_id)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_is_refused_or_is_exactly_one_cursor(text in "[A-Za-z0-9_-]{0,60}|.{0,60}") {
            prop_assert!(Cursor::decode(&text).is_none_or(|cursor| cursor.encode() == text));
        }
    }
}
