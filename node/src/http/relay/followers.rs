//! The last report of each node that follows this one.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use snapsync_common::format::{ReceivedReport, Report};
use tokio::time::Instant;

use crate::{
    Node,
    http::{ApiError, access::Access},
};

/// The most bytes that the reports of all followers with a full token have together.
const MAX_TRUSTED_BYTES: usize = 64 << 20;
/// The same for the followers with one reader's token.
const MAX_RESTRICTED_BYTES: usize = 4 << 20;
/// The most pairs of a node and a dataset in a report with a reader's token, since each is checked.
const MAX_RESTRICTED_ENTRIES: usize = 10_000;

/// Returns the most bytes that the reports with this kind of token may have, alone or together.
pub(in crate::http) fn max_report_bytes(access: Access<'_>) -> usize {
    if access.is_full() { MAX_TRUSTED_BYTES } else { MAX_RESTRICTED_BYTES }
}

/// The followers of one node. Each reader has its own list, so that it cannot touch another's.
#[derive(Debug, Default)]
pub(in crate::http) struct FollowerRegistry {
    /// The lists by the reader's name. Followers with a full token have no such name.
    lists: Mutex<BTreeMap<Option<String>, ReportList>>,
}

#[derive(Debug, Default)]
struct ReportList {
    by_key: BTreeMap<String, StoredReport>,
    bytes: usize,
}

#[derive(Debug)]
struct StoredReport {
    report: Report,
    received: Instant,
    bytes: usize,
}

impl FollowerRegistry {
    fn list(&self, access: Access<'_>) -> MappedMutexGuard<'_, ReportList> {
        let reader = match access {
            Access::Full => None,
            Access::Reader { name, .. } => Some(name.to_owned()),
        };
        MutexGuard::map(self.lists.lock(), |lists| lists.entry(reader).or_default())
    }

    /// Stores a report that had `bytes` bytes, and makes the node pass it on soon if it has news.
    pub(super) fn add(
        &self,
        node: &Node,
        access: Access<'_>,
        mut report: Report,
        bytes: usize,
    ) -> Result<(), ApiError> {
        let entries = report.followers.iter().map(|follower| follower.report.datasets.len());
        if !access.is_full() && entries.sum::<usize>() > MAX_RESTRICTED_ENTRIES {
            return Err(ApiError::too_large(format!(
                "with a reader's token, a relay's followers may have {MAX_RESTRICTED_ENTRIES} datasets together"
            )));
        }
        if report.name == node.state.name {
            return Err(ApiError::bad_request(
                "the follower has the same name as this node: give it its own with --name",
            ));
        }
        report.via = Some(node.state.name.clone());
        limit_to_rights(&mut report, node, access);
        for follower in &mut report.followers {
            follower.report.via.get_or_insert_with(|| report.name.clone());
            limit_to_rights(&mut follower.report, node, access);
        }

        let mut list = self.list(access);
        let previous = list.by_key.get(&report.key());
        let total_bytes = list.bytes + bytes - previous.map_or(0, |previous| previous.bytes);
        if total_bytes > max_report_bytes(access) {
            return Err(ApiError::busy("this node has no room for the reports of more followers"));
        }
        // A relay's report always differs, in the ages of its followers. It is therefore passed on
        // at once, and reports do not grow old on a long path.
        if previous.is_none_or(|previous| previous.report != report) {
            node.state.report_now.notify_one();
        }
        list.bytes = total_bytes;
        list.by_key.insert(report.key(), StoredReport { report, received: Instant::now(), bytes });
        Ok(())
    }

    pub(super) fn remove(&self, access: Access<'_>, key: &str) {
        let mut list = self.list(access);
        list.bytes -= list.by_key.remove(key).map_or(0, |removed| removed.bytes);
    }

    pub(super) fn remove_expired(&self) {
        for list in self.lists.lock().values_mut() {
            list.by_key.retain(|_, stored| stored.received.elapsed() <= stored.report.retention());
            list.bytes = list.by_key.values().map(|stored| stored.bytes).sum();
        }
    }

    /// Returns the reports of all nodes behind this one. After a loop, those may include its own.
    pub(in crate::http) fn reports(&self, own_name: &str) -> Vec<ReceivedReport> {
        let mut direct = Vec::new();
        for list in self.lists.lock().values() {
            direct.extend(list.by_key.values().map(|stored| ReceivedReport {
                age: stored.received.elapsed(),
                report: stored.report.clone(),
            }));
        }
        let mut all = ReceivedReport::flatten(direct);
        all.retain(|received| {
            received.report.name != own_name && received.age <= received.report.retention()
        });
        all
    }
}

/// Removes from a follower's report what it cannot know, or must not say.
fn limit_to_rights(report: &mut Report, node: &Node, access: Access<'_>) {
    // `--wait` must not wait for a dataset that can never reach the follower.
    report.follows_all &= node.follows_all() && access.is_full();
    if access.is_full() {
        return;
    }
    report.restricted = true;
    report.address = None;
    let known = node.state.datasets.load();
    let is_open = |name: &str| access.may_read(name) && known.contains_key(name);
    Arc::make_mut(&mut report.datasets).retain(|name, _| is_open(name.as_str()));
    report.clients.retain(|name, _| is_open(name.as_str()));
}
