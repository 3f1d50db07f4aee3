//! The bytes of a page. Integers are little-endian.
//!
//! ```text
//! count: u32 | tags: count × u8 | ends: count × u32 | count × (key length: u16, key, value)
//! ```
//!
//! A tag is the low byte of a key's hash, so a search compares few keys. An end is the offset at
//! which a row stops, counted from the first row. Values are encoded with FSST.

use std::borrow::Cow;

const COUNT_BYTES: usize = size_of::<u32>();
const TAG_BYTES: usize = size_of::<u8>();
const END_BYTES: usize = size_of::<u32>();
const KEY_LENGTH_BYTES: usize = size_of::<u16>();

/// A record that is ready to be written into a page.
pub(super) struct Row<'a> {
    pub(super) tag: u8,
    pub(super) key: &'a [u8],
    pub(super) encoded_value: Cow<'a, [u8]>,
    /// The row's index in the page that it is copied from, if it is.
    pub(super) old_index: Option<usize>,
}

impl Row<'_> {
    pub(super) fn size(&self) -> usize {
        KEY_LENGTH_BYTES + self.key.len() + self.encoded_value.len()
    }
}

/// Returns the size of a page that contains `rows`.
pub(super) fn page_size(rows: &[Row<'_>]) -> usize {
    let header_bytes = COUNT_BYTES + (TAG_BYTES + END_BYTES) * rows.len();
    header_bytes + rows.iter().map(Row::size).sum::<usize>()
}

/// Returns the bytes of a page that contains `rows`.
pub(super) fn write_rows(rows: &[Row<'_>]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(page_size(rows));
    bytes.extend((rows.len() as u32).to_le_bytes());
    bytes.extend(rows.iter().map(|row| row.tag));
    let mut end = 0;
    for row in rows {
        end += row.size();
        bytes.extend((end as u32).to_le_bytes());
    }
    for row in rows {
        bytes.extend((row.key.len() as u16).to_le_bytes());
        bytes.extend_from_slice(row.key);
        bytes.extend_from_slice(&row.encoded_value);
    }
    bytes
}

/// The three parts of a page's bytes.
#[derive(Clone, Copy)]
pub(super) struct PageParts<'a> {
    pub(super) tags: &'a [u8],
    ends: &'a [[u8; END_BYTES]],
    rows: &'a [u8],
}

impl<'a> PageParts<'a> {
    /// Splits a page into its parts. Returns `None` if `bytes` is too short for its count.
    #[inline]
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (count, rest) = bytes.split_first_chunk()?;
        let (tags, rest) = rest.split_at_checked(u32::from_le_bytes(*count) as usize)?;
        let (ends, rows) = rest.split_at_checked(END_BYTES * tags.len())?;
        Some(Self { tags, ends: ends.as_chunks().0, rows })
    }

    /// Returns the key and the encoded value of one row, or `None` if its lengths are invalid.
    #[inline]
    pub(super) fn row(&self, index: usize) -> Option<(&'a [u8], &'a [u8])> {
        let end_of = |index: usize| u32::from_le_bytes(self.ends[index]) as usize;
        let start = if index == 0 { 0 } else { end_of(index - 1) };
        let row = self.rows.get(start..end_of(index))?;
        let (key_length, rest) = row.split_first_chunk()?;
        rest.split_at_checked(u16::from_le_bytes(*key_length).into())
    }
}
