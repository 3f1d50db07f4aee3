//! A publisher and a node on the embedded store, against a plain map.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};
use snapsync_collector::{Collection, LeaseGuard, Outcome, Policy, PublishContext, Publisher};
use snapsync_common::{DatasetName, Services, format::Indexes, store::EmbeddedStore};
use snapsync_node::{Node, NodeConfig};
use snapsync_tests::harness::until;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

#[derive(Clone, Debug)]
struct Step {
    /// Runs of keys, with their new value or none.
    edits: Vec<(u16, u16, Option<String>)>,
    from_a_fresh_publisher: bool,
    /// Whether the node gets to see this version before the next one comes.
    is_awaited: bool,
}

fn step() -> impl Strategy<Value = Step> {
    let length = prop_oneof![4 => 1..5_u16, 1 => 1..600_u16];
    let edit = (0..600_u16, length, option::weighted(0.7, "[a-cé0-9 ]{0,40}"));
    (vec(edit, 0..4), any::<bool>(), any::<bool>()).prop_map(
        |(edits, from_a_fresh_publisher, is_awaited)| Step {
            edits,
            from_a_fresh_publisher,
            is_awaited,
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
    fn any_publishes_leave_a_node_equal_to_a_map_with_only_live_pages(steps in vec(step(), 1..25)) {
        play(steps);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn play(steps: Vec<Step>) {
    let services = Services::new(Arc::new(EmbeddedStore::default()));
    let name: DatasetName = "map".parse().unwrap();
    let node = Node::new(NodeConfig::default(), services.clone());
    let running = node.clone();
    let _running =
        AbortOnDropHandle::new(tokio::spawn(
            async move { running.run(CancellationToken::new()).await },
        ));
    let (context, mut unguarded) = (PublishContext::new(services), Policy::default());
    unguarded.force = true;
    unguarded.indexes = Some(Indexes::new(vec!["text".into()], Vec::new()).unwrap());
    let fresh = || Publisher::new(context.clone(), name.clone(), unguarded.clone());
    let (mut publisher, mut map) = (fresh(), BTreeMap::new());

    for (number, step) in steps.iter().enumerate() {
        let before = map.clone();
        for (start, length, text) in &step.edits {
            for key in (*start..start + length).map(|key| format!("k{key}")) {
                match text {
                    Some(text) => map.insert(key, format!("{{\"text\":\"{text}\"}}")),
                    None => map.remove(&key),
                };
            }
        }
        if step.from_a_fresh_publisher {
            publisher = fresh();
        }
        let tenure = LeaseGuard::acquire(&context, &name).await.unwrap().unwrap();
        let collect = async { Collection::from_records(&map) };
        let published = publisher.publish(&tenure, collect).await.unwrap();
        tenure.release().await;
        assert_eq!(published.outcome == Outcome::Unchanged, number > 0 && map == before);

        if step.is_awaited || number + 1 == steps.len() {
            let version = || node.snapshot("map").ok().map(|held| held.stamp().version);
            until("the node follows", async || version() == Some(published.version)).await;
            assert_holds(&node, &map).await;
        }
    }
}

async fn assert_holds(node: &Node, map: &BTreeMap<String, String>) {
    let snapshot = node.snapshot("map").unwrap();
    let text = |bytes: Vec<u8>| String::from_utf8(bytes).unwrap();
    let listed =
        snapshot.table().entries_after(None).map(|e| (text(e.key.into()), text(e.value())));
    assert_eq!(&listed.collect::<BTreeMap<_, _>>(), map);
    for key in (0..1200).map(|key| format!("k{key}")) {
        assert_eq!(snapshot.get(&key).map(|record| text(record.to_vec())).as_ref(), map.get(&key));
    }
    let mut by_text = BTreeMap::<_, BTreeSet<_>>::new();
    for (key, record) in map {
        by_text.entry(record.split('"').nth(3).unwrap()).or_default().insert(key.into());
    }
    for (text, keys) in by_text.into_iter().filter(|(text, _)| !text.trim().is_empty()) {
        assert_eq!(
            snapshot
                .find("text", text)
                .unwrap()
                .map(|record| record.key())
                .collect::<BTreeSet<_>>(),
            keys
        );
    }
    let live = snapshot.table().pages().count() as u64;
    until("moka holds just the live pages", async || node.page_usage().0 == live).await;
}
