use std::{
    fs::{File, Metadata},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{
    Collected,
    reading::{Reading, Watcher},
};
use crate::{CollectError, Format, FormatOptions, formats::Intake};

/// Files that together hold a dataset. The path `-` is standard input.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct FileSource {
    pub(super) paths: Vec<PathBuf>,
    pub(super) syntax: FormatOptions,
}

impl FileSource {
    pub(super) async fn collect(&self, reading: &Reading) -> Collected {
        let (source, progress) = (self.clone(), reading.progress.clone());
        let (mut intake, watcher) = (reading.intake(), reading.watcher());
        let read_all = move || {
            let before = source.marks();
            if let Some(size) = before.iter().map(|mark| Some((*mark)?.0)).sum() {
                progress.set_length(size);
            }
            let read =
                source.paths.iter().try_for_each(|path| source.read(path, &mut intake, &watcher));
            // First, because a half-written file also fails to parse, for a reason that misleads.
            if let Some(index) = before.iter().zip(source.marks()).position(|(a, b)| *a != b) {
                let name = name(&source.paths[index]);
                return Err(CollectError::Source(format!(
                    "{name}: the file changed while it was read"
                )));
            }
            read.and_then(|()| intake.finish())
        };
        reading.blocking(read_all).await
    }

    fn read(
        &self,
        path: &Path,
        intake: &mut Intake,
        watcher: &Watcher,
    ) -> Result<(), CollectError> {
        let origin = name(path);
        let refuse = |cause: &str| CollectError::Input(format!("{origin}: {cause}"));
        let input: Box<dyn io::Read + Send> = if is_stdin(path) {
            Box::new(io::stdin())
        } else if path.is_dir() {
            return Err(refuse("this is a folder, not a file"));
        } else {
            Box::new(File::open(path).map_err(|error| refuse(&error.to_string()))?)
        };
        let format = self.syntax.format.or_else(|| Format::of(path)).ok_or_else(|| {
            refuse("the name does not tell the format: set `format` to csv, json or jsonl")
        })?;
        // The guards see only the total, in which one emptied file of many would pass unnoticed.
        match intake.read(&origin, watcher.watch(input), format, &self.syntax)? {
            0 if self.paths.len() > 1 => Err(refuse("there are no records in it")),
            _ => Ok(()),
        }
    }

    /// What changes when a file is written to. A pipe has no such thing.
    fn marks(&self) -> Vec<Option<(u64, Option<SystemTime>)>> {
        let mark = |path: &PathBuf| {
            let file =
                path.metadata().ok().filter(|_| !is_stdin(path)).filter(Metadata::is_file)?;
            Some((file.len(), file.modified().ok()))
        };
        self.paths.iter().map(mark).collect()
    }
}

pub(super) fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
