//! The names of datasets and namespaces, which are validated when they are parsed.

use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

const MAX_NAME_BYTES: usize = 128;
/// How many characters of an invalid name its error repeats.
const MAX_QUOTED_CHARS: usize = 140;

/// The error for a name that would not be safe in a Redis key, a URL or a file name.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a valid name: use 1 to 128 of A-Z, a-z, 0-9, `_`, `.` and `-`, \
     not starting with a dot"
)]
pub struct InvalidName(String);

/// Defines a string type that contains only valid names, and is cheap to clone.
macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            /// Returns the name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = InvalidName;

            fn from_str(text: &str) -> Result<Self, InvalidName> {
                validate(text).map(Self)
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidName;

            fn try_from(text: String) -> Result<Self, InvalidName> {
                text.parse()
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name_type! {
    /// The name of a dataset.
    DatasetName
}

name_type! {
    /// The prefix of every Redis key, which keeps installations on one Redis apart.
    Namespace
}

impl DatasetName {
    /// Returns the name under which a stream or a migration keeps its lease and its state tables.
    ///
    /// The name starts with a dot, so it can never be the name of a real dataset.
    #[doc(hidden)]
    pub fn reserved(name: &str) -> Self {
        Self(format!(".{name}").into())
    }
}

impl Default for Namespace {
    fn default() -> Self {
        Self("snapsync".into())
    }
}

fn validate(text: &str) -> Result<Arc<str>, InvalidName> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    let has_valid_length = (1..=MAX_NAME_BYTES).contains(&text.len());
    if has_valid_length && !text.starts_with('.') && text.bytes().all(is_allowed) {
        Ok(text.into())
    } else {
        Err(InvalidName(text.chars().take(MAX_QUOTED_CHARS).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_escape_a_key_or_a_folder() {
        for good in ["a", "Rates_2.v-1", &"x".repeat(128)] {
            assert_eq!(good.parse::<DatasetName>().unwrap().as_str(), good);
        }
        for bad in ["", "..", ".a", "a/b", "a b", "{a}", "a:b", "é", &"x".repeat(129)] {
            assert!(bad.parse::<DatasetName>().is_err(), "{bad}");
        }
    }
}
