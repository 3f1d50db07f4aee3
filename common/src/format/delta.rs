//! A delta: the upserts and deletes that turn a parent into its child, as plain records.

use rayon::prelude::*;

use super::{
    Segment, SegmentKind,
    segment::{items, push_item},
};
use crate::{Change, Error, Record, Result, Version, runtime::yield_cpu};

/// The size at which a body is closed. A node unpacks one in a single go, while reads may wait.
const BODY: usize = Segment::TARGET / 4;

type Item<'a> = (&'a [u8], Option<&'a [u8]>);

/// Changes in their stored form, before compression. Of two changes to a key, the later wins.
#[derive(Clone, Debug, Default)]
pub struct Delta {
    bodies: Vec<Vec<u8>>,
}

impl Delta {
    /// Adds an upsert, or a delete if there is no value.
    pub fn push(&mut self, key: &[u8], value: Option<&[u8]>) {
        match self.bodies.last_mut() {
            Some(body) if body.len() < BODY => push_item(body, (key, value)),
            _ => {
                self.bodies.push(Vec::new());
                self.push(key, value);
            }
        }
    }

    /// The size before compression.
    pub fn size(&self) -> usize {
        self.bodies.iter().map(Vec::len).sum()
    }

    /// Compresses the changes into the run of `version`.
    pub fn encode(&self, version: Version) -> Result<Vec<Segment>> {
        let seal = |(at, body): (usize, &Vec<u8>)| {
            Segment::encode(SegmentKind::Delta, version, at as u32, body)
        };
        self.bodies.par_iter().enumerate().map(seal).collect()
    }

    /// Unpacks the segments of one or more deltas, oldest first.
    pub fn decode(segments: &[Segment]) -> Result<Self> {
        let bytes: usize = segments.iter().map(Segment::raw_len).sum();
        // Small segments are not worth a thread each.
        let group = segments.len() * BODY / bytes.max(1);
        let bodies = segments
            .par_iter()
            .with_min_len(group.max(1))
            .inspect(|_| yield_cpu())
            .map(Segment::body);
        Ok(Self { bodies: bodies.collect::<Result<_>>()? })
    }

    /// The last change to each key, in hash order.
    pub fn changes(&self) -> Result<Vec<Change<'_>>> {
        let mut changes = Vec::new();
        for item in self.bodies.iter().flat_map(|body| items::<Item<'_>>(body)) {
            yield_cpu();
            let (key, value) = item?;
            if key.len() > Record::MAX_KEY {
                return Err(Error::corrupt("a delta holds a key that no page can"));
            }
            changes.push(Change::new(key, value));
        }
        changes.sort_by_key(Change::order);
        changes.dedup_by(|later, earlier| {
            let same = later.order() == earlier.order();
            if same {
                *earlier = *later;
            }
            same
        });
        Ok(changes)
    }
}
