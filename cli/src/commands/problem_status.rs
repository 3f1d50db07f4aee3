//! The part of `status` about problems that belong to no published dataset.

use std::{collections::BTreeMap, time::Duration};

use serde::Serialize;
use snapsync_common::{
    Clock, DatasetName, Result,
    overview::Overview,
    problems::{CollectionFailure, RefusedConfig},
    store::Store,
};

use crate::output::printable;

/// How long the failure of a dataset that was never published is shown. No command removes such a
/// dataset, whose name may have been a typo.
const MAX_UNPUBLISHED_AGE: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Serialize)]
pub(super) struct Problems {
    /// The datasets that have no version, because their collections fail.
    unpublished: BTreeMap<DatasetName, CollectionFailure>,
    refused_configs: Vec<RefusedConfig>,
}

impl Problems {
    /// Reads the problems. Those of the datasets in `overview` are added to that instead.
    pub(super) async fn read(store: &dyn Store, overview: &mut Overview) -> Result<Self> {
        let now = store.time().await?.unwrap_or_else(|| Clock::system().now());
        let mut unpublished = CollectionFailure::read_all(store).await?;
        overview.add_collection_errors(&unpublished);
        unpublished.retain(|name, failure| {
            !overview.datasets.contains_key(name) && now.since(failure.time) < MAX_UNPUBLISHED_AGE
        });
        Ok(Self { unpublished, refused_configs: RefusedConfig::read_all(store, now).await? })
    }

    /// Returns a line for each problem, or `None` if there is none.
    pub(super) fn describe(&self) -> Option<String> {
        let mut lines = Vec::new();
        for (name, CollectionFailure { error, .. }) in &self.unpublished {
            lines.push(format!("{name} has no version, and its collections are failing: {error}"));
        }
        for RefusedConfig { host, error, .. } in &self.refused_configs {
            lines.push(format!("The config on {host} was refused, and the old one stays: {error}"));
        }
        let lines: Vec<_> = lines.iter().map(|line| printable(line)).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}
