//! Positions in a database's log, and offsets in a source.

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

/// A position in the log of a database.
///
/// The enum is untagged, so a stored checkpoint holds only the fields of its variant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Position {
    Binlog(BinlogPosition),
    Wal(WalPosition),
}

impl Position {
    /// Returns true if this position is at or after `other`.
    ///
    /// This is a partial order: if each of two GTID sets has a transaction that the other lacks,
    /// neither position includes the other.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Binlog(ours), Self::Binlog(theirs)) => ours.includes(theirs),
            (Self::Wal(ours), Self::Wal(theirs)) => ours.includes(theirs),
            _ => false,
        }
    }

    /// Says that the changes after this position can no longer be read, and why that may be.
    pub(crate) fn describe_gap(&self) -> String {
        let (log, cause) = match self {
            Self::Binlog(_) => ("binlog", "it was purged"),
            Self::Wal(_) => ("replication slot", "it was dropped, invalidated or moved"),
        };
        format!("the {log} no longer goes on from {self}: {cause}, or the primary has changed")
    }

    pub(crate) fn as_binlog(&self) -> Option<&BinlogPosition> {
        match self {
            Self::Binlog(position) => Some(position),
            Self::Wal(_) => None,
        }
    }

    pub(crate) fn as_wal(&self) -> Option<&WalPosition> {
        match self {
            Self::Wal(position) => Some(position),
            Self::Binlog(_) => None,
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Binlog(position) => position.fmt(f),
            Self::Wal(position) => f.write_str(&format_lsn(position.lsn)),
        }
    }
}

/// A row in the scan of a route's tables, after which a later scan can continue.
///
/// Checkpoints store it, so the names of its fields must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TableCursor {
    pub(crate) table: Arc<str>,
    /// A text that only the origin can read.
    pub(crate) row: String,
}

/// A point in a source, between two transactions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offset {
    /// The position, if the source reads the log of a database.
    pub(crate) position: Option<Arc<Position>>,
    /// The number of the last batch before this point, if the source is a broker.
    pub(crate) sequence: u64,
}

impl Offset {
    /// Returns the latest point that both offsets have reached.
    ///
    /// The result has no position if either offset has none, or if the two cannot be ordered.
    pub(crate) fn earliest(self, other: Self) -> Self {
        let position = match (self.position, other.position) {
            (Some(ours), Some(theirs)) if theirs.includes(&ours) => Some(ours),
            (Some(ours), Some(theirs)) if ours.includes(&theirs) => Some(theirs),
            _ => None,
        };
        Self { position, sequence: self.sequence.min(other.sequence) }
    }
}

/// A position in the write-ahead log of PostgreSQL. It includes the commits that start before it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WalPosition {
    /// The id of the database cluster, and its timeline. A failover starts a new timeline.
    pub(crate) history: String,
    /// The log sequence number, which counts bytes.
    pub(crate) lsn: u64,
}

impl WalPosition {
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.history == other.history && self.lsn >= other.lsn
    }
}

/// Writes a log sequence number as PostgreSQL does.
pub(crate) fn format_lsn(lsn: u64) -> String {
    format!("{:X}/{:X}", lsn >> 32, lsn as u32)
}

/// The end of a transaction, or of an event, in a MySQL or MariaDB binlog.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BinlogPosition {
    pub(crate) file: String,
    pub(crate) offset: u64,
    /// The id of the server that created the file, and the time of creation. These distinguish
    /// files that have the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "birth")]
    pub(crate) file_id: Option<(u32, u32)>,
    /// All transactions up to this position, if the server uses GTIDs. Unlike the file and the
    /// offset, they are also valid on the server's replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) gtids: Option<GtidSet>,
}

impl BinlogPosition {
    /// Returns true if every change up to `other` also lies before this position.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        match (&self.gtids, &other.gtids) {
            (Some(ours), Some(theirs)) => ours.contains(theirs),
            _ => self.sort_key() >= other.sort_key(),
        }
    }

    /// Returns a value that orders the positions of one server.
    ///
    /// The length of the file name comes first, because the number in the name can grow longer
    /// than its zero padding.
    fn sort_key(&self) -> (usize, &str, u64) {
        (self.file.len(), &self.file, self.offset)
    }
}

impl fmt::Display for BinlogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

/// A MySQL GTID set.
///
/// It maps each source, written `UUID` or `UUID:TAG`, to sorted ranges of transaction numbers.
/// A range includes both of its ends.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) struct GtidSet(BTreeMap<String, Vec<(u64, u64)>>);

impl GtidSet {
    /// Adds a range of transactions, and joins it with the ranges that it overlaps or touches.
    pub(crate) fn add(&mut self, source: String, (mut first, mut last): (u64, u64)) {
        let ranges = self.0.entry(source).or_default();
        let mut index = 0;
        while let Some(&(start, end)) = ranges.get(index) {
            let has_gap = end.saturating_add(1) < first || last.saturating_add(1) < start;
            if has_gap {
                index += 1;
            } else {
                first = first.min(start);
                last = last.max(end);
                ranges.remove(index);
            }
        }
        let sorted_index = ranges.partition_point(|&(start, _)| start < first);
        ranges.insert(sorted_index, (first, last));
    }

    /// Returns true if every transaction of `other` is also in this set.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        other.0.iter().all(|(source, theirs)| {
            let ours = self.0.get(source).map_or(&[][..], Vec::as_slice);
            let is_covered = |&(first, last): &(u64, u64)| {
                ours.iter().any(|&(start, end)| start <= first && last <= end)
            };
            theirs.iter().all(is_covered)
        })
    }

    /// Returns one string for each source, in MySQL's notation: `UUID:1-5:7-9`.
    pub(crate) fn to_source_strings(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(source, ranges)| {
            let mut text = source.clone();
            for (first, last) in ranges {
                text = format!("{text}:{first}-{last}");
            }
            text
        })
    }
}

impl From<String> for GtidSet {
    fn from(text: String) -> Self {
        let mut set = Self::default();
        for part in text.split(',') {
            let Some((uuid, tags_and_ranges)) = part.trim().split_once(':') else { continue };
            let mut source = uuid.to_owned();
            for word in tags_and_ranges.split(':') {
                let (first, last) = word.split_once('-').unwrap_or((word, word));
                match (first.parse(), last.parse()) {
                    (Ok(first), Ok(last)) => set.add(source.clone(), (first, last)),
                    // A word that is not a range is a tag, which applies to the ranges after it.
                    _ => source = format!("{uuid}:{word}"),
                }
            }
        }
        set
    }
}

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_source_strings().collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gtid_sets_join_their_ranges_and_keep_tags_apart() {
        let set = |text: &str| GtidSet::from(text.to_owned());
        let mut ours = set("a:1-3:5:tag:1-9,\nb:7");
        assert!(!ours.contains(&set("a:3-5")));
        assert!(!ours.contains(&set("c:1")));

        ours.add("a".into(), (4, 4));
        assert!(ours.contains(&set("a:3-5:tag:8")));
        assert!(!ours.contains(&set("a:8")));
        assert_eq!(String::from(ours), "a:1-5,a:tag:1-9,b:7-7");
    }

    #[test]
    fn a_file_with_a_longer_number_comes_later() {
        let at = |file: &str, offset| BinlogPosition {
            file: file.into(),
            offset,
            ..BinlogPosition::default()
        };
        assert!(at("log.1000000", 4).includes(&at("log.999999", 900)));
        assert!(!at("log.000002", 4).includes(&at("log.000002", 5)));
    }
}
