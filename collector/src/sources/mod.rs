//! Where records come from. Each kind of source is one file here, and one line in [`Source`].

mod file;

use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use serde::Deserialize;

pub use self::file::FileSource;
use crate::{
    CollectError, Collection, Delimiter, Encoding, Format, Rules, Syntax, config::OneOrMany,
};

/// The `source` of a dataset.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "SourceTable")]
#[non_exhaustive]
pub enum Source {
    /// Files, or standard input.
    File(FileSource),
}

impl Source {
    /// Reads the whole source, or nothing.
    pub async fn collect(
        &self,
        rules: Rules,
        progress: ProgressBar,
    ) -> Result<Collection, CollectError> {
        match self {
            Self::File(source) => {
                let source = source.clone();
                blocking(move || source.collect(&rules, &progress)).await
            }
        }
    }

    /// Takes relative paths to start at `folder`.
    pub fn resolve_paths(&mut self, folder: &Path) {
        match self {
            Self::File(source) => {
                source.paths.iter_mut().for_each(|path| *path = folder.join(&path))
            }
        }
    }

    /// How the source's text is written.
    pub fn syntax(&self) -> Syntax {
        match self {
            Self::File(FileSource { paths, syntax }) => {
                let format = syntax.format.or_else(|| Format::of(paths.first()?));
                Syntax { format, ..syntax.clone() }
            }
        }
    }
}

/// A source as the config file writes it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { file = \"data.csv\" }")]
struct SourceTable {
    file: OneOrMany<PathBuf>,
    format: Option<Format>,
    encoding: Option<Encoding>,
    delimiter: Option<Delimiter>,
    at: Option<String>,
}

impl TryFrom<SourceTable> for Source {
    type Error = &'static str;

    fn try_from(table: SourceTable) -> Result<Self, Self::Error> {
        let SourceTable { file, format, encoding, delimiter, at } = table;
        match Vec::from(file) {
            paths if paths.is_empty() => Err("`file` lists no file"),
            paths => Ok(Self::File(FileSource {
                paths,
                syntax: Syntax { format, encoding, delimiter, at },
            })),
        }
    }
}

/// Runs work that waits for input on a thread of its own.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(output) => output,
        Err(failure) => std::panic::resume_unwind(failure.into_panic()),
    }
}
