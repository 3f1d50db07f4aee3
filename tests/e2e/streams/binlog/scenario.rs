//! Helpers for tests that run several short scenarios on one database server.

use serde_json::Value;
use snapsync_tests::harness::{Process, TestEnv};

use crate::{
    streams::support::{Shop, route_config, wait_for_backfill, wait_for_dataset},
    support::LAB,
};

/// Creates the table `t` with two rows.
pub(super) const SMALL_TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, val VARCHAR(20)); \
                                      INSERT INTO t VALUES (1, 'one'), (2, 'two')";
/// The settings of a route that follows the table `t`.
pub(super) const FOLLOW_T: &str = "table = 'shop.t'\nkey = 'id'";

impl Shop {
    /// Starts again with an empty Redis, and with only the tables that `sql` creates.
    ///
    /// The config has one route, `out`, which has `settings` and fills the dataset `out`.
    pub(super) async fn reset(&mut self, sql: &str, settings: &str) {
        self.env = TestEnv::start(LAB).await;
        self.execute("DROP DATABASE shop; CREATE DATABASE shop CHARSET utf8mb4").await;
        self.execute(&format!("SET NAMES utf8mb4, autocommit = 1; {sql}")).await;
        self.configure(&route_config("out", &format!("{settings}\ntarget.dataset = 'out'")));
    }

    /// Does the same as [`reset`](Self::reset), starts the stream, and waits for its backfill.
    pub(super) async fn follow(&mut self, sql: &str, settings: &str) -> Process {
        self.reset(sql, settings).await;
        let stream = self.start_stream().await;
        wait_for_backfill(&self.env, "out").await;
        stream
    }

    /// Waits until the dataset `out` has exactly the rows of `query`.
    pub(super) async fn wait_for_rows_of(&self, query: &str) {
        wait_for_dataset(&self.env, "out", &self.query(query).await).await;
    }

    /// Returns the records of a dataset, sorted by their JSON text.
    pub(super) async fn records(&self, dataset: &str) -> Vec<Value> {
        let export = self.env.run(&format!("export {dataset}")).await.stdout;
        let mut lines: Vec<_> = export.lines().collect();
        lines.sort_unstable();
        lines.into_iter().map(|line| line.parse().unwrap()).collect()
    }
}
