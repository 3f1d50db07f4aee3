//! What identifies a published version: its number and the digest of its records.

use std::{
    fmt,
    iter::Sum,
    num::ParseIntError,
    ops::{Add, Sub},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// The number of a published version. Numbers rise, with gaps.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Version(pub u64);

impl Version {
    /// The highest number that both a ZSET score and a JavaScript number represent exactly.
    pub const MAX: Self = Self((1 << 53) - 1);

    /// Returns the number to publish after this one.
    ///
    /// It is at least the current time, so that numbers keep rising after Redis loses data.
    #[doc(hidden)]
    pub fn next(self, now: Timestamp) -> Self {
        Self(self.0.saturating_add(1).max(now.0))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Version {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}

/// The wrapping sum of the 128-bit hashes of some records: one record, a page or a dataset.
///
/// The order of the records does not matter, and a record can be subtracted. So a delta updates the
/// digest without reading the unchanged records. A digest detects accidental damage, but it does
/// not protect against an attacker.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
// The sum is kept as bytes, because a `u128` would align every struct that contains it to 16 bytes.
pub struct Digest(pub(crate) [u8; 16]);

impl From<u128> for Digest {
    fn from(number: u128) -> Self {
        Self(number.to_le_bytes())
    }
}

impl From<Digest> for u128 {
    fn from(digest: Digest) -> Self {
        Self::from_le_bytes(digest.0)
    }
}

impl Add for Digest {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        u128::from(self).wrapping_add(other.into()).into()
    }
}

impl Sub for Digest {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        u128::from(self).wrapping_sub(other.into()).into()
    }
}

impl Sum for Digest {
    fn sum<I: Iterator<Item = Self>>(digests: I) -> Self {
        digests.fold(Self::default(), Add::add)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from(*self))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u128::from_str_radix(text, 16).map(Self::from)
    }
}

impl TryFrom<String> for Digest {
    type Error = ParseIntError;

    fn try_from(text: String) -> Result<Self, ParseIntError> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

/// A version's number and digest.
///
/// The number alone does not identify the records, because it may be used again after Redis has
/// lost a commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionId {
    /// The version's number.
    pub version: Version,
    /// The digest of all its records.
    pub digest: Digest,
}
