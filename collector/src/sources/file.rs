use std::{
    fs::{File, Metadata},
    io,
    path::{Path, PathBuf},
};

use indicatif::ProgressBar;

use crate::{CollectError, Collection, Format, Rules, Syntax, formats::Intake};

/// Files that together hold a dataset. The path `-` is standard input.
#[derive(Clone, Debug, PartialEq)]
pub struct FileSource {
    /// Read in this order.
    pub paths: Vec<PathBuf>,
    /// How their text is written.
    pub syntax: Syntax,
}

impl FileSource {
    pub(super) fn collect(
        &self,
        rules: &Rules,
        progress: &ProgressBar,
    ) -> Result<Collection, CollectError> {
        let files: Vec<_> = self.paths.iter().filter(|path| !is_stdin(path)).collect();
        let marks =
            || files.iter().map(|path| path.metadata().ok().and_then(mark)).collect::<Vec<_>>();
        let before = marks();
        if !files.is_empty() {
            progress.set_length(before.iter().flatten().map(|(size, _)| size).sum());
        }

        let mut intake = Intake::new(rules);
        let read = self.paths.iter().try_for_each(|path| self.read(path, &mut intake, progress));
        // First, because a half-written file also fails to parse, for a reason that misleads.
        if let Some((path, _)) =
            files.iter().zip(before.iter().zip(marks())).find(|(_, (a, b))| *a != b)
        {
            let path = path.display();
            return Err(CollectError::Source(format!(
                "{path}: the file changed while it was read"
            )));
        }
        read?;
        intake.finish()
    }

    fn read(
        &self,
        path: &Path,
        intake: &mut Intake<'_>,
        progress: &ProgressBar,
    ) -> Result<(), CollectError> {
        let origin =
            if is_stdin(path) { "standard input".into() } else { path.display().to_string() };
        let refuse = |cause: String| CollectError::Input(format!("{origin}: {cause}"));
        let input: Box<dyn io::Read + Send> = if is_stdin(path) {
            Box::new(io::stdin())
        } else if path.is_dir() {
            return Err(refuse("this is a folder, not a file".into()));
        } else {
            Box::new(File::open(path).map_err(|error| refuse(error.to_string()))?)
        };
        let format = self.syntax.format.or_else(|| Format::of(path)).ok_or_else(|| {
            refuse("the name does not tell the format: set `format` to csv, json or jsonl".into())
        })?;
        intake.read(&origin, progress.wrap_read(input), format, &self.syntax)
    }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// What changes when a file is written to. A pipe has no such thing.
fn mark(metadata: Metadata) -> Option<(u64, Option<std::time::SystemTime>)> {
    metadata.is_file().then(|| (metadata.len(), metadata.modified().ok()))
}
