//! Puts users' text into error messages safely.

use std::fmt;

/// The maximum number of characters of users' text that a message shows.
const MAX_QUOTED_CHARS: usize = 60;
/// The maximum number of names that a message lists.
const MAX_LISTED_NAMES: usize = 20;

/// Displays users' text in a message: quoted, escaped, and shortened if it is long.
pub(crate) struct Quoted<'a>(pub(crate) &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(MAX_QUOTED_CHARS) {
            Some((end, _)) => write!(f, "{:?}…", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// Returns the first few of `names` for a message, quoted and separated by commas.
pub(crate) fn quoted_list<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let first_names = names.by_ref().take(MAX_LISTED_NAMES);
    let quoted: Vec<_> = first_names.map(|name| Quoted(name.as_ref()).to_string()).collect();
    let mut text = quoted.join(", ");
    if names.next().is_some() {
        text.push_str(", …");
    }
    text
}
