//! How a publish ended, in words and as an exit status.

use snapsync_collector::{Outcome, Published};
use snapsync_common::format::ChangeCounts;

use crate::{
    exit::{Failure, Status},
    output::{Output, plural},
};

/// Prints `published`, and fails if it needs a person.
pub(super) fn report(output: &Output, published: &Published) -> Result<(), Failure> {
    output.result(published, || describe(published))?;
    let dataset = &published.dataset;
    match &published.outcome {
        Outcome::Held { .. } => Err(Failure::attention(format!(
            "{dataset} is held: see `snapsync diff {dataset} --held`, then mend the source or run `snapsync approve {dataset}`"
        ))),
        Outcome::Paused => {
            Err(Failure::attention(format!("{dataset} is paused: run `snapsync resume {dataset}`")))
        }
        _ => Ok(()),
    }
}

pub(super) fn describe(published: &Published) -> String {
    let Published { dataset, version, records, counts, outcome, .. } = published;
    let (records, counts) = (plural(*records, "record"), changes(*counts));
    match outcome {
        Outcome::Published => {
            format!("{dataset}: published version {version}, {records} ({counts})")
        }
        Outcome::Held { reason, .. } => format!("{dataset}: held, because {reason}"),
        Outcome::Paused => {
            format!("{dataset}: paused at version {version}, so nothing is published")
        }
        _ => format!("{dataset}: unchanged at version {version}, {records}"),
    }
}

pub(super) fn changes(ChangeCounts { added, changed, removed }: ChangeCounts) -> String {
    format!("{added} added, {changed} changed, {removed} removed")
}

/// The failures of several datasets as one, with the lowest status.
pub(super) fn combine(failures: Vec<Failure>) -> Result<(), Failure> {
    let lowest: Option<Status> = failures.iter().map(|failure| failure.status).min();
    let lines: Vec<_> = failures.into_iter().map(|failure| failure.message).collect();
    lowest.map_or(Ok(()), |status| Err(Failure { status, message: lines.join("\nerror: ") }))
}
