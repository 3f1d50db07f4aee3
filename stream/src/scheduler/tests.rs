use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use proptest::{prelude::*, test_runner::RngSeed};
use tokio::time::Instant;

use super::*;
use crate::{
    config::{Flow, Priority, Rate},
    work::{Action, Work},
};

#[derive(Clone, Debug)]
enum Step {
    Change { key: u8, tenant: u8 },
    Take { limit: usize, may_overflow: bool },
    End { flight: usize, is_delivered: bool },
    Wait(u64),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..12_u8, 0..4_u8).prop_map(|(key, tenant)| Step::Change { key, tenant }),
        2 => (1..6_usize, any::<bool>()).prop_map(|(limit, may_overflow)| Step::Take { limit, may_overflow }),
        2 => any::<(usize, bool)>().prop_map(|(flight, is_delivered)| Step::End { flight, is_delivered }),
        1 => (0..700_u64).prop_map(Step::Wait),
    ]
}

/// A change that carries its own number as its value, its mark and a former place.
fn change(key: impl ToString, tenant: u8, number: usize, now: Instant) -> Item<usize> {
    let work = Work::new(Action::Put(number.to_string().into()), vec![number.to_string().into()]);
    let lane = if tenant == 3 { Lane::Resync } else { Lane::Tenant(tenant.to_string().into()) };
    Item { key: key.to_string().into(), work, lane, mark: number, changed: now }
}

fn flow(window: bool) -> Flow {
    let window = window.then(|| toml::from_str("keys = 5").unwrap());
    Flow { window, tenant_rate: Some(Rate(3.0)), slow: ["0".into()].into(), ..Flow::default() }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn nothing_is_lost_and_no_key_is_in_flight_twice(steps in prop::collection::vec(step(), 0..200), window: bool) {
        let (mut queue, flow, mut now) = (Queue::new(), flow(window), Instant::now());
        let (mut source, mut target, mut flights) = (BTreeMap::new(), BTreeMap::new(), Vec::<Vec<Item<usize>>>::new());
        let mut undelivered = BTreeSet::new();
        let calm = [Step::Wait(1000), Step::Take { limit: 5, may_overflow: true }, Step::End { flight: 0, is_delivered: true }];
        for (number, step) in steps.into_iter().chain(calm.into_iter().cycle().take(300)).enumerate() {
            match step {
                Step::Change { key, tenant } => {
                    let item = change(key, tenant, number, now);
                    source.insert(item.key.clone(), item.work.action.clone());
                    undelivered.insert(number);
                    queue.offer(item, &flow);
                }
                Step::Take { limit, may_overflow } => {
                    let items = queue.take(limit, may_overflow, &flow).items;
                    prop_assert!(items.len() <= limit);
                    flights.extend((!items.is_empty()).then_some(items));
                    let keys: Vec<_> = flights.iter().flatten().map(|item| &item.key).collect();
                    prop_assert_eq!(keys.len(), keys.iter().collect::<BTreeSet<_>>().len());
                }
                Step::End { flight, is_delivered } if !flights.is_empty() => {
                    for item in flights.remove(flight % flights.len()) {
                        let merged: BTreeSet<usize> = item.work.former.iter().map(|n| n.parse().unwrap()).collect();
                        prop_assert_eq!(merged.first(), Some(&item.mark));
                        if is_delivered {
                            undelivered.retain(|number| !merged.contains(number));
                            queue.settle(&item.key, &flow, now);
                            target.insert(item.key, item.work.action);
                        } else {
                            queue.put_back(item, &flow);
                        }
                    }
                }
                Step::End { .. } => {}
                Step::Wait(millis) => {
                    now += Duration::from_millis(millis);
                    queue.tidy(now);
                }
            }
            queue.advance(&flow, now);
        }
        prop_assert_eq!(source, target);
        prop_assert_eq!((undelivered.len(), queue.len(), queue.bytes()), (0, 0, 0));
    }

    #[test]
    fn no_tenant_starves_behind_a_flood(flooding in 0..4_u8, waiting in 0..4_u8, limit in 1..40_usize) {
        prop_assume!(flooding != waiting);
        let (mut queue, now) = (Queue::new(), Instant::now());
        let flow = Flow { slow: ["0".into()].into(), ..Flow::default() };
        for number in 0..2000 {
            queue.offer(change(number, flooding, number, now), &flow);
        }
        queue.offer(change("small", waiting, 0, now), &flow);
        let mut batches = std::iter::repeat_with(|| queue.take(limit, true, &flow).items).take(8);
        prop_assert!(batches.any(|items| items.iter().any(|item| &*item.key == "small")));
    }
}

#[test]
fn a_tenant_past_its_rate_moves_to_the_overflow_lane_and_its_neighbour_does_not() {
    let (mut queue, flow, now) = (Queue::new(), flow(false), Instant::now());
    for number in 0..100 {
        queue.offer(change(number, if number < 99 { 1 } else { 2 }, number, now), &flow);
    }
    let usual = queue.take(100, true, &flow);
    assert_eq!((usual.items.len(), &*usual.items[0].key, usual.is_overflow), (1, "99", false));
    assert!(!queue.is_ready(false));
    assert_eq!(queue.take(100, true, &flow).items.len(), 99);
    queue.tidy(now + Duration::from_secs(6));
    assert_eq!(queue.lanes(&flow).count(), 0);
}

#[test]
fn a_window_closes_by_time_or_by_count() {
    let (mut queue, now) = (Queue::new(), Instant::now());
    let (flow, later) = (Flow { tenant_rate: None, ..flow(true) }, now + Duration::from_secs(1));
    let merged = (0..9).filter(|number| queue.offer(change(number % 4, 1, 0, now), &flow)).count();
    assert_eq!((merged, queue.advance(&flow, now), queue.is_ready(true)), (5, Some(later), false));
    assert_eq!((queue.advance(&flow, later), queue.take(9, true, &flow).items.len()), (None, 4));
    (10..15).for_each(|key| _ = queue.offer(change(key, 1, 0, later), &flow));
    assert_eq!((queue.advance(&flow, later), queue.take(9, true, &flow).items.len()), (None, 5));
}

#[test]
fn priorities_share_by_weight_and_are_strict_past_the_mark() {
    let served = |is_past_mark: bool| {
        let (mut shares, mut counts, start) = ([Share::default(); 3], [0; 3], Instant::now());
        for millis in 0..2800 {
            let priorities = [Priority::High, Priority::Normal, Priority::Low];
            let claim = |(route, share)| Claim {
                route,
                priority: priorities[route],
                is_past_mark,
                is_ready: true,
                share,
            };
            let mut claims: Vec<_> = shares.iter_mut().enumerate().map(claim).collect();
            counts[choose(&mut claims, start + Duration::from_millis(millis)).unwrap()] += 1;
        }
        counts
    };
    assert_eq!((served(false), served(true)), ([1600, 800, 400], [2794, 3, 3]));
}
