//! Chooses the names of keys so that a Cluster puts them in certain slots.
//!
//! If a key has text between its first `{` and the next `}`, only that hash tag decides its slot.

use redis::cluster_routing::Slot;

use super::{RedisUrl, Topology};

const SLOT_COUNT: u16 = 16_384;

impl RedisUrl {
    /// Returns a name for a key that one script can use together with `key`.
    ///
    /// That is `preferred`, unless a Cluster would put it in another slot. This happens if `key`
    /// has braces that are no hash tag. The name then starts with a tag for the slot of `key`.
    pub fn key_beside(&self, key: &str, preferred: String) -> String {
        let slot = Slot::for_key(key);
        if self.topology != Topology::Cluster || Slot::for_key(&preferred) == slot {
            return preferred;
        }
        format!("{}{preferred}", hash_tag_for(slot))
    }

    /// Returns `count` hash tags whose slots are evenly spread, or none if this is no Cluster.
    pub fn spread_hash_tags(&self, count: u16) -> Vec<String> {
        if self.topology != Topology::Cluster {
            return Vec::new();
        }
        let slots = (0..count).filter_map(|index| Slot::new(index * (SLOT_COUNT / count)));
        slots.map(hash_tag_for).collect()
    }
}

/// Returns the lowest number in braces that is a hash tag for `slot`.
fn hash_tag_for(slot: Slot) -> String {
    let mut tags = (0..u32::MAX).map(|number| format!("{{{number}}}"));
    tags.find(|tag| Slot::for_key(tag) == slot).expect("each slot has a number below 110,000")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gets_another_name_only_if_a_cluster_would_separate_it() {
        let single: RedisUrl = "redis://a".parse().unwrap();
        let cluster: RedisUrl = "redis+cluster://a:1".parse().unwrap();
        assert_eq!(single.key_beside("a}b", "a}b:x".into()), "a}b:x");
        assert_eq!(cluster.key_beside("ab", "{ab}:x".into()), "{ab}:x");
        for key in ["a{b", "a}b", "a{}b"] {
            let name = cluster.key_beside(key, format!("{key}:x"));
            assert_eq!(Slot::for_key(name), Slot::for_key(key));
        }
    }
}
