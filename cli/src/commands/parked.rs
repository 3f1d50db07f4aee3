use serde_json::json;
use snapsync_common::Clock;
use snapsync_stream::{Name, Parked, Request};

use super::App;
use crate::{
    args::{ParkedAction, ParkedArgs},
    exit::Failure,
    output::{plural, span, table},
};

pub(super) async fn run(
    app: &App<'_>,
    ParkedArgs { action, ids }: ParkedArgs,
) -> Result<(), Failure> {
    let parked = list(app, &ids).await?;
    if let Some(unknown) = ids.iter().find(|id| parked.iter().all(|(_, known, _)| known != *id)) {
        return Err(Failure::input(format!("no parked change has the id {unknown:?}")));
    }
    if action == ParkedAction::List {
        return show(app, &parked);
    }
    for (stream, config) in &app.config.running_streams {
        let ids: Vec<_> = parked
            .iter()
            .filter(|parked| parked.0 == stream)
            .map(|(_, id, _)| id.clone())
            .collect();
        if !ids.is_empty() {
            let request = if action == ParkedAction::Retry {
                Request::Retry(ids)
            } else {
                Request::Drop(ids)
            };
            request.carry_out(&app.host(app.redis()), stream, config).await?;
        }
    }
    let ids: Vec<_> = parked.into_iter().map(|(_, id, _)| id).collect();
    let left = if ids.is_empty() { 0 } else { list(app, &ids).await?.len() as u64 };
    let (verb, done) = (
        if action == ParkedAction::Retry { "delivered" } else { "dropped" },
        (ids.len() as u64).saturating_sub(left),
    );
    app.output.result(&json!({ verb: done, "parked": left }), || {
        format!("{verb} {}", plural(done, "change"))
    })?;
    if left > 0 {
        return Err(Failure::attention(format!("{left} parked again: see `snapsync parked list`")));
    }
    Ok(())
}

/// The parked changes that have `ids`, or all, each with its stream and its id.
async fn list<'a>(
    app: &'a App<'_>,
    ids: &[String],
) -> Result<Vec<(&'a Name, String, Parked)>, Failure> {
    let (host, mut all, ids) =
        (app.host(app.redis()), Vec::new(), std::collections::BTreeSet::from_iter(ids));
    for stream in app.streams()?.keys() {
        let parked = Parked::list(&host, stream)
            .await?
            .into_iter()
            .filter(|(id, _)| ids.is_empty() || ids.contains(id));
        all.extend(parked.map(|(id, parked)| (stream, id, parked)));
    }
    Ok(all)
}

fn show(app: &App<'_>, parked: &[(&Name, String, Parked)]) -> Result<(), Failure> {
    let entry = |(stream, id, parked): &(&Name, String, Parked)| {
        let mut entry = json!(parked);
        (entry["stream"], entry["id"]) = (json!(stream), json!(id));
        entry
    };
    let now = Clock::system().now();
    let row = |(stream, id, parked): &(&Name, String, Parked)| {
        [
            stream.to_string(),
            id.clone(),
            span(now.since(parked.time).as_secs()),
            parked.cause.clone(),
        ]
    };
    app.output.result(&json!({ "parked": parked.iter().map(entry).collect::<Vec<_>>() }), || {
        match parked {
            [] => "Nothing is parked.".into(),
            _ => table(["STREAM", "ID", "AGE", "CAUSE"], parked.iter().map(row)),
        }
    })
}
