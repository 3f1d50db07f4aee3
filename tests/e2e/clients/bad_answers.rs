//! Answers that are cut, wrong or silent. A client must use no part of them, and must ask again.

use serde_json::json;

use super::{
    drivers::{Drivers, languages},
    records::start_env_with_node,
    relay::{Fault, Relay},
};

/// Returns the offset of the line that counts the key lines.
fn end_line(answer: &str) -> usize {
    answer.rfind("{\"end\"").unwrap()
}

/// Removes the line of the key that each version adds.
fn lose_added_key(answer: &str) -> String {
    answer.split_inclusive('\n').filter(|line| !line.contains("added")).collect()
}

/// Loads the dataset through `on_load`. Then publishes one version for each of `on_changes`, whose
/// first answer has that fault. Each version has three key lines.
async fn assert_clients_recover(on_load: Fault, on_changes: &[Fault]) -> Relay {
    let (env, node, mut served) = start_env_with_node().await;
    let relay = Relay::start(&node).await;
    relay.inject(&on_load);
    let mut drivers = Drivers::start(json!({ "nodes": [relay.url], "wait_seconds": 1 })).await;
    drivers.assert_serve(&served).await;

    for (round, fault) in on_changes.iter().enumerate() {
        println!("round {round}: {fault:?}");
        relay.inject(fault);
        let note = format!("{round} 😀");
        let records = served.edit().with("a", &note).with("b", &note);
        let next = records.with(&format!("added {round}"), "").publish(&env).await;
        for (language, state) in drivers.wait_for_switch(&served, &next).await {
            assert_eq!(state.changes.len(), round + 1, "{language}");
        }
        served = next;
    }

    drivers.wait_until("it has no error", |state| state.error.is_none()).await;
    for language in languages() {
        let requests = relay.requests(language);
        assert!(!requests.iter().any(|request| request.contains_key("rejected")), "{language}");
    }
    drivers.close().await;
    relay
}

fn assert_all_records_were_requested_twice(relay: &Relay) {
    for language in languages() {
        let requests = relay.requests(language);
        let full_requests = requests.iter().filter(|request| !request.contains_key("since"));
        assert_eq!(full_requests.count(), 2, "{language}: {requests:?}");
    }
}

#[tokio::test]
async fn an_answer_is_not_used_wherever_its_connection_is_cut() {
    let on_changes = [
        Fault::Cut(|_| 0),
        Fault::Cut(|_| 20),
        Fault::Cut(|answer| answer.find('\n').unwrap() + 1),
        Fault::Cut(|answer| answer.find('😀').unwrap() + 2),
        Fault::Cut(end_line),
        Fault::CutCompressed,
    ];
    assert_clients_recover(Fault::Cut(|answer| answer.len() / 2), &on_changes).await;
}

#[tokio::test]
async fn a_body_that_ends_cleanly_is_not_used_unless_its_last_line_counts_its_keys() {
    let on_changes = [
        Fault::EndEarly(|_| 0),
        Fault::EndEarly(|answer| answer.find('😀').unwrap() + 2),
        Fault::EndEarly(end_line),
        Fault::EndEarly(|answer| answer.len() - "}\n".len()),
        Fault::Rewrite(lose_added_key),
        // The driver's decoder fails on this word, so the cut line must not reach it.
        Fault::Rewrite(|answer| {
            format!("{}{}", &answer[..end_line(answer)], r#"{"key":"c","value":{"undecodable":{}}"#)
        }),
        Fault::Replace("<html>Please log in.</html>\n".into()),
    ];
    assert_clients_recover(Fault::EndEarly(end_line), &on_changes).await;
}

#[tokio::test]
async fn changes_that_lead_to_the_wrong_size_make_a_client_ask_for_all_records() {
    let unknown_field = Fault::Rewrite(|answer| answer.replacen('{', r#"{"later":{"a":[1]},"#, 1));
    let wrong_size =
        Fault::Rewrite(|answer| lose_added_key(answer).replace("\"end\":3", "\"end\":2"));
    let relay = assert_clients_recover(unknown_field, &[wrong_size]).await;
    assert_all_records_were_requested_twice(&relay);
}

#[tokio::test]
async fn changes_are_not_used_if_all_records_were_asked_for() {
    let as_changes = Fault::Rewrite(|answer| answer.replacen("\"full\":true", "\"full\":false", 1));
    let relay = assert_clients_recover(as_changes, &[]).await;
    assert_all_records_were_requested_twice(&relay);
}

#[tokio::test]
async fn a_client_gives_up_on_a_connection_that_is_silent_before_the_headers_or_within_the_body() {
    assert_clients_recover(Fault::SilenceInBody, &[Fault::SilenceBeforeHeaders]).await;
}

#[tokio::test]
async fn an_answer_with_an_older_version_is_not_used() {
    let (env, node, first) = start_env_with_node().await;
    let old_answer = node.get("/v1/datasets/items/changes").await.text;
    let relay = Relay::start(&node).await;
    let mut drivers = Drivers::start(json!({ "nodes": [relay.url] })).await;
    let second = first.edit().with("a", "second").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;

    relay.inject(&Fault::Replace(old_answer));
    let third = second.edit().with("b", "third").publish(&env).await;
    drivers.wait_for_switch(&second, &third).await;
}
