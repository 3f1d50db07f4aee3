//! Places in a binlog.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

/// The end of a transaction, or of an event.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub(crate) file: String,
    pub(crate) offset: u64,
    /// The id of the server that began the file, and when. It tells files of one name apart.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) birth: Option<(u32, u32)>,
    /// The transactions so far, on a server that numbers them. These hold on any of its replicas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) gtids: Option<Gtids>,
}

impl Position {
    /// Whether everything up to `other` lies behind this one too.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        match (&self.gtids, &other.gtids) {
            (Some(ours), Some(theirs)) => ours.contains(theirs),
            // The number in a file's name outgrows its padding.
            _ => {
                (self.file.len(), &self.file, self.offset)
                    >= (other.file.len(), &other.file, other.offset)
            }
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.offset)
    }
}

/// A MySQL GTID set: for each `UUID` or `UUID:TAG`, ordered ranges of numbers with both ends included.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) struct Gtids(BTreeMap<String, Vec<(u64, u64)>>);

impl Gtids {
    pub(crate) fn add(&mut self, source: String, (mut first, mut last): (u64, u64)) {
        let ranges = self.0.entry(source).or_default();
        ranges.retain(|&(start, end)| {
            let is_apart = end.saturating_add(1) < first || last.saturating_add(1) < start;
            if !is_apart {
                (first, last) = (first.min(start), last.max(end));
            }
            is_apart
        });
        ranges.insert(ranges.partition_point(|range| range.0 < first), (first, last));
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        other.0.iter().all(|(source, theirs)| {
            let ours = self.0.get(source).map_or(&[][..], Vec::as_slice);
            theirs.iter().all(|part| ours.iter().any(|own| own.0 <= part.0 && part.1 <= own.1))
        })
    }

    /// Each source with its ranges, as MySQL writes them.
    pub(crate) fn parts(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(source, ranges)| {
            ranges
                .iter()
                .fold(source.clone(), |text, (first, last)| format!("{text}:{first}-{last}"))
        })
    }
}

impl From<String> for Gtids {
    fn from(text: String) -> Self {
        let mut set = Self::default();
        for (uuid, rest) in text.split(',').filter_map(|part| part.trim().split_once(':')) {
            let mut source = uuid.to_owned();
            for word in rest.split(':') {
                let (first, last) = word.split_once('-').unwrap_or((word, word));
                match first.parse().ok().zip(last.parse().ok()) {
                    Some(range) => set.add(source.clone(), range),
                    None => source = format!("{uuid}:{word}"),
                }
            }
        }
        set
    }
}

impl From<Gtids> for String {
    fn from(set: Gtids) -> Self {
        set.parts().collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gtid_sets_join_their_ranges_and_keep_tags_apart() {
        let set = |text: &str| Gtids::from(text.to_owned());
        let mut ours = set("a:1-3:5:tag:1-9,\nb:7");
        assert!(!ours.contains(&set("a:3-5")) && !ours.contains(&set("c:1")));
        ours.add("a".into(), (4, 4));
        assert!(ours.contains(&set("a:3-5:tag:8")) && !ours.contains(&set("a:8")));
        assert_eq!(String::from(ours), "a:1-5,a:tag:1-9,b:7-7");
    }

    #[test]
    fn a_longer_file_number_is_a_later_one() {
        let at = |file: &str, offset| Position { file: file.into(), offset, ..Position::default() };
        assert!(at("log.1000000", 4).covers(&at("log.999999", 900)));
        assert!(!at("log.000002", 4).covers(&at("log.000002", 5)));
    }
}
