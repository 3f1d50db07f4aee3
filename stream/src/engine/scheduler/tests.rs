//! Tests of the key queue.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::Instant;

use super::*;
use crate::{
    config::{FlowControl, Rate},
    model::{KeyOperation, RowAction},
};

/// The tenant number that stands for the resync's lane.
const RESYNC: u8 = 3;

#[derive(Clone, Debug)]
enum Step {
    Change { key: u8, tenant: u8 },
    Take { limit: usize, may_send_overflow_batch: bool },
    Finish { request: usize, is_delivered: bool },
    Wait { millis: u64 },
}

fn step() -> impl Strategy<Value = Step> {
    let change = (0..12_u8, 0..4_u8).prop_map(|(key, tenant)| Step::Change { key, tenant });
    let take = (1..6_usize, any::<bool>())
        .prop_map(|(limit, may_send_overflow_batch)| Step::Take { limit, may_send_overflow_batch });
    let finish = any::<(usize, bool)>()
        .prop_map(|(request, is_delivered)| Step::Finish { request, is_delivered });
    let wait = (0..700_u64).prop_map(|millis| Step::Wait { millis });
    prop_oneof![4 => change, 2 => take, 2 => finish, 1 => wait]
}

/// Returns enough successful steps to deliver whatever is left in the queue.
fn draining_steps() -> impl Iterator<Item = Step> {
    let round = [
        Step::Wait { millis: 1000 },
        Step::Take { limit: 5, may_send_overflow_batch: true },
        Step::Finish { request: 0, is_delivered: true },
    ];
    round.into_iter().cycle().take(300)
}

/// Returns a change that has `number` as its value, as its guard and as an old location.
fn change(key: impl ToString, tenant: u8, number: usize, now: Instant) -> QueueItem<usize> {
    let text = number.to_string();
    let operation = KeyOperation::new(RowAction::Put(text.clone().into()), vec![text.into()]);
    let lane =
        if tenant == RESYNC { Lane::Resync } else { Lane::Tenant(tenant.to_string().into()) };
    QueueItem { key: key.to_string().into(), operation, lane, guard: number, changed_at: now }
}

/// Returns the numbers of the changes that were merged into `item`.
fn merged_numbers(item: &QueueItem<usize>) -> BTreeSet<usize> {
    item.operation.old_locations.iter().map(|number| number.parse().unwrap()).collect()
}

fn flow(has_window: bool) -> FlowControl {
    FlowControl {
        window: has_window.then(|| toml::from_str("keys = 5").unwrap()),
        tenant_rate: Some(Rate(3.0)),
        slow_tenants: ["0".into()].into(),
        ..FlowControl::default()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nothing_is_lost_and_no_key_is_in_flight_twice(
        steps in prop::collection::vec(step(), 0..200),
        has_window: bool,
    ) {
        let mut queue = KeyQueue::new();
        let flow = flow(has_window);
        let mut now = Instant::now();
        let mut source = BTreeMap::new();
        let mut target = BTreeMap::new();
        let mut requests: Vec<Vec<QueueItem<usize>>> = Vec::new();
        let mut undelivered = BTreeSet::new();
        for (number, step) in steps.into_iter().chain(draining_steps()).enumerate() {
            match step {
                Step::Change { key, tenant } => {
                    let item = change(key, tenant, number, now);
                    source.insert(item.key.clone(), item.operation.action.clone());
                    undelivered.insert(number);
                    queue.enqueue(item, &flow);
                }
                Step::Take { limit, may_send_overflow_batch } => {
                    let items = queue.take(limit, may_send_overflow_batch, &flow).items;
                    prop_assert!(items.len() <= limit);
                    if !items.is_empty() {
                        requests.push(items);
                    }
                    let keys: Vec<_> = requests.iter().flatten().map(|item| &item.key).collect();
                    prop_assert_eq!(keys.len(), keys.iter().collect::<BTreeSet<_>>().len());
                }
                Step::Finish { request, is_delivered } if !requests.is_empty() => {
                    for item in requests.remove(request % requests.len()) {
                        let merged = merged_numbers(&item);
                        prop_assert_eq!(merged.first(), Some(&item.guard));
                        if is_delivered {
                            undelivered.retain(|number| !merged.contains(number));
                            queue.complete(&item.key, &flow, now);
                            target.insert(item.key, item.operation.action);
                        } else {
                            queue.requeue(item, &flow);
                        }
                    }
                }
                Step::Finish { .. } => {}
                Step::Wait { millis } => {
                    now += Duration::from_millis(millis);
                    queue.remove_idle_lanes(now);
                }
            }
            queue.advance(&flow, now);
        }
        prop_assert_eq!(source, target);
        prop_assert_eq!((undelivered.len(), queue.len(), queue.bytes()), (0, 0, 0));
    }

    #[test]
    fn no_tenant_starves_behind_a_flood(
        flooding in 0..4_u8,
        waiting in 0..4_u8,
        limit in 1..40_usize,
    ) {
        prop_assume!(flooding != waiting);
        let mut queue = KeyQueue::new();
        let now = Instant::now();
        let flow = FlowControl { slow_tenants: ["0".into()].into(), ..FlowControl::default() };
        for number in 0..2000 {
            queue.enqueue(change(number, flooding, number, now), &flow);
        }
        queue.enqueue(change("small", waiting, 0, now), &flow);
        let mut batches = std::iter::repeat_with(|| queue.take(limit, true, &flow).items).take(8);
        prop_assert!(batches.any(|items| items.iter().any(|item| &*item.key == "small")));
    }
}

#[test]
fn a_tenant_past_its_rate_moves_to_the_overflow_lane_and_another_tenant_does_not() {
    let mut queue = KeyQueue::new();
    let flow = flow(false);
    let now = Instant::now();
    for number in 0..99 {
        queue.enqueue(change(number, 1, number, now), &flow);
    }
    queue.enqueue(change(99, 2, 99, now), &flow);

    let normal = queue.take(100, true, &flow);
    assert_eq!((normal.items.len(), &*normal.items[0].key, normal.is_overflow), (1, "99", false));
    assert!(!queue.is_ready(false));
    assert_eq!(queue.take(100, true, &flow).items.len(), 99);
    queue.remove_idle_lanes(now + Duration::from_secs(6));
    assert_eq!(queue.lanes(&flow).count(), 0);
}

#[test]
fn a_window_closes_by_time_or_by_count() {
    let mut queue = KeyQueue::new();
    let flow = FlowControl { tenant_rate: None, ..flow(true) };
    let now = Instant::now();
    let later = now + Duration::from_secs(1);
    let mut merged = 0;
    for number in 0..9 {
        merged += usize::from(queue.enqueue(change(number % 4, 1, 0, now), &flow));
    }
    assert_eq!(merged, 5);
    assert_eq!(queue.advance(&flow, now), Some(later));
    assert!(!queue.is_ready(true));
    assert_eq!(queue.advance(&flow, later), None);
    assert_eq!(queue.take(9, true, &flow).items.len(), 4);

    for key in 10..15 {
        queue.enqueue(change(key, 1, 0, later), &flow);
    }
    assert_eq!(queue.advance(&flow, later), None);
    assert_eq!(queue.take(9, true, &flow).items.len(), 5);
}
