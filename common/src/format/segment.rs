//! The segment: a header with a checksum, and then a compressed body.

use bincode::{BorrowDecode, Encode, config};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::{Decoder, LengthDelimitedCodec};
use xxhash_rust::xxh3::Xxh3Default;

use crate::{Error, Result, Version};

const MAGIC: [u8; 4] = *b"SNSY";
const FORMAT_VERSION: u8 = 1;
const CODEC_ZSTD: u8 = 1;
/// The checksum is the header's last field. It covers all other bytes of the segment.
const CHECKSUM_OFFSET: usize = 28;
/// The length of the compressed body is the field before the checksum.
const COMPRESSED_LEN_OFFSET: usize = CHECKSUM_OFFSET - size_of::<u32>();
const HEADER_BYTES: usize = CHECKSUM_OFFSET + size_of::<u64>();
/// By default, Redis refuses values that are much larger than this.
const MAX_BODY_BYTES: usize = 500 << 20;
/// The values in pages are already compressed, so a higher level gains little.
const SNAPSHOT_ZSTD_LEVEL: i32 = 1;
const DEFAULT_ZSTD_LEVEL: i32 = 3;

/// What a segment is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SegmentKind {
    /// All records of a version: a descriptor at position 0, and then pages.
    Snapshot = 1,
    /// The changes from the parent version.
    Delta = 2,
    /// The manifest that completes a version in an [archive](super::archive).
    Manifest = 3,
    /// The changes from the stable records to those of a [rollout](super::Rollout).
    Staged = 4,
}

impl SegmentKind {
    /// Returns the name of this kind, as error messages and the Redis script use it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshot",
            Self::Delta => "delta",
            Self::Manifest => "manifest",
            Self::Staged => "staged delta",
        }
    }
}

/// An immutable, checksummed piece of a snapshot or a delta. In Redis it is one ZSET member.
///
/// Members with equal scores sort by their bytes. The position is big-endian, and is the first
/// field that differs between segments of one kind and version, so they sort by position.
#[derive(Clone, Debug)]
pub struct Segment {
    kind: SegmentKind,
    version: Version,
    position: u32,
    raw_len: usize,
    bytes: Bytes,
}

impl Segment {
    /// The size at which a body is full, before compression.
    pub(crate) const TARGET_BODY_BYTES: usize = 1 << 20;

    /// Compresses `body` and puts the header in front.
    pub(crate) fn encode(
        kind: SegmentKind,
        version: Version,
        position: u32,
        body: &[u8],
    ) -> Result<Self> {
        if body.len() > MAX_BODY_BYTES {
            let cause = "records that share a page pass the limit of 500 MiB a segment";
            return Err(Error::TooLarge(cause.into()));
        }
        let level =
            if kind == SegmentKind::Snapshot { SNAPSHOT_ZSTD_LEVEL } else { DEFAULT_ZSTD_LEVEL };
        let compressed = zstd::bulk::compress(body, level).map_err(Error::corrupt)?;
        let mut bytes = Vec::with_capacity(HEADER_BYTES + compressed.len());
        bytes.put_slice(&MAGIC);
        bytes.put_slice(&[FORMAT_VERSION, kind as u8, CODEC_ZSTD, 0]);
        bytes.put_u64(version.0);
        bytes.put_u32(position);
        bytes.put_u32(body.len() as u32);
        bytes.put_u32(compressed.len() as u32);
        bytes.put_u64(checksum(&bytes, &compressed));
        bytes.put_slice(&compressed);
        Ok(Self { kind, version, position, raw_len: body.len(), bytes: bytes.into() })
    }

    /// Checks stored bytes and reads their header.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        if bytes.len() < HEADER_BYTES || !bytes.starts_with(&MAGIC) {
            return Err(Error::corrupt("a segment has no header"));
        }
        let (mut header, compressed) = bytes.split_at(HEADER_BYTES);
        // The checksum is verified before the format version is read. Otherwise a flipped bit in
        // that field would look like the work of a newer release.
        let stored_checksum = (&header[CHECKSUM_OFFSET..]).get_u64();
        if stored_checksum != checksum(&header[..CHECKSUM_OFFSET], compressed) {
            return Err(Error::corrupt("a segment fails its checksum"));
        }
        header.advance(MAGIC.len());
        let kind = match header.get_u32().to_be_bytes() {
            [FORMAT_VERSION, 1, CODEC_ZSTD, _] => SegmentKind::Snapshot,
            [FORMAT_VERSION, 2, CODEC_ZSTD, _] => SegmentKind::Delta,
            [FORMAT_VERSION, 3, CODEC_ZSTD, _] => SegmentKind::Manifest,
            [FORMAT_VERSION, 4, CODEC_ZSTD, _] => SegmentKind::Staged,
            [format, kind, codec, _] => {
                return Err(Error::UnsupportedFormat(format!(
                    "segment format {format} (kind {kind}, codec {codec})"
                )));
            }
        };
        let version = Version(header.get_u64());
        let position = header.get_u32();
        let raw_len = header.get_u32() as usize;
        if raw_len > MAX_BODY_BYTES {
            return Err(Error::corrupt("a segment claims to be larger than any can be"));
        }
        Ok(Self { kind, version, position, raw_len, bytes })
    }

    /// Returns a codec that splits a byte stream into segments, by the length in each header.
    pub(super) fn framing() -> LengthDelimitedCodec {
        LengthDelimitedCodec::builder()
            .length_field_offset(COMPRESSED_LEN_OFFSET)
            .length_adjustment(HEADER_BYTES as isize)
            .num_skip(0)
            .max_frame_length(MAX_BODY_BYTES)
            .new_codec()
    }

    /// Joins `segments` into one message, which [`split`](Self::split) takes apart.
    pub fn join(segments: &[Self]) -> Bytes {
        let parts: Vec<&[u8]> = segments.iter().map(|segment| &segment.bytes[..]).collect();
        parts.concat().into()
    }

    /// Splits `bytes` into segments, and verifies the checksum of each.
    pub fn split(bytes: &[u8]) -> Result<Vec<Self>> {
        let mut framing = Self::framing();
        let mut rest = BytesMut::from(bytes);
        let mut segments = Vec::new();
        while let Some(frame) = framing.decode_eof(&mut rest).map_err(Error::corrupt)? {
            segments.push(Self::parse(frame.freeze())?);
        }
        Ok(segments)
    }

    /// Decompresses the body.
    pub(super) fn body(&self) -> Result<Vec<u8>> {
        zstd::bulk::decompress(&self.bytes[HEADER_BYTES..], self.raw_len)
            .map_err(|error| Error::corrupt(format_args!("a segment does not unpack: {error}")))
    }

    /// Returns what the segment is part of.
    pub fn kind(&self) -> SegmentKind {
        self.kind
    }

    /// Returns the version that the segment belongs to, which is also its ZSET score.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Returns its index among the segments of the same kind and version.
    pub fn position(&self) -> u32 {
        self.position
    }

    /// Returns the size of the body after decompression.
    pub fn raw_len(&self) -> usize {
        self.raw_len
    }

    /// Returns the stored form.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }
}

fn checksum(header: &[u8], compressed: &[u8]) -> u64 {
    let mut hasher = Xxh3Default::new();
    hasher.update(header);
    hasher.update(compressed);
    hasher.digest()
}

/// Appends an item to a body.
pub(super) fn push_item(body: &mut Vec<u8>, item: impl Encode) {
    bincode::encode_into_std_write(item, body, config::standard())
        .expect("writing to a vector cannot fail");
}

/// Decodes the items of a body, and stops after the first error.
///
/// The items borrow from the body, so a corrupt length cannot cause a large allocation.
pub(super) fn items<'a, T>(mut body: &'a [u8]) -> impl Iterator<Item = Result<T>>
where
    T: BorrowDecode<'a, ()>,
{
    std::iter::from_fn(move || {
        if body.is_empty() {
            return None;
        }
        match bincode::borrow_decode_from_slice(body, config::standard()) {
            Ok((item, bytes_read)) => {
                body = &body[bytes_read..];
                Some(Ok(item))
            }
            Err(error) => {
                body = &[];
                Some(Err(Error::corrupt(error)))
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_or_missing_byte_is_reported_as_corrupt() {
        let segment = Segment::encode(SegmentKind::Delta, Version(7), 3, b"body").unwrap();
        let good = segment.bytes();
        assert_eq!(Segment::parse(good.clone()).unwrap().body().unwrap(), b"body");
        for offset in 0..good.len() {
            let mut flipped = good.to_vec();
            flipped[offset] ^= 4;
            assert!(matches!(Segment::parse(flipped.into()), Err(Error::Corrupt(_))));
            assert!(matches!(Segment::parse(good.slice(..offset)), Err(Error::Corrupt(_))));
        }
    }

    #[test]
    fn a_newer_format_is_reported_as_unsupported() {
        let mut bytes =
            Segment::encode(SegmentKind::Delta, Version(7), 0, b"").unwrap().bytes().to_vec();
        bytes[4] = FORMAT_VERSION + 1;
        let sum = checksum(&bytes[..CHECKSUM_OFFSET], &bytes[HEADER_BYTES..]);
        bytes[CHECKSUM_OFFSET..HEADER_BYTES].copy_from_slice(&sum.to_be_bytes());
        assert!(matches!(Segment::parse(bytes.into()), Err(Error::UnsupportedFormat(_))));
    }
}
