//! `export`: prints a version of a dataset as JSON Lines.

use std::io::{self, BufWriter, IsTerminal, Write};

use indicatif::ProgressBar;
use rayon::slice::ParallelSliceMut;
use snapsync_common::{DatasetName, PageTable, Version, is_in_table};
use tokio::task::spawn_blocking;

use super::{App, versions::VersionReader};
use crate::{
    exit::Failure,
    output::{bytes_progress, ignore_broken_pipe},
};

const WRITE_BUFFER_SIZE: usize = 64 * 1024;

pub(super) async fn run(
    app: &App<'_>,
    dataset: &DatasetName,
    version: Option<Version>,
    table: Option<String>,
) -> Result<(), Failure> {
    let store = app.redis();
    let progress = bytes_progress().with_message("loading");
    let versions = VersionReader::open(&*store, dataset).await?;
    let manifest = versions.manifest_or_head(version)?;
    if manifest.controls.deleted {
        return Err(Failure::input(format!(
            "{dataset} is deleted; `snapsync history {dataset}` lists earlier versions"
        )));
    }
    if let Some(table) = &table {
        manifest.settings.rules.require_table(table).map_err(Failure::input)?;
    }
    let loaded = versions.load(manifest, None).await?;
    let task = spawn_blocking(move || print_records(loaded.table(), table.as_deref(), &progress));
    ignore_broken_pipe(task.await.map_err(Failure::service)?)
}

/// Prints the records sorted by key, one on each line.
fn print_records(
    records: &PageTable,
    table: Option<&str>,
    progress: &ProgressBar,
) -> io::Result<()> {
    let mut entries: Vec<_> =
        records.entries_after(None).filter(|entry| is_in_table(entry.key, table)).collect();
    entries.par_sort_unstable_by_key(|entry| entry.key);
    progress.set_message("writing");
    progress.set_length(records.raw_bytes());
    // On a terminal, the records and the progress bar would overwrite each other.
    if io::stdout().is_terminal() {
        progress.finish_and_clear();
    }
    let stdout = progress.wrap_write(io::stdout().lock());
    let mut out = BufWriter::with_capacity(WRITE_BUFFER_SIZE, stdout);
    for entry in entries {
        out.write_all(&entry.value())?;
        out.write_all(b"\n")?;
    }
    out.flush()
}
