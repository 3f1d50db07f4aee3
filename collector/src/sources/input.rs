//! Reads all records of a dataset: from its one source, or from those of its tables.

use std::{collections::BTreeMap, path::Path};

use indicatif::ProgressBar;
use snapsync_common::runtime::offload;

use super::{CollectResult, Source, SourceKind, SourceReader, sql::Session};
use crate::{CollectError, Collection, Limits, RecordRules};

/// A source, and the rules by which its rows become records.
#[derive(Clone, Debug, PartialEq)]
pub struct TableInput {
    /// Where the rows come from.
    pub source: Source,
    /// How they become records.
    pub rules: RecordRules,
}

/// Where the records of a dataset come from.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// The dataset has no tables.
    Single(Box<TableInput>),
    /// The dataset's tables, by name. There is at least one.
    Tables(BTreeMap<String, TableInput>),
}

impl Input {
    /// Makes the relative paths of the sources start at `folder`.
    pub(crate) fn resolve_paths(&mut self, folder: &Path) {
        match self {
            Self::Single(input) => input.source.resolve_paths(folder),
            Self::Tables(tables) => {
                for input in tables.values_mut() {
                    input.source.resolve_paths(folder);
                }
            }
        }
    }
}

/// Reads the [`Input`] of one dataset repeatedly.
#[derive(Debug)]
pub(crate) enum InputReader {
    Single(Box<SourceReader>),
    /// Each group is read in one transaction, if it has several tables.
    Tables {
        groups: Vec<Vec<(String, SourceReader)>>,
        limits: Limits,
    },
}

impl InputReader {
    pub(crate) fn new(input: &Input) -> Self {
        let reader =
            |input: &TableInput| SourceReader::new(input.source.clone(), input.rules.clone());
        let tables = match input {
            Input::Single(input) => return Self::Single(Box::new(reader(input))),
            Input::Tables(tables) => tables,
        };
        let mut groups = Vec::<Vec<(String, SourceReader)>>::new();
        let mut limits = Limits::default();
        for (name, input) in tables {
            limits = input.rules.limits;
            let table = (name.clone(), reader(input));
            match groups
                .iter_mut()
                .find(|group| has_same_database(&group[0].1.source, &input.source))
            {
                Some(group) => group.push(table),
                None => groups.push(vec![table]),
            }
        }
        Self::Tables { groups, limits }
    }

    /// Reads every source. It fails if any of them does.
    pub(crate) async fn collect(&mut self, progress: &ProgressBar) -> CollectResult {
        let (groups, limits) = match self {
            Self::Single(reader) => return reader.collect(progress).await,
            Self::Tables { groups, limits } => (groups, *limits),
        };
        let mut tables = Vec::new();
        for group in groups {
            let mut session = Session::for_queries(group.len());
            for (name, reader) in group {
                progress.reset();
                let result = reader.collect_in(&mut session, progress).await;
                tables.push((name.clone(), result.map_err(|error| in_table(name, error))?));
            }
        }
        let bytes: u64 = tables.iter().map(|(_, collection)| collection.raw_bytes()).sum();
        offload(bytes as usize, move || Collection::from_tables(tables, limits)).await
    }
}

fn has_same_database(first: &Source, second: &Source) -> bool {
    match (&first.kind, &second.kind) {
        (SourceKind::Sql(first), SourceKind::Sql(second)) => first.database == second.database,
        _ => false,
    }
}

fn in_table(name: &str, error: CollectError) -> CollectError {
    match error {
        CollectError::Input(cause) => CollectError::Input(format!("the table {name}: {cause}")),
        CollectError::Source(cause) => CollectError::Source(format!("the table {name}: {cause}")),
    }
}
