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
};
use crate::{
    CollectError, Format, FormatOptions,
    formats::{CollectionBuilder, Sample},
};

/// The files that together contain a dataset. The path `-` means standard input.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct FileSource {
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
        mut builder: CollectionBuilder,
        monitor: &ReadMonitor,
        progress: &ProgressBar,
    ) -> CollectResult {
        let states_before: Vec<_> = self.paths.iter().map(|path| FileState::read(path)).collect();
        let sizes = states_before.iter().map(|state| state.map(|state| state.size));
        if let Some(total_size) = sizes.sum::<Option<u64>>() {
            progress.set_length(total_size);
        }

        let parsed =
            self.paths.iter().try_for_each(|path| self.read_file(path, &mut builder, monitor));

        // A change is reported before a parse error, because a half-written file also fails to
        // parse, and that error would mislead.
        for (path, state_before) in self.paths.iter().zip(states_before) {
            if FileState::read(path) != state_before {
                let message = format!("{}: the file changed while it was read", input_name(path));
                return Err(CollectError::Source(message));
            }
        }
        parsed?;
        builder.finish()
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
            Box::new(io::stdin())
        } else if path.is_dir() {
            return Err(input_error("this is a folder, not a file"));
        } else {
            Box::new(File::open(path).map_err(|error| input_error(&error.to_string()))?)
        };
        let Some(format) = self.options.format.or_else(|| Format::from_extension(path)) else {
            // Reading a sample from a terminal would wait for the user.
            let is_terminal = is_stdin(path) && io::stdin().is_terminal();
            let sample = if is_terminal { None } else { Sample::read(input).ok() };
            let description = sample.and_then(|sample| sample.describe_if_binary());
            let advice = "the name does not tell the format: set `format` to csv, json or jsonl";
            return Err(input_error(description.unwrap_or(advice)));
        };
        let record_count = builder.add_input(&name, monitor.wrap(input), format, &self.options)?;
        // The guards see only the total, so they would not notice one empty file among many.
        if record_count == 0 && self.paths.len() > 1 {
            return Err(input_error("there are no records in it"));
        }
        Ok(())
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

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}
