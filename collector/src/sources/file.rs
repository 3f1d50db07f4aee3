//! Reads a dataset from files, or from standard input.

use std::{
    fs::File,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::SystemTime,
};

use indicatif::ProgressBar;

use super::{
    CollectResult,
    context::{ReadContext, ReadMonitor},
    pattern,
};
use crate::{
    CollectError, FormatOptions,
    formats::{CollectionBuilder, UNKNOWN_FORMAT_MESSAGE},
};

/// The files that together contain a dataset.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct FileSource {
    /// Paths, or patterns for several. The path `-` means standard input.
    pub(super) paths: Vec<PathBuf>,
    pub(super) options: FormatOptions,
}

impl FileSource {
    pub(super) async fn collect(&self, context: &ReadContext) -> CollectResult {
        let source = self.clone();
        let builder = context.collection_builder();
        let monitor = context.monitor();
        let progress = context.progress.clone();
        context.run_blocking(move || source.read_all(builder, &monitor, &progress)).await
    }

    fn read_all(
        &self,
        builder: CollectionBuilder,
        monitor: &ReadMonitor,
        progress: &ProgressBar,
    ) -> CollectResult {
        let paths = self.list_files()?;
        let states_before: Vec<_> = paths.iter().map(|path| FileState::read(path)).collect();
        let sizes = states_before.iter().map(|state| state.map(|state| state.size));
        if let Some(total_size) = sizes.sum::<Option<u64>>() {
            progress.set_length(total_size);
        }

        let mut builder = builder.for_files(paths.len());
        let parsed = paths.iter().try_for_each(|path| self.read_file(path, &mut builder, monitor));

        // A change is reported before a parse error, because a half-written file also fails to
        // parse, and that error would mislead.
        if self.list_files().ok().as_ref() != Some(&paths) {
            let names: Vec<_> = self.paths.iter().map(|path| input_name(path)).collect();
            let message = format!("{}: the set of files changed during the read", names.join(", "));
            return Err(CollectError::Source(message));
        }
        for (path, state_before) in paths.iter().zip(states_before) {
            if FileState::read(path) != state_before {
                let message = format!("{}: the file changed while it was read", input_name(path));
                return Err(CollectError::Source(message));
            }
        }
        parsed?;
        builder.finish()
    }

    /// Returns the paths of all files. Fails if a pattern matches none.
    fn list_files(&self) -> Result<Vec<PathBuf>, CollectError> {
        let mut paths = Vec::new();
        for path in &self.paths {
            let input_error = |cause| CollectError::Input(format!("{}: {cause}", path.display()));
            let matches = pattern::expand(path).map_err(|error| input_error(error.to_string()))?;
            if matches.is_empty() {
                return Err(input_error("no file matches this pattern".into()));
            }
            paths.extend(matches);
        }
        Ok(paths)
    }

    fn read_file(
        &self,
        path: &Path,
        builder: &mut CollectionBuilder,
        monitor: &ReadMonitor,
    ) -> Result<(), CollectError> {
        let name = input_name(path);
        let input_error = |cause: &str| CollectError::Input(format!("{name}: {cause}"));
        let input: Box<dyn io::Read + Send> = if is_stdin(path) {
            // Looking at the first bytes from a terminal would wait for the user.
            if io::stdin().is_terminal() && self.options.format_of("").is_none() {
                return Err(input_error(UNKNOWN_FORMAT_MESSAGE));
            }
            Box::new(io::stdin())
        } else if path.is_dir() {
            return Err(input_error(
                "this is a folder, not a file; a pattern such as FOLDER/*.csv reads its files",
            ));
        } else {
            Box::new(File::open(path).map_err(|error| input_error(&error.to_string()))?)
        };
        builder.add_file(&name, &path.to_string_lossy(), &mut monitor.wrap(input), &self.options)
    }
}

/// The properties of a file that change when it is written to.
#[derive(Clone, Copy, PartialEq)]
struct FileState {
    size: u64,
    modified: Option<SystemTime>,
}

impl FileState {
    /// Returns `None` unless `path` is a regular file. A pipe, for example, has no such state.
    fn read(path: &Path) -> Option<Self> {
        if is_stdin(path) {
            return None;
        }
        let metadata = path.metadata().ok()?;
        if !metadata.is_file() {
            return None;
        }
        Some(Self { size: metadata.len(), modified: metadata.modified().ok() })
    }
}

/// Returns the name that messages use for `path`.
pub(super) fn input_name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

/// Returns whether `path` is standard input, or exists and is neither a regular file nor a folder.
pub(super) fn is_pipe(path: &Path) -> bool {
    is_stdin(path) || (path.exists() && !path.is_file() && !path.is_dir())
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
