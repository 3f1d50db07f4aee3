use std::{borrow::Borrow, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// A name that is not safe in a Redis key, a URL and a file name alike.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a valid name: use 1 to 128 of A-Z, a-z, 0-9, `_`, `.` and `-`, \
     not starting with a dot"
)]
pub struct InvalidName(String);

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Arc<str>);

        impl $name {
            /// The name as text.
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

name! {
    /// The name of a dataset.
    DatasetName
}

name! {
    /// The prefix of every Redis key, which keeps installations on one Redis apart.
    Namespace
}

impl DatasetName {
    /// A name for the lease and the ledger of something that is no dataset, and so can clash with none.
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
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    if (1..=128).contains(&text.len()) && !text.starts_with('.') && text.bytes().all(allowed) {
        Ok(text.into())
    } else {
        Err(InvalidName(text.chars().take(140).collect()))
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
