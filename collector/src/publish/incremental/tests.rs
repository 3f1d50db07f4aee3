//! Tests of [`IncrementalPublisher`] on the embedded store.

use std::{sync::Arc, time::Duration};

use snapsync_common::{
    Clock, DatasetName, Error, History, LoadPath, Services, Timestamp, Version,
    format::{ChangeCounts, Manifest, Reason, Settings, delta::Delta},
    load::load_uncached,
    store::EmbeddedStore,
};
use tokio::time::sleep;

use crate::publish::{
    IncrementalPublisher, LeaseGuard, Operation, PublishContext, PublishError, PublishPolicy,
    Publisher,
};

/// One dataset in an embedded store.
struct Fixture {
    store: Arc<EmbeddedStore>,
    context: PublishContext,
    dataset: DatasetName,
}

impl Fixture {
    fn new() -> Self {
        let store = Arc::new(EmbeddedStore::default());
        let mut services = Services::new(store.clone());
        // With the wall clock stopped at zero, versions are numbered 1, 2, 3 and so on.
        services.clock = Clock::new(|| Timestamp(0));
        Self { store, context: PublishContext::new(services), dataset: "items".parse().unwrap() }
    }

    fn publisher(&self, owner: &str) -> IncrementalPublisher {
        let context = self.context.clone();
        IncrementalPublisher::new(context, self.dataset.clone(), owner.into(), Settings::default())
    }

    /// Returns a publisher that has published version 1, with the records `a` and `b`.
    async fn publisher_with_first_version(&self) -> IncrementalPublisher {
        let mut publisher = self.publisher("route one");
        let changes = delta(&[("a", Some(1)), ("b", Some(1))]);
        publisher.apply(changes, "first".into()).await.unwrap();
        publisher
    }

    /// Takes the lease by force, as an operator's command does.
    async fn take_lease(&self) -> LeaseGuard {
        LeaseGuard::force_acquire(&self.context, &self.dataset).await.unwrap()
    }

    async fn run_operation(&self, operation: Operation) {
        let lease = self.take_lease().await;
        let mut operator =
            Publisher::new(self.context.clone(), self.dataset.clone(), PublishPolicy::default());
        operator.run_operation(&lease, operation).await.unwrap();
        lease.release().await;
    }

    async fn history(&self) -> History {
        History::read(&*self.store, &self.dataset, Version(0)).await.unwrap()
    }

    async fn head(&self) -> Manifest {
        self.history().await.head().unwrap().unwrap().clone()
    }

    /// Returns the path that a starting node would load.
    async fn startup_path(&self) -> LoadPath {
        LoadPath::to(&self.head().await, None, &self.history().await).unwrap()
    }

    /// Asserts that a starting node would load exactly the `expected` records.
    async fn assert_records(&self, expected: &[(&str, u32)]) {
        let path = self.startup_path().await;
        let head = load_uncached(&*self.store, &self.dataset, &path, None).await.unwrap();
        assert_eq!(head.table().records(), expected.len() as u64);
        for &(key, number) in expected {
            let entry = head.table().get(key.as_bytes()).unwrap();
            assert_eq!(entry.value()[..], *value(number).as_bytes(), "{key}");
        }
    }
}

fn value(number: u32) -> String {
    format!(r#"{{"n":{number}}}"#)
}

/// Returns a delta that sets each key to a record with the given number, or deletes the key.
fn delta(changes: &[(&str, Option<u32>)]) -> Delta {
    let mut delta = Delta::default();
    for &(key, number) in changes {
        let value = number.map(value);
        delta.push(key.as_bytes(), value.as_deref().map(str::as_bytes));
    }
    delta
}

#[tokio::test(start_paused = true)]
async fn the_first_batch_is_a_snapshot_and_the_next_is_a_delta() {
    let fixture = Fixture::new();
    let mut publisher = fixture.publisher_with_first_version().await;
    let first = fixture.head().await;
    assert!(first.snapshot.is_some());
    assert_eq!(first.controls.owner.as_deref(), Some("route one"));

    let changes = delta(&[("a", Some(2)), ("b", None), ("c", Some(3)), ("unknown", None)]);
    publisher.apply(changes, "second".into()).await.unwrap();

    let second = fixture.head().await;
    assert!(second.delta.is_some());
    assert!(second.snapshot.is_none());
    assert_eq!(second.parent, Some(first.id()));
    assert_eq!(second.counts, ChangeCounts { added: 1, changed: 1, removed: 1 });
    assert_eq!(second.checkpoint.as_deref(), Some("second"));
    fixture.assert_records(&[("a", 2), ("c", 3)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_changes_nothing_makes_no_version() {
    let fixture = Fixture::new();
    let mut publisher = fixture.publisher_with_first_version().await;
    let first = fixture.head().await;

    publisher.apply(delta(&[]), "second".into()).await.unwrap();
    publisher.apply(delta(&[("a", Some(1)), ("unknown", None)]), "third".into()).await.unwrap();

    assert_eq!(fixture.head().await, first);
}

#[tokio::test(start_paused = true)]
async fn another_owner_is_refused_and_does_not_take_the_lease() {
    let fixture = Fixture::new();
    let mut publisher = fixture.publisher_with_first_version().await;

    let error = fixture.publisher("route two").open().await.unwrap_err();

    assert_eq!(error, PublishError::owned_by(&fixture.dataset, "route one"));
    publisher.heartbeat(true).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn only_the_first_open_takes_the_lease_by_force() {
    let fixture = Fixture::new();
    let mut old_run = fixture.publisher_with_first_version().await;

    let mut without_takeover = fixture.publisher("route one").without_takeover();
    assert_eq!(without_takeover.open().await.unwrap_err(), PublishError::Busy);

    let mut new_run = fixture.publisher("route one");
    new_run.open().await.unwrap();
    assert_eq!(old_run.heartbeat(true).await, Err(Error::Fenced.into()));
    assert_eq!(old_run.open().await.unwrap_err(), PublishError::Busy);
}

#[tokio::test(start_paused = true)]
async fn a_paused_dataset_is_refused_until_it_is_resumed() {
    let fixture = Fixture::new();
    let mut publisher = fixture.publisher_with_first_version().await;

    fixture.run_operation(Operation::Pause).await;
    assert_eq!(publisher.heartbeat(true).await, Err(Error::Fenced.into()));
    let error = publisher.apply(delta(&[("a", Some(2))]), "second".into()).await.unwrap_err();
    assert!(matches!(&error, PublishError::Refused(why) if why.contains("is paused")), "{error}");
    fixture.assert_records(&[("a", 1), ("b", 1)]).await;

    fixture.run_operation(Operation::Resume).await;
    publisher.apply(delta(&[("a", Some(2))]), "second".into()).await.unwrap();
    fixture.assert_records(&[("a", 2), ("b", 1)]).await;
}

#[tokio::test(start_paused = true)]
async fn the_records_and_the_checkpoint_are_restored_after_a_flush() {
    let fixture = Fixture::new();
    let mut publisher = fixture.publisher_with_first_version().await;

    fixture.store.flush();
    assert_eq!(publisher.heartbeat(true).await, Err(Error::Fenced.into()));
    publisher.open().await.unwrap();

    let restored = fixture.head().await;
    assert_eq!(restored.version, Version(2));
    assert_eq!(restored.reason, Reason::Restored);
    assert_eq!(restored.checkpoint.as_deref(), Some("first"));
    assert_eq!(restored.controls.owner.as_deref(), Some("route one"));
    fixture.assert_records(&[("a", 1), ("b", 1)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_detects_a_lost_commit_and_the_next_open_restores_it() {
    let fixture = Fixture::new();
    let mut publisher = fixture.publisher_with_first_version().await;
    let dump = fixture.store.dump();
    publisher.apply(delta(&[("a", Some(2))]), "second".into()).await.unwrap();

    // The dump contains the lease, so renewing it does not reveal the restart.
    fixture.store.restart(dump);
    let error = publisher.heartbeat(true).await.unwrap_err();
    assert!(matches!(error, PublishError::Store(Error::Corrupt(_))), "{error}");
    publisher.open().await.unwrap();

    let restored = fixture.head().await;
    assert_eq!(restored.version, Version(3));
    assert_eq!(restored.checkpoint.as_deref(), Some("second"));
    fixture.assert_records(&[("a", 2), ("b", 1)]).await;
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_is_added_when_the_deltas_have_grown() {
    let fixture = Fixture::new();
    let mut publisher = fixture.publisher_with_first_version().await;
    let mut publish_versions = async |versions| {
        for number in versions {
            publisher.apply(delta(&[("a", Some(number))]), number.to_string()).await.unwrap();
        }
        // The sleep lets a background snapshot finish, and the heartbeat commits it.
        sleep(Duration::from_secs(1)).await;
        publisher.heartbeat(true).await.unwrap();
    };

    publish_versions(2..=100).await;
    assert_eq!(fixture.startup_path().await.deltas.len(), 99);

    publish_versions(101..=150).await;
    let snapshot = fixture.startup_path().await.snapshot.unwrap();
    assert!(snapshot.version > Version(100));
    assert_eq!(fixture.head().await.version, Version(150));
    fixture.assert_records(&[("a", 150), ("b", 1)]).await;
    // The previous chain stays, for nodes that are slightly behind.
    assert!(fixture.history().await.can_restore(Version(2)));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_does_not_answer_its_notice_delays_no_version() {
    let frozen_node = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut fixture = Fixture::new();
    let url = format!("http://{}", frozen_node.local_addr().unwrap());
    fixture.context.notify = vec![url.parse().unwrap()];
    let mut publisher = fixture.publisher_with_first_version().await;

    // The clock is paused, so it advances only while the publisher waits for a timer.
    let started = tokio::time::Instant::now();
    for value in 2..6 {
        publisher.apply(delta(&[("a", Some(value))]), "later".into()).await.unwrap();
    }
    assert_eq!(started.elapsed(), Duration::ZERO);

    // The later versions are announced after the first notice has timed out.
    tokio::time::resume();
    let _first = frozen_node.accept().await.unwrap();
    let second = tokio::time::timeout(Duration::from_secs(60), frozen_node.accept()).await;
    assert!(second.is_ok());
}
