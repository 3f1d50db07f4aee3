use bincode::{BorrowDecode, Encode, config};
use bytes::{Buf, BufMut, Bytes};
use tokio_util::codec::LengthDelimitedCodec;
use xxhash_rust::xxh3::Xxh3Default;

use crate::{Error, Result, Version};

const MAGIC: [u8; 4] = *b"SNSY";
const FORMAT: u8 = 1;
const CODEC_ZSTD: u8 = 1;
/// The checksum ends the header, and covers every other byte of the segment.
const CHECKSUM_AT: usize = 28;
/// Redis refuses larger values by default.
const MAX_BODY: usize = 500 << 20;

/// What a segment is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SegmentKind {
    /// A full copy: a descriptor at position 0, then pages.
    Snapshot = 1,
    /// The changes against the parent.
    Delta = 2,
    /// The manifest that closes a part of a [copy](super::archive).
    Manifest = 3,
}

impl SegmentKind {
    /// The word for this kind.
    pub fn name(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshot",
            Self::Delta => "delta",
            Self::Manifest => "manifest",
        }
    }
}

/// An immutable, checksummed piece of a snapshot or a delta: one ZSET member.
///
/// Members with equal scores sort by their bytes, so the big-endian position comes before
/// anything else that differs within a run.
#[derive(Clone, Debug)]
pub struct Segment {
    kind: SegmentKind,
    version: Version,
    position: u32,
    raw_len: usize,
    bytes: Bytes,
}

impl Segment {
    /// The size of the fixed header.
    const HEADER: usize = CHECKSUM_AT + 8;
    /// The size at which a body is closed, before compression.
    pub(crate) const TARGET: usize = 1 << 20;

    /// Compresses `body` and puts the header in front.
    pub(crate) fn encode(
        kind: SegmentKind,
        version: Version,
        position: u32,
        body: &[u8],
    ) -> Result<Self> {
        if body.len() > MAX_BODY {
            let cause = "records that share a page pass the limit of 500 MiB a segment";
            return Err(Error::TooLarge(cause.into()));
        }
        // Pages are coded already, so a deeper search finds little in them.
        let level = if kind == SegmentKind::Snapshot { 1 } else { 3 };
        let packed = zstd::bulk::compress(body, level).map_err(Error::corrupt)?;
        let mut bytes = Vec::with_capacity(Self::HEADER + packed.len());
        bytes.put_slice(&MAGIC);
        bytes.put_slice(&[FORMAT, kind as u8, CODEC_ZSTD, 0]);
        bytes.put_u64(version.0);
        bytes.put_u32(position);
        bytes.put_u32(body.len() as u32);
        bytes.put_u32(packed.len() as u32);
        bytes.put_u64(checksum(&bytes, &packed));
        bytes.put_slice(&packed);
        Ok(Self { kind, version, position, raw_len: body.len(), bytes: bytes.into() })
    }

    /// Checks stored bytes and reads their header.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        if bytes.len() < Self::HEADER || bytes[..4] != MAGIC {
            return Err(Error::corrupt("a segment has no header"));
        }
        let (mut header, packed) = bytes.split_at(Self::HEADER);
        // Before the format number, or a flipped bit there would pass for a newer release.
        if (&header[CHECKSUM_AT..]).get_u64() != checksum(&header[..CHECKSUM_AT], packed) {
            return Err(Error::corrupt("a segment fails its checksum"));
        }
        header.advance(MAGIC.len());
        let kind = match header.get_u32().to_be_bytes() {
            [FORMAT, 1, CODEC_ZSTD, _] => SegmentKind::Snapshot,
            [FORMAT, 2, CODEC_ZSTD, _] => SegmentKind::Delta,
            [FORMAT, 3, CODEC_ZSTD, _] => SegmentKind::Manifest,
            [format, kind, codec, _] => {
                return Err(Error::UnsupportedFormat(format!(
                    "segment format {format} (kind {kind}, codec {codec})"
                )));
            }
        };
        let (version, position) = (Version(header.get_u64()), header.get_u32());
        let raw_len = header.get_u32() as usize;
        if raw_len > MAX_BODY {
            return Err(Error::corrupt("a segment claims to be larger than any can be"));
        }
        Ok(Self { kind, version, position, raw_len, bytes })
    }

    /// Finds where each segment of a stream ends, by the packed length in its header.
    pub(super) fn framing() -> LengthDelimitedCodec {
        LengthDelimitedCodec::builder()
            .length_field_offset(CHECKSUM_AT - 4)
            .length_adjustment(Self::HEADER as isize)
            .num_skip(0)
            .max_frame_length(MAX_BODY)
            .new_codec()
    }

    /// Decompresses the body.
    pub(super) fn body(&self) -> Result<Vec<u8>> {
        zstd::bulk::decompress(&self.bytes[Self::HEADER..], self.raw_len)
            .map_err(|error| Error::corrupt(format_args!("a segment does not unpack: {error}")))
    }

    /// What it is part of.
    pub fn kind(&self) -> SegmentKind {
        self.kind
    }

    /// The version that it belongs to, and its score.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Its place in its run, from 0.
    pub fn position(&self) -> u32 {
        self.position
    }

    /// The size of its body once unpacked.
    pub fn raw_len(&self) -> usize {
        self.raw_len
    }

    /// The stored form.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

fn checksum(header: &[u8], packed: &[u8]) -> u64 {
    let mut hasher = Xxh3Default::new();
    hasher.update(header);
    hasher.update(packed);
    hasher.digest()
}

/// Appends an item to a body.
pub(super) fn push_item(body: &mut Vec<u8>, item: impl Encode) {
    bincode::encode_into_std_write(item, body, config::standard())
        .expect("a vector takes every write");
}

/// The items of a body. They borrow from it, so a false length allocates nothing.
pub(super) fn items<'a, T>(mut body: &'a [u8]) -> impl Iterator<Item = Result<T>>
where
    T: BorrowDecode<'a, ()>,
{
    std::iter::from_fn(move || {
        if body.is_empty() {
            return None;
        }
        let decoded = bincode::borrow_decode_from_slice(body, config::standard());
        body = decoded.as_ref().map_or(&[], |(_, used)| &body[*used..]);
        Some(decoded.map(|(item, _)| item).map_err(Error::corrupt))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_or_missing_byte_is_damage() {
        let sealed = Segment::encode(SegmentKind::Delta, Version(7), 3, b"body").unwrap();
        let good = sealed.bytes();
        assert_eq!(Segment::parse(good.clone()).unwrap().body().unwrap(), b"body");
        for at in 0..good.len() {
            let mut flipped = good.to_vec();
            flipped[at] ^= 4;
            assert!(matches!(Segment::parse(flipped.into()), Err(Error::Corrupt(_))));
            assert!(matches!(Segment::parse(good.slice(..at)), Err(Error::Corrupt(_))));
        }
    }

    #[test]
    fn a_newer_format_is_refused_as_such() {
        let mut bytes =
            Segment::encode(SegmentKind::Delta, Version(7), 0, b"").unwrap().bytes().to_vec();
        bytes[4] = FORMAT + 1;
        let sum = checksum(&bytes[..CHECKSUM_AT], &bytes[Segment::HEADER..]);
        bytes[CHECKSUM_AT..Segment::HEADER].copy_from_slice(&sum.to_be_bytes());
        assert!(matches!(Segment::parse(bytes.into()), Err(Error::UnsupportedFormat(_))));
    }
}
