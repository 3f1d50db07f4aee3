use std::{
    io::{self, BufWriter, Write},
    sync::Arc,
};

use indicatif::ProgressBar;
use rayon::slice::ParallelSliceMut;
use snapsync_common::{
    DatasetName, History, NoCache, PageCache, Route, Table, Version, load::load,
};

use super::App;
use crate::{exit::Failure, output::written};

pub(super) async fn run(
    app: &App<'_>,
    dataset: &DatasetName,
    version: Option<Version>,
) -> Result<(), Failure> {
    let (store, progress) = (app.redis(), app.output.progress().with_message("loading"));
    let history = History::read(&*store, dataset, Version(0)).await?;
    let head = history.head()?.ok_or_else(|| {
        Failure::input(format!(
            "Redis has no dataset {dataset}; `snapsync status` lists those it has"
        ))
    })?;
    let target = history.get(version.unwrap_or(head.version)).ok_or_else(|| {
        let kept: Vec<_> =
            history.manifests().iter().rev().take(10).map(|m| m.version.to_string()).collect();
        Failure::input(format!(
            "Redis has no such version of {dataset}; the newest are {}",
            kept.join(", ")
        ))
    })?;
    let cache: Arc<dyn PageCache> = Arc::new(NoCache);
    let content =
        load(&*store, dataset, &Route::to(target, None, &history)?, None, &cache).await?.content;
    let printed = tokio::task::spawn_blocking(move || print(content.table(), &progress));
    written(printed.await.map_err(Failure::service)?)
}

fn print(table: &Table, progress: &ProgressBar) -> io::Result<()> {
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
