use std::io::{
    BufWriter, Write, {self},
};

use indicatif::ProgressBar;
use rayon::slice::ParallelSliceMut;
use snapsync_common::{DatasetName, PageTable, Version};

use super::{App, versions::Versions};
use crate::{exit::Failure, output::written};

pub(super) async fn run(
    app: &App<'_>,
    dataset: &DatasetName,
    version: Option<Version>,
) -> Result<(), Failure> {
    let (store, progress) = (app.redis(), app.output.progress().with_message("loading"));
    let versions = Versions::read(&*store, dataset).await?;
    let manifest = versions.manifest(version)?;
    if manifest.controls.deleted {
        return Err(Failure::input(format!(
            "{dataset} is deleted; `snapsync history {dataset}` lists earlier versions"
        )));
    }
    let content = versions.load(manifest, None).await?;
    let printed = tokio::task::spawn_blocking(move || print(content.table(), &progress));
    written(printed.await.map_err(Failure::service)?)
}

fn print(table: &PageTable, progress: &ProgressBar) -> io::Result<()> {
    let mut entries: Vec<_> = table.entries_after(None).collect();
    entries.par_sort_unstable_by_key(|entry| entry.key);
    progress.set_message("writing");
    progress.set_length(table.raw_bytes());
    // The records would run through the bar.
    if io::IsTerminal::is_terminal(&io::stdout()) {
        progress.finish_and_clear();
    }
    let mut out = BufWriter::with_capacity(1 << 16, progress.wrap_write(io::stdout().lock()));
    for entry in entries {
        out.write_all(&entry.value())?;
        out.write_all(b"\n")?;
    }
    out.flush()
}
