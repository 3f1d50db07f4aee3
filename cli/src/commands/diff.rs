use std::{
    collections::BTreeMap,
    io::{
        BufWriter, Write, {self},
    },
};

use serde::Serialize;
use serde_json::value::RawValue;
use snapsync_common::{
    DatasetName, Digest, LoadedVersion, RecordDiff, Version,
    format::{ChangeCounts, Entry},
    store::held,
};

use super::{App, outcome, versions::Versions};
use crate::{
    args::DiffArgs,
    exit::Failure,
    output::{printable, written},
};

#[derive(Serialize)]
struct Diff<'a> {
    dataset: &'a DatasetName,
    from: Option<Version>,
    /// `None` for a held collection.
    to: Option<Version>,
    /// The digest of the later side.
    digest: Digest,
    /// Why the later side is held.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(flatten)]
    counts: ChangeCounts,
    /// Sorted by key.
    records: Vec<Keyed>,
}

#[derive(Serialize)]
struct Keyed {
    key: String,
    #[serde(flatten)]
    change: Change,
}

#[derive(Serialize)]
#[serde(tag = "change", rename_all = "lowercase")]
enum Change {
    Added { value: Box<RawValue> },
    Removed { value: Box<RawValue> },
    Changed { fields: BTreeMap<String, FieldChange> },
}

/// A side that lacks the field is left out.
#[derive(Default, Serialize)]
struct FieldChange {
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<Box<RawValue>>,
}

pub(super) async fn run(app: &App<'_>, args: DiffArgs) -> Result<(), Failure> {
    let progress = app.output.progress().with_message("comparing");
    let (from, to) = sides(app, &args).await?;
    let (counts, records) = compare(from.as_ref(), &to).map_err(Failure::service)?;
    let diff = Diff {
        dataset: &args.dataset,
        from: from.map(|from| from.id().version),
        to: Some(to.id().version).filter(|_| !args.held),
        digest: to.id().digest,
        reason: to.manifest().note.as_deref(),
        counts,
        records,
    };
    drop(progress);
    if app.output.is_json() { app.output.result(&diff, String::new) } else { written(print(&diff)) }
}

/// With no versions named, the head and the content before it.
async fn sides(
    app: &App<'_>,
    args: &DiffArgs,
) -> Result<(Option<LoadedVersion>, LoadedVersion), Failure> {
    let (store, dataset) = (app.redis(), &args.dataset);
    let versions = Versions::read(&*store, dataset).await?;
    let history = &versions.history;
    let (from, to) = match (args.held, args.from) {
        (true, _) => (history.head()?, None),
        (false, Some(from)) => {
            (Some(versions.manifest(Some(from))?), Some(versions.manifest(args.to)?))
        }
        (false, None) => {
            let head = versions.manifest(None)?;
            let earlier = history.manifests().iter().rfind(|earlier| earlier.digest != head.digest);
            let none = || Failure::input(format!("Redis has no earlier content of {dataset}"));
            (Some(earlier.ok_or_else(none)?), Some(head))
        }
    };
    let from = match from {
        Some(from) => Some(versions.load(from, None).await?),
        None => None,
    };
    let to = match to {
        Some(to) => versions.load(to, from.as_ref()).await?,
        None => (held::load(&*store, dataset).await?)
            .ok_or_else(|| Failure::input(format!("nothing is held for {dataset}")))?,
    };
    Ok((from, to))
}

fn compare(
    from: Option<&LoadedVersion>,
    to: &LoadedVersion,
) -> serde_json::Result<(ChangeCounts, Vec<Keyed>)> {
    let differences: Vec<_> = match from {
        Some(from) => to.table().changes_since(from.table()).collect(),
        None => to.table().entries_after(None).map(RecordDiff::Added).collect(),
    };
    let (mut counts, mut records) = (ChangeCounts::default(), Vec::new());
    let json = |entry: Entry<'_>| serde_json::from_slice(&entry.value());
    for difference in differences {
        let (count, change) = match difference {
            RecordDiff::Added(to) => (&mut counts.added, Change::Added { value: json(to)? }),
            RecordDiff::Removed(from) => {
                (&mut counts.removed, Change::Removed { value: json(from)? })
            }
            RecordDiff::Changed(from, to) => (
                &mut counts.changed,
                Change::Changed { fields: compare_fields(&from.value(), &to.value())? },
            ),
        };
        *count += 1;
        records.push(Keyed { key: String::from_utf8_lossy(difference.key()).into(), change });
    }
    records.sort_by(|a, b| a.key.cmp(&b.key));
    Ok((counts, records))
}

fn compare_fields(from: &[u8], to: &[u8]) -> serde_json::Result<BTreeMap<String, FieldChange>> {
    let mut fields = BTreeMap::<_, FieldChange>::new();
    for (name, value) in serde_json::from_slice::<BTreeMap<String, _>>(from)? {
        fields.entry(name).or_default().from = Some(value);
    }
    for (name, value) in serde_json::from_slice::<BTreeMap<String, _>>(to)? {
        fields.entry(name).or_default().to = Some(value);
    }
    fields.retain(|_, field| {
        field.from.as_deref().map(RawValue::get) != field.to.as_deref().map(RawValue::get)
    });
    Ok(fields)
}

fn print(diff: &Diff<'_>) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    let shown = |value: &Option<Box<RawValue>>| {
        value.as_deref().map_or("(absent)", RawValue::get).to_owned()
    };
    for Keyed { key, change } in &diff.records {
        let line = match change {
            Change::Added { value } => format!("+ {key}  {value}"),
            Change::Removed { value } => format!("- {key}  {value}"),
            Change::Changed { fields } if fields.is_empty() => {
                format!("~ {key}  the order of its fields")
            }
            Change::Changed { fields } => {
                let field = |(name, f): (_, &FieldChange)| {
                    format!("{name}: {} -> {}", shown(&f.from), shown(&f.to))
                };
                format!("~ {key}  {}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
            }
        };
        writeln!(out, "{}", printable(&line))?;
    }
    let from = diff.from.map_or("nothing".into(), |version| version.to_string());
    let to = diff.to.map_or("what is held".into(), |version| version.to_string());
    writeln!(out, "{}: from {from} to {to}, {}", diff.dataset, outcome::changes(diff.counts))?;
    if let Some(reason) = diff.reason {
        writeln!(out, "It is held, because {reason}.")?;
        writeln!(out, "To publish it: snapsync approve {} --digest {}", diff.dataset, diff.digest)?;
    }
    out.flush()
}
