//! Patterns that stand for several files, such as `parts/*.parquet`.

use std::{
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use wildmatch::WildMatch;

/// How the names of hidden files, Excel's lock files and Spark's marker file start.
const IGNORED_PREFIXES: [&str; 3] = [".", "~$", "_SUCCESS"];

pub(super) fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?'])
}

/// Refuses `**`, which would match only one level of folders, and so miss files silently.
pub(super) fn check(pattern: &str) -> Result<(), &'static str> {
    if pattern.contains("**") {
        return Err("`**` is not supported: write `*/` for each level of folders");
    }
    Ok(())
}

/// Returns whether the `name` of one file or folder matches one part of a pattern.
pub(super) fn matches(pattern: &str, name: &str) -> bool {
    let is_left_out = |prefix: &&str| name.starts_with(prefix) && !pattern.starts_with(prefix);
    !IGNORED_PREFIXES.iter().any(is_left_out) && WildMatch::new(pattern).matches(name)
}

/// Returns the files that match `pattern`, sorted. A path without a wildcard is returned as it is.
///
/// A file or folder whose own name has a wildcard in it is not taken for a pattern.
pub(super) fn expand(pattern: &Path) -> io::Result<Vec<PathBuf>> {
    if !has_wildcard(&pattern.to_string_lossy()) || pattern.exists() {
        return Ok(vec![pattern.into()]);
    }
    check(&pattern.to_string_lossy()).map_err(io::Error::other)?;
    let mut paths = vec![PathBuf::new()];
    for part in pattern {
        let mut children = Vec::new();
        for folder in paths {
            children.extend(find_in_folder(&folder, Path::new(part))?);
        }
        paths = children;
    }
    paths.sort();
    Ok(paths)
}

fn find_in_folder(folder: &Path, part: &Path) -> io::Result<Vec<PathBuf>> {
    let is_absent =
        |error: &io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    let literal = folder.join(part);
    match literal.symlink_metadata() {
        Ok(_) => return Ok(vec![literal]),
        Err(error) if is_absent(&error) => {}
        // To pass over a folder that cannot be read would lose its records.
        Err(error) => return Err(error),
    }
    let pattern = part.to_string_lossy();
    let entries = match fs::read_dir(Path::new(".").join(folder)) {
        Err(error) if is_absent(&error) => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut found = Vec::new();
    for entry in entries {
        let name = entry?.file_name();
        if matches(&pattern, &name.to_string_lossy()) {
            found.push(folder.join(name));
        }
    }
    Ok(found)
}
