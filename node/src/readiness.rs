//! Decides when a node has enough data to take traffic.

use std::collections::BTreeSet;

use snapsync_common::DatasetName;

use crate::memory::DatasetMap;

/// Returns true if a node with these `datasets` can become ready.
///
/// Every dataset in `configured` must be loaded. A node with no configured datasets follows all of
/// them, and needs only one to be loaded, so that one broken dataset cannot keep it from starting.
/// In both cases, the first attempt to load each known dataset must have ended.
pub(crate) fn has_required_data(configured: &BTreeSet<DatasetName>, datasets: &DatasetMap) -> bool {
    let has_loaded_enough = if configured.is_empty() {
        datasets.values().any(|dataset| dataset.is_loaded())
    } else {
        configured.iter().all(|name| datasets.get(name).is_some_and(|dataset| dataset.is_loaded()))
    };
    has_loaded_enough && datasets.values().all(|dataset| dataset.status.lock().first_attempt_ended)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{Snapshot, memory::Dataset, testing::first_version};

    #[derive(Clone, Copy, PartialEq)]
    enum Load {
        InProgress,
        Failed,
        Succeeded,
    }

    fn is_ready(configured: &[&str], loads: &[(&str, Load)]) -> bool {
        let configured = configured.iter().map(|name| name.parse().unwrap()).collect();
        let mut datasets = DatasetMap::new();
        for &(name, load) in loads {
            let dataset = Dataset::new(name.parse().unwrap());
            if load == Load::Succeeded {
                dataset.switch_to(Snapshot::new(first_version(&[("a", "{}")], &[]), None));
            }
            dataset.status.lock().first_attempt_ended = load != Load::InProgress;
            datasets.insert(dataset.name.clone(), Arc::new(dataset));
        }
        has_required_data(&configured, &datasets)
    }

    #[test]
    fn a_node_without_data_is_not_ready() {
        assert!(!is_ready(&[], &[]));
        assert!(!is_ready(&[], &[("a", Load::Failed)]));
    }

    #[test]
    fn every_configured_dataset_must_be_loaded() {
        assert!(!is_ready(&["a", "b"], &[("a", Load::Succeeded)]));
        assert!(!is_ready(&["a", "b"], &[("a", Load::Succeeded), ("b", Load::Failed)]));
        assert!(is_ready(&["a", "b"], &[("a", Load::Succeeded), ("b", Load::Succeeded)]));
    }

    #[test]
    fn a_node_that_follows_everything_waits_for_each_first_attempt_but_accepts_a_failure() {
        assert!(!is_ready(&[], &[("a", Load::Succeeded), ("b", Load::InProgress)]));
        assert!(is_ready(&[], &[("a", Load::Succeeded), ("b", Load::Failed)]));
    }
}
