//! The contract of [`NodeRegistry`].

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    format::Report,
    store::{Lease, NodeRegistry},
};

/// Must run after the test that waits for a lease to expire.
pub(super) async fn uptime_includes_the_wait_for_a_lease_to_expire(store: &dyn NodeRegistry) {
    assert!(store.uptime().await.unwrap() > Lease::TTL / 2);
}

pub(super) async fn a_report_replaces_the_last_one_of_its_node(store: &dyn NodeRegistry) {
    let report = |name: &str, address: &str| Report {
        name: name.into(),
        address: address.parse().ok(),
        ..Report::default()
    };
    let old_a = report("a", "");
    let new_a = report("a", "http://a.invalid");
    let b = report("b", "");
    for report in [&b, &old_a, &new_a] {
        store.put_report(report).await.unwrap();
    }
    sleep(Duration::from_millis(20)).await;

    let all_received = store.reports().await.unwrap();
    for received in &all_received {
        assert!(received.is_live());
        assert!(received.age >= Duration::from_millis(19));
    }
    let reports: Vec<_> = all_received.iter().map(|received| &received.report).collect();
    assert_eq!(reports, [&new_a, &b]);

    store.delete_report("a").await.unwrap();
    let remaining = store.reports().await.unwrap();
    assert_eq!(remaining.len(), 1);
    assert_eq!(remaining[0].report, b);
}
