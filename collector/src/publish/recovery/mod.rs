//! Finds out the true state of a dataset, and restores its newest version if the store has lost it.
//!
//! Redis may lose data at any time, so a publisher does not rely on it alone. It also uses its own
//! memory, and the reports in which nodes say which version they serve.
//!
//! - `head` reads the store's newest version, and checks that it is complete.
//! - `report_cache` reads the nodes' reports, and asks the nodes for new ones.
//! - `node_reports` interprets those reports for one dataset.
//! - `state` combines all of this into a [`DatasetState`].
//! - `restore` has the publisher's methods that read that state and repair the store.

mod head;
mod node_reports;
mod report_cache;
mod restore;
mod state;

pub(crate) use self::report_cache::REPORT_CACHE_TTL;
pub(super) use self::{
    node_reports::NodeReports,
    report_cache::{ReportCache, Reports},
    state::DatasetState,
};
