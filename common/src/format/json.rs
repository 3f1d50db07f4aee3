use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result};

/// The features that this build can be required to understand.
const KNOWN_FEATURES: [&str; 0] = [];

/// A stored JSON object. Readers ignore unknown fields, unless `requires` names a feature that
/// they lack.
pub trait Document: Serialize + DeserializeOwned {
    /// What to call the document in an error.
    const NAME: &str;

    /// The stored form.
    fn encode(&self) -> String {
        #[derive(Serialize)]
        struct Stored<'a, T> {
            requires: [&'a str; 0],
            #[serde(flatten)]
            document: &'a T,
        }
        serde_json::to_string(&Stored { requires: [], document: self })
            .expect("documents are structs with text keys")
    }

    /// Reads the stored form.
    fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Stored {
            requires: Vec<String>,
        }
        let damaged = |error| Error::damaged(format_args!("unreadable {}: {error}", Self::NAME));
        // On its own first, because a newer feature may have reshaped every other field.
        let Stored { requires } = serde_json::from_slice(bytes).map_err(damaged)?;
        match requires.iter().find(|feature| !KNOWN_FEATURES.contains(&feature.as_str())) {
            Some(feature) => Err(Error::Newer(format!("the feature {feature:?}"))),
            None => serde_json::from_slice(bytes).map_err(damaged),
        }
    }
}
