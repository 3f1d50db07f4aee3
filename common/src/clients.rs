//! Combines what the nodes report about the clients of their change feeds.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{
    DatasetName, History, Timestamp, Version, format::ClientReport, store::ReceivedReport,
};

/// All processes that follow datasets under one name.
#[derive(Clone, Debug, Serialize)]
pub struct ClientView {
    /// The name that the client gives.
    pub name: String,
    /// Its progress in each dataset that it follows.
    pub datasets: BTreeMap<DatasetName, ClientProgress>,
}

/// How a client's version compares with the head. Of several processes, it describes the worst.
#[derive(Clone, Debug, Serialize)]
pub struct ClientProgress {
    /// The version that the client serves.
    pub version: Option<Version>,
    /// `current`, `staged`, `behind`, `rejected`, `loading`, `ahead` or `silent`.
    pub state: &'static str,
    /// The age of the oldest version that is newer than the client's.
    pub lag_seconds: u64,
    /// Which version the client has rejected, and why.
    pub error: Option<String>,
    /// How many live processes have this name.
    pub processes: usize,
    /// How many others have recently stopped asking, without having said that they were leaving.
    pub silent_processes: usize,
}

/// Returns one report for each process that follows `dataset` on a live node.
///
/// A process that has moved to another node is listed by both for a while. It never goes
/// backwards, so the report with the highest version is the newest.
pub fn client_processes<'a>(
    reports: impl IntoIterator<Item = &'a ReceivedReport>,
    dataset: &DatasetName,
) -> Vec<ClientReport> {
    let progress = |client: &ClientReport| {
        (client.version, client.rejected.as_ref().map(|rejection| rejection.version))
    };
    let live_nodes = reports.into_iter().filter(|received| received.is_live());
    let clients = live_nodes.filter_map(|received| received.report.clients.get(dataset)).flatten();
    let mut processes = BTreeMap::new();
    for client in clients {
        let known = processes.entry((&client.name, &client.instance)).or_insert(client.clone());
        let silent = known.silent && client.silent;
        let absent = known.absent && client.absent;
        let sent_staged = known.sent_staged.max(client.sent_staged);
        if progress(client) > progress(known) {
            known.clone_from(client);
        }
        known.silent = silent;
        known.absent = absent;
        known.sent_staged = sent_staged;
    }
    processes.into_values().collect()
}

impl ClientView {
    /// Returns the clients of all datasets in `histories`, by name.
    pub(crate) fn all(
        reports: &[ReceivedReport],
        histories: &BTreeMap<DatasetName, History>,
        now: Timestamp,
    ) -> Vec<Self> {
        let mut by_name = BTreeMap::<String, BTreeMap<_, _>>::new();
        for (dataset, history) in histories {
            let processes = client_processes(reports, dataset);
            for namesakes in processes.chunk_by(|a, b| a.name == b.name) {
                let progress = ClientProgress::new(namesakes, history, now);
                let datasets = by_name.entry(namesakes[0].name.clone()).or_default();
                datasets.insert(dataset.clone(), progress);
            }
        }
        by_name.into_iter().map(|(name, datasets)| Self { name, datasets }).collect()
    }
}

impl ClientProgress {
    fn new(processes: &[ClientReport], history: &History, now: Timestamp) -> Self {
        // A silent process has usually been replaced, so it counts only if there is no other.
        let worst = processes
            .iter()
            .max_by_key(|client| {
                (!client.silent, client.rejected.is_some(), Reverse(client.version))
            })
            .expect("a name has at least one process");
        let first_missing = history.first_after(worst.version);
        let state = if worst.silent {
            "silent"
        } else if worst.rejected.is_some() {
            "rejected"
        } else if worst.version.is_none() {
            "loading"
        } else if first_missing.is_some() {
            "behind"
        } else if worst.version == history.head_version() {
            "current"
        } else if worst.version == history.rollout().map(|rollout| rollout.staged.version) {
            "staged"
        } else {
            "ahead"
        };
        Self {
            version: worst.version,
            state,
            lag_seconds: first_missing.map_or(0, |manifest| now.since(manifest.time).as_secs()),
            error: worst.rejected.as_ref().map(ToString::to_string),
            processes: processes.iter().filter(|client| !client.silent).count(),
            silent_processes: processes.iter().filter(|client| client.silent).count(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::format::{Rejection, Report};

    fn client(instance: &str, version: u64) -> ClientReport {
        ClientReport {
            name: "api".into(),
            instance: instance.into(),
            version: Some(Version(version)),
            ..ClientReport::default()
        }
    }

    fn node(age_seconds: u64, clients: &[ClientReport]) -> ReceivedReport {
        let clients = BTreeMap::from([("plans".parse().unwrap(), clients.to_vec())]);
        let report = Report { clients, ..Report::default() };
        ReceivedReport { age: Duration::from_secs(age_seconds), report }
    }

    #[test]
    fn a_process_on_two_nodes_counts_once_and_one_on_a_silent_node_not_at_all() {
        let left_behind = ClientReport { silent: true, ..client("a", 1) };
        let reports = [
            node(0, &[left_behind, client("b", 1)]),
            node(0, &[client("a", 2)]),
            node(60, &[client("c", 1)]),
        ];
        let processes = client_processes(&reports, &"plans".parse().unwrap());
        assert_eq!(processes, [client("a", 2), client("b", 1)]);
    }

    #[test]
    fn a_name_shows_its_worst_live_process() {
        let rejection = Rejection { version: Version(4), reason: "a price is 0".into() };
        let rejecting = ClientReport { rejected: Some(rejection), ..client("a", 3) };
        let silent = ClientReport { silent: true, ..client("b", 1) };
        let processes = [rejecting, silent, client("c", 4)];

        let progress = ClientProgress::new(&processes, &History::default(), Timestamp(0));
        assert_eq!((progress.state, progress.processes), ("rejected", 2));
        assert_eq!(progress.error.unwrap(), "rejected version 4: a price is 0");
    }
}
