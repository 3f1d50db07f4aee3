//! A property test that compares a publisher and a node on the embedded store with a plain map.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};
use snapsync_collector::{
    Collection, LeaseGuard, Outcome, PublishContext, PublishPolicy, Publisher,
};
use snapsync_common::{DatasetName, Services, format::Indexes, store::EmbeddedStore};
use snapsync_node::{Node, NodeConfig, Snapshot};
use snapsync_tests::harness::wait_until;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

/// An edit starts below this key number, and covers fewer keys than this.
const EDIT_LIMIT: u16 = 600;

/// The expected records as JSON, by key.
type Model = BTreeMap<String, String>;

/// A change to a range of keys.
#[derive(Clone, Debug)]
struct Edit {
    first_key: u16,
    key_count: u16,
    /// The new value of the field `text`, or `None` to delete the keys.
    text: Option<String>,
}

impl Edit {
    fn apply(&self, model: &mut Model) {
        for number in self.first_key..self.first_key + self.key_count {
            let key = format!("k{number}");
            match &self.text {
                Some(text) => model.insert(key, format!("{{\"text\":\"{text}\"}}")),
                None => model.remove(&key),
            };
        }
    }
}

/// One publish.
#[derive(Clone, Debug)]
struct Step {
    edits: Vec<Edit>,
    uses_new_publisher: bool,
    /// Whether the node gets time to load this version before the next one is published.
    waits_for_node: bool,
}

fn any_edit() -> impl Strategy<Value = Edit> {
    let key_count = prop_oneof![4 => 1..5_u16, 1 => 1..EDIT_LIMIT];
    let text = option::weighted(0.7, "[a-cé0-9 ]{0,40}");
    (0..EDIT_LIMIT, key_count, text).prop_map(|(first_key, key_count, text)| Edit {
        first_key,
        key_count,
        text,
    })
}

fn any_step() -> impl Strategy<Value = Step> {
    (vec(any_edit(), 0..4), any::<bool>(), any::<bool>()).prop_map(
        |(edits, uses_new_publisher, waits_for_node)| Step {
            edits,
            uses_new_publisher,
            waits_for_node,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_node_equals_the_published_map_and_keeps_no_unused_pages(steps in vec(any_step(), 1..25)) {
        run_steps(steps);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run_steps(steps: Vec<Step>) {
    let services = Services::new(Arc::new(EmbeddedStore::default()));
    let node = Node::new(NodeConfig::default(), services.clone());
    let follower = node.clone();
    let task = tokio::spawn(async move { follower.run(CancellationToken::new()).await });
    let _task = AbortOnDropHandle::new(task);

    let name: DatasetName = "map".parse().unwrap();
    let context = PublishContext::new(services);
    let mut policy = PublishPolicy::default();
    // Random edits would trip the guards.
    policy.force = true;
    policy.indexes = Some(Indexes::new(&["text".parse().unwrap()], &[], &[]).unwrap());
    let new_publisher = || Publisher::new(context.clone(), name.clone(), policy.clone());
    let mut publisher = new_publisher();
    let mut model = Model::new();

    for (index, step) in steps.iter().enumerate() {
        let before = model.clone();
        for edit in &step.edits {
            edit.apply(&mut model);
        }
        if step.uses_new_publisher {
            publisher = new_publisher();
        }
        let lease = LeaseGuard::acquire(&context, &name).await.unwrap().unwrap();
        let collect = async { Collection::from_records(&model) };
        let published = publisher.publish(&lease, collect).await.unwrap();
        lease.release().await;
        assert_eq!(published.outcome == Outcome::Unchanged, index > 0 && model == before);

        if step.waits_for_node || index + 1 == steps.len() {
            wait_until("the node follows", async || {
                node.snapshot("map").is_ok_and(|current| current.version() == published.version)
            })
            .await;
            let snapshot = node.snapshot("map").unwrap();
            assert_records_match(&snapshot, &model);
            assert_index_matches(&snapshot, &model);
            let used_pages = snapshot.table().pages().count() as u64;
            wait_until("only the used pages remain", async || node.page_usage().0 == used_pages)
                .await;
        }
    }
}

fn assert_records_match(snapshot: &Snapshot, model: &Model) {
    let utf8 = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    let entries = snapshot.table().entries_after(None);
    let listed: Model =
        entries.map(|entry| (utf8(entry.key.into()), utf8(entry.value()))).collect();
    assert_eq!(&listed, model);
    for number in 0..2 * EDIT_LIMIT {
        let key = format!("k{number}");
        let record = snapshot.get(&key).map(|record| utf8(record.to_vec()));
        assert_eq!(record.as_ref(), model.get(&key));
    }
}

fn assert_index_matches(snapshot: &Snapshot, model: &Model) {
    let mut keys_by_text = BTreeMap::<_, BTreeSet<_>>::new();
    for (key, record) in model {
        let text = record.split('"').nth(3).unwrap();
        // Blank values are not indexed.
        if !text.trim().is_empty() {
            keys_by_text.entry(text).or_default().insert(key.into());
        }
    }
    for (text, keys) in keys_by_text {
        let matches = snapshot.find("text", text).unwrap();
        assert_eq!(matches.map(|record| record.key()).collect::<BTreeSet<_>>(), keys);
    }
}
