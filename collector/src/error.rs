use std::fmt;

/// Why a source gave no collection. Each message starts with the source's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CollectError {
    /// Fix the data or the settings.
    #[error("{0}")]
    Input(String),
    /// Try again: the source failed.
    #[error("{0}")]
    Source(String),
}

/// Why nothing was published.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The source gave no collection.
    #[error(transparent)]
    Collect(#[from] CollectError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] snapsync_common::Error),
    /// The head stands, but its plain copy is out of date.
    #[error("the head is published, but its mirror is not: {0}")]
    Mirror(snapsync_common::Error),
    /// Another publisher holds the lease.
    #[error("another publisher is working on this dataset")]
    Busy,
    /// The operation does not apply to the dataset as it is.
    #[error("{0}")]
    Refused(String),
    /// The operation needs the newest version's records, and they are nowhere to be had.
    #[error(
        "Redis has lost the newest version, and no node could supply it: publish it again, with --force if it is paused"
    )]
    Lost,
    /// The process was asked to stop.
    #[error("interrupted")]
    Interrupted,
}

/// What is wrong with an input, before it is known what the input is called.
#[derive(Debug)]
pub(crate) enum Flaw {
    /// At a line, counted from 1.
    At(u32, String),
    /// In the input as a whole.
    Whole(String),
    /// It could not be read to its end.
    Unreadable(std::io::Error),
}

impl Flaw {
    pub(crate) fn named(self, origin: &str, unit: &str) -> CollectError {
        match self {
            Self::At(line, cause) => {
                CollectError::Input(format!("{origin}, {unit} {line}: {cause}"))
            }
            Self::Whole(cause) => CollectError::Input(format!("{origin}: {cause}")),
            Self::Unreadable(error) => CollectError::Source(format!("{origin}: {error}")),
        }
    }
}

/// Users' text in a message: quoted, escaped and cut short.
pub(crate) struct Quoted<'a>(pub(crate) &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(60) {
            Some((cut, _)) => write!(f, "{:?}…", &self.0[..cut]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

/// The first few of `names`, for a message.
pub(crate) fn list<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> =
        names.by_ref().take(20).map(|name| Quoted(name.as_ref()).to_string()).collect();
    shown.join(", ") + if names.next().is_some() { ", …" } else { "" }
}
