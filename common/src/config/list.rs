//! Parses a setting that may be one string or a list of strings.

use serde::{Deserialize, Deserializer, de::Error as _};

/// Deserializes a string, or a list of strings, into a collection.
///
/// The error for a value of the wrong type does not repeat the value, because it may be a secret.
pub fn one_or_many<'de, D, T, C>(deserializer: D) -> Result<C, D::Error>
where
    D: Deserializer<'de>,
    T: TryFrom<String, Error: std::fmt::Display>,
    C: FromIterator<T> + IntoIterator<Item = T>,
{
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string, or a list of them")]
    enum OneOrMany {
        One(String),
        Many(Vec<String>),
    }
    let texts = match OneOrMany::deserialize(deserializer)? {
        OneOrMany::One(text) => vec![text],
        OneOrMany::Many(texts) => texts,
    };
    texts.into_iter().map(|text| T::try_from(text).map_err(D::Error::custom)).collect()
}
