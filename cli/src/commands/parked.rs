//! `parked`: lists, retries or drops dead letters. Users know them as parked changes.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use snapsync_common::Clock;
use snapsync_stream::{AdminRequest, DeadLetter, Name, StreamStatuses};

use super::App;
use crate::{
    args::{ParkedAction, ParkedArgs},
    exit::Failure,
    output::{format_seconds, format_table, plural},
};

/// A dead letter, with its stream and its id.
struct ListedLetter<'a> {
    stream: &'a Name,
    id: String,
    letter: DeadLetter,
}

pub(super) async fn run(app: &App<'_>, args: ParkedArgs) -> Result<(), Failure> {
    let letters = list(app, &args.ids).await?;
    for id in &args.ids {
        if !letters.iter().any(|listed| listed.id == *id) {
            return Err(Failure::input(format!("no parked change has the id {id:?}")));
        }
    }
    match args.action {
        ParkedAction::List => {
            let entries: Vec<_> = letters.iter().map(to_json).collect();
            app.output.print(&json!({ "parked": entries }), || describe(&letters))
        }
        ParkedAction::Retry => {
            submit_to_streams(app, &letters, AdminRequest::Retry).await?;
            report(app, letters, "delivered").await
        }
        ParkedAction::Drop => {
            submit_to_streams(app, &letters, AdminRequest::Drop).await?;
            report(app, letters, "dropped").await
        }
    }
}

/// Returns the dead letters that have one of `ids`. If `ids` is empty, returns all of them.
async fn list<'a>(app: &'a App<'_>, ids: &[String]) -> Result<Vec<ListedLetter<'a>>, Failure> {
    let context = app.stream_context(app.redis());
    let wanted_ids = BTreeSet::from_iter(ids);
    let mut letters = Vec::new();
    for stream in app.require_streams()?.keys() {
        for (id, letter) in DeadLetter::list(&context, stream).await? {
            if wanted_ids.is_empty() || wanted_ids.contains(&id) {
                letters.push(ListedLetter { stream, id, letter });
            }
        }
    }
    Ok(letters)
}

/// Sends each stream one request about its `letters`, and waits until that request is done.
async fn submit_to_streams(
    app: &App<'_>,
    letters: &[ListedLetter<'_>],
    request_for_ids: fn(Vec<String>) -> AdminRequest,
) -> Result<(), Failure> {
    for (stream, config) in &app.config.runnable_streams {
        let own_letters = letters.iter().filter(|listed| listed.stream == stream);
        let ids: Vec<_> = own_letters.map(|listed| listed.id.clone()).collect();
        if !ids.is_empty() {
            let context = app.stream_context(app.redis());
            let statuses = StreamStatuses::default();
            request_for_ids(ids).submit_and_wait(&context, stream, config, &statuses).await?;
        }
    }
    Ok(())
}

/// Prints how many of `letters` are gone. Fails if some are still parked.
///
/// `verb` says what happened to them, and is also the name of their count in the JSON result.
async fn report(app: &App<'_>, letters: Vec<ListedLetter<'_>>, verb: &str) -> Result<(), Failure> {
    let ids: Vec<_> = letters.into_iter().map(|listed| listed.id).collect();
    let remaining = if ids.is_empty() { 0 } else { list(app, &ids).await?.len() as u64 };
    let removed = (ids.len() as u64).saturating_sub(remaining);
    let json = json!({ verb: removed, "parked": remaining });
    app.output.print(&json, || format!("{verb} {}", plural(removed, "change")))?;
    if remaining > 0 {
        let message = format!("{remaining} parked again: see `snapsync parked list`");
        return Err(Failure::attention(message));
    }
    Ok(())
}

fn to_json(listed: &ListedLetter<'_>) -> Value {
    let mut json = json!(listed.letter);
    json["stream"] = json!(listed.stream);
    json["id"] = json!(listed.id);
    json
}

fn describe(letters: &[ListedLetter<'_>]) -> String {
    if letters.is_empty() {
        return "Nothing is parked.".into();
    }
    let now = Clock::system().now();
    let rows = letters.iter().map(|ListedLetter { stream, id, letter }| {
        let age = format_seconds(now.since(letter.time).as_secs());
        [stream.to_string(), id.clone(), age, letter.cause.clone()]
    });
    format_table(["STREAM", "ID", "AGE", "CAUSE"], rows)
}
