use std::{borrow::Cow, hint::black_box, sync::Arc};

use triomphe::HeaderSlice;

use super::{Coder, Symbols};
use crate::{Change, Digest, Error, KeyHash, Record, Result};

/// The records whose key hashes share their top bits, in hash order, with coded values.
///
/// A page has the same bytes in memory as in a snapshot. Integers are little-endian:
///
/// ```text
/// count: u32 | tags: count × u8 | ends: count × u32 | count × (key length: u16, key, coded value)
/// ```
///
/// Clones share those bytes. They are in one allocation with the rest, so that a read finds them
/// without another wait for memory.
#[derive(Clone, Debug)]
pub struct Page(triomphe::Arc<HeaderSlice<Summary, [u8]>>);

#[derive(Debug)]
struct Summary {
    digest: Digest,
    raw_bytes: u64,
    symbols: Arc<Symbols>,
}

/// Pages are equal if their records are, however those are coded.
impl PartialEq for Page {
    fn eq(&self, other: &Self) -> bool {
        triomphe::Arc::ptr_eq(&self.0, &other.0) || self.digest() == other.digest()
    }
}

/// A record in a page. Its value is decoded only when asked for.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// The record's key.
    pub key: &'a [u8],
    coded: &'a [u8],
    symbols: &'a Symbols,
}

impl<'a> Entry<'a> {
    /// Decodes the record's value.
    #[inline]
    pub fn value(&self) -> Vec<u8> {
        self.symbols.decode(self.coded)
    }

    /// Whether the two have the same value. It decodes only if their symbols differ.
    pub(crate) fn has_value_of(&self, other: &Self) -> bool {
        if std::ptr::eq(self.symbols, other.symbols) {
            self.coded == other.coded
        } else {
            self.value() == other.value()
        }
    }

    /// What entries are sorted by.
    pub fn order(&self) -> (KeyHash, &'a [u8]) {
        (KeyHash::of(self.key), self.key)
    }
}

impl Page {
    fn new(summary: Summary, bytes: &[u8]) -> Self {
        Self(triomphe::Arc::from_header_and_slice(summary, bytes))
    }

    /// Codes `records`, which are in hash order, into a page.
    pub fn build(records: &[Record<'_>], coder: &Coder) -> Self {
        // The values are scattered over memory. A copy waits for many at once, and the coder for each.
        let gathered = records.iter().map(|record| record.value).collect::<Vec<_>>().concat();
        let mut rest = &gathered[..];
        let values: Vec<_> =
            records.iter().filter_map(|record| rest.split_off(..record.value.len())).collect();
        let (coded, ends) = coder.code_all(&values);
        let mut start = 0;
        let rows = records.iter().zip(ends).map(|(record, end)| {
            let range = std::mem::replace(&mut start, end as usize)..end as usize;
            Row { tag: record.hash.tag(), key: record.key, coded: coded[range].into() }
        });
        let summary = Summary {
            digest: records.iter().map(|record| record.digest).sum(),
            raw_bytes: records.iter().map(|r| (r.key.len() + r.value.len()) as u64).sum(),
            symbols: coder.symbols().clone(),
        };
        Self::new(summary, &lay_out(&rows.collect::<Vec<_>>()))
    }

    /// Checks stored bytes record by record, so that reading the page can never fail.
    pub(super) fn decode(bytes: &[u8], symbols: &Arc<Symbols>) -> Result<Self> {
        let invalid = || Error::corrupt("a page is malformed");
        let layout = Layout::of(bytes).filter(|layout| !layout.tags.is_empty());
        let layout = layout.ok_or_else(invalid)?;
        let (mut digest, mut raw_bytes, mut previous) = (Digest::default(), 0, None);
        let mut buffer = Vec::new();
        for (index, &tag) in layout.tags.iter().enumerate() {
            let (key, coded) = layout.row(index).ok_or_else(invalid)?;
            let hash = KeyHash::of(key);
            if tag != hash.tag() || previous >= Some((hash, key)) || !Symbols::is_whole(coded) {
                return Err(invalid());
            }
            let value = symbols.decode_in(coded, &mut buffer);
            digest = digest + hash.digest(value);
            raw_bytes += (key.len() + value.len()) as u64;
            previous = Some((hash, key));
        }
        Ok(Self::new(Summary { digest, raw_bytes, symbols: symbols.clone() }, bytes))
    }

    /// The page that `changes`, in hash order, make of `old`; `None` if no record is left.
    pub(crate) fn merge(old: Option<&Self>, changes: &[Change<'_>], coder: &Coder) -> Option<Self> {
        let (mut digest, mut raw_bytes) =
            old.map_or_else(Default::default, |p| (p.digest(), p.raw_bytes()));
        let mut kept = old.into_iter().flat_map(|page| page.rows(coder)).peekable();
        let mut rows =
            Vec::with_capacity(old.map_or(0, |page| page.entries().len()) + changes.len());
        for change in changes {
            while let Some(row) =
                kept.next_if(|row| (KeyHash::of(row.key), row.key) < change.order())
            {
                rows.push(row);
            }
            // Subtracting what is really stored makes the digest check catch a wrong parent.
            if let Some(row) = kept.next_if(|row| row.key == change.key) {
                let value = coder.symbols().decode(&row.coded);
                digest = digest - change.hash.digest(&value);
                raw_bytes -= (row.key.len() + value.len()) as u64;
            }
            if let Some(value) = change.value {
                digest = digest + change.hash.digest(value);
                raw_bytes += (change.key.len() + value.len()) as u64;
                let coded = coder.code(value).into();
                rows.push(Row { tag: change.hash.tag(), key: change.key, coded });
            }
        }
        rows.extend(kept);
        let summary = Summary { digest, raw_bytes, symbols: coder.symbols().clone() };
        (!rows.is_empty()).then(|| Self::new(summary, &lay_out(&rows)))
    }

    /// The page's rows in `coder`'s symbols. A page shared with an older snapshot has other ones.
    fn rows<'a>(&'a self, coder: &Coder) -> impl Iterator<Item = Row<'a>> {
        let same = self.0.header.symbols == *coder.symbols();
        self.entries().zip(self.layout().tags).map(move |(entry, &tag)| {
            let coded = if same { entry.coded.into() } else { coder.code(&entry.value()).into() };
            Row { tag, key: entry.key, coded }
        })
    }

    /// The stored form, in `coder`'s symbols.
    pub(super) fn encode(&self, coder: &Coder) -> Cow<'_, [u8]> {
        if self.0.header.symbols == *coder.symbols() {
            Cow::Borrowed(&self.0.slice)
        } else {
            Cow::Owned(lay_out(&self.rows(coder).collect::<Vec<_>>()))
        }
    }

    /// Has the processor fetch the bytes around a key's [place](KeyHash::place).
    ///
    /// Records are in hash order, so the one that is wanted is most likely among them. Fetching
    /// them while the tags are on their way takes a quarter off a read of a large dataset.
    #[inline]
    pub(crate) fn warm(&self, place: u16) {
        const LINE: usize = 64;
        let guess = (self.size() * usize::from(place)) >> u16::BITS;
        let lines = self.0.slice[guess.saturating_sub(2 * LINE)..].iter().step_by(LINE).take(8);
        black_box(lines.fold(0, |all, byte| all | byte));
    }

    /// Finds a record.
    #[inline]
    pub(crate) fn find(&self, hash: KeyHash, key: &[u8]) -> Option<Entry<'_>> {
        let layout = self.layout();
        memchr::memchr_iter(hash.tag(), layout.tags)
            .map(|index| self.entry(layout, index))
            .find(|entry| entry.key == key)
    }

    /// The records whose keys have this hash.
    pub(crate) fn with_hash(&self, hash: KeyHash) -> impl Iterator<Item = Entry<'_>> {
        let layout = self.layout();
        let tagged = memchr::memchr_iter(hash.tag(), layout.tags)
            .map(move |index| self.entry(layout, index));
        tagged.filter(move |entry| KeyHash::of(entry.key) == hash)
    }

    /// Every record, in hash order. There is at least one.
    pub fn entries(&self) -> impl DoubleEndedIterator<Item = Entry<'_>> + ExactSizeIterator {
        let layout = self.layout();
        (0..layout.tags.len()).map(move |index| self.entry(layout, index))
    }

    /// The digest of its records, which is the page's identity.
    pub fn digest(&self) -> Digest {
        self.0.header.digest
    }

    /// The size of its keys and decoded values.
    pub fn raw_bytes(&self) -> u64 {
        self.0.header.raw_bytes
    }

    /// Its size as held.
    pub fn size(&self) -> usize {
        self.0.slice.len()
    }

    #[inline]
    fn layout(&self) -> Layout<'_> {
        Layout::of(&self.0.slice).expect("a page is checked when it is made")
    }

    #[inline]
    fn entry<'a>(&'a self, layout: Layout<'a>, index: usize) -> Entry<'a> {
        let (key, coded) = layout.row(index).expect("a page is checked when it is made");
        Entry { key, coded, symbols: &self.0.header.symbols }
    }
}

/// A record on its way into a page.
struct Row<'a> {
    tag: u8,
    key: &'a [u8],
    coded: Cow<'a, [u8]>,
}

impl Row<'_> {
    fn size(&self) -> usize {
        2 + self.key.len() + self.coded.len()
    }
}

fn lay_out(rows: &[Row<'_>]) -> Vec<u8> {
    let size = 4 + 5 * rows.len() + rows.iter().map(Row::size).sum::<usize>();
    let mut bytes = Vec::with_capacity(size);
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
        bytes.extend_from_slice(&row.coded);
    }
    bytes
}

/// The three parts of a page's bytes.
#[derive(Clone, Copy)]
struct Layout<'a> {
    tags: &'a [u8],
    ends: &'a [[u8; 4]],
    rows: &'a [u8],
}

impl<'a> Layout<'a> {
    #[inline]
    fn of(bytes: &'a [u8]) -> Option<Self> {
        let (count, rest) = bytes.split_first_chunk()?;
        let (tags, rest) = rest.split_at_checked(u32::from_le_bytes(*count) as usize)?;
        let (ends, rows) = rest.split_at_checked(4 * tags.len())?;
        Some(Self { tags, ends: ends.as_chunks().0, rows })
    }

    /// The key and the coded value of one record.
    #[inline]
    fn row(&self, index: usize) -> Option<(&'a [u8], &'a [u8])> {
        let end = |index: usize| u32::from_le_bytes(self.ends[index]) as usize;
        let row = self.rows.get(index.checked_sub(1).map_or(0, end)..end(index))?;
        let (key_length, rest) = row.split_first_chunk()?;
        rest.split_at_checked(u16::from_le_bytes(*key_length).into())
    }
}
