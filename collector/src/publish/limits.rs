//! The size limits of keys, records and datasets, as set by `limits` in the config file.

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de::Error as _};
use snapsync_common::Record;

/// The highest value that `limits.key` may have.
const MAX_KEY_LIMIT: u64 = Record::MAX_KEY_BYTES as u64;
/// The highest value that `limits.record` may have.
const MAX_RECORD_LIMIT: u64 = 64 << 20;
/// How many times larger than a record its text in a document may be.
const MAX_MARKUP_FACTOR: u64 = 4;

/// The sizes above which input is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The maximum size of a key.
    #[serde(deserialize_with = "size_up_to::<_, MAX_KEY_LIMIT>")]
    pub key: ByteSize,
    /// The maximum size of a record.
    #[serde(deserialize_with = "size_up_to::<_, MAX_RECORD_LIMIT>")]
    pub record: ByteSize,
    /// The maximum size of all keys and values together. It also limits the memory that is
    /// needed to keep track of the records.
    pub dataset: ByteSize,
}

impl Limits {
    /// The maximum depth of nested JSON. Common parsers accept this depth, so clients can read
    /// every record.
    pub(crate) const MAX_NESTING: usize = 128;

    /// Returns how long the text of one record may be in a document, with white space and markup.
    pub(crate) fn max_record_text(self) -> u64 {
        // A low `limits.record` must not restrict the parts of the document that are not records.
        MAX_MARKUP_FACTOR * self.record.max(Self::default().record).0
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self { key: ByteSize::kib(1), record: ByteSize::mib(8), dataset: ByteSize::gib(16) }
    }
}

/// Reads a size, and refuses one of more than `MAX` bytes.
fn size_up_to<'de, D: Deserializer<'de>, const MAX: u64>(
    deserializer: D,
) -> Result<ByteSize, D::Error> {
    let size = ByteSize::deserialize(deserializer)?;
    if size.0 > MAX {
        return Err(D::Error::custom(format!("this limit can be at most {MAX} bytes")));
    }
    Ok(size)
}
