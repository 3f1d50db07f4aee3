//! How JSON documents are stored, so that older and newer releases can share a store.

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, Result};

/// The features in a document's `requires` list that this release understands.
const KNOWN_FEATURES: [&str; 0] = [];

/// A stored JSON object. Readers ignore unknown fields, unless `requires` names a feature that
/// they lack.
pub trait Document: Serialize + DeserializeOwned {
    /// The name of this kind of document in error messages.
    const NAME: &str;

    /// Names the features that a reader must know before it may use this document.
    ///
    /// Name a feature only in the documents that use it, because older readers refuse them.
    fn required_features(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Returns the stored form.
    fn encode(&self) -> String {
        #[derive(Serialize)]
        struct Stored<'a, T> {
            requires: Vec<&'static str>,
            #[serde(flatten)]
            document: &'a T,
        }
        serde_json::to_string(&Stored { requires: self.required_features(), document: self })
            .expect("documents are structs with text keys")
    }

    /// Reads the stored form.
    fn decode(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Stored {
            requires: Vec<String>,
        }
        let to_error = |error| Error::corrupt(format_args!("unreadable {}: {error}", Self::NAME));
        // `requires` is decoded first and on its own, because an unknown feature may have changed
        // the form of every other field.
        let Stored { requires } = serde_json::from_slice(bytes).map_err(to_error)?;
        match requires.iter().find(|feature| !KNOWN_FEATURES.contains(&feature.as_str())) {
            Some(feature) => Err(Error::UnsupportedFormat(format!("the feature {feature:?}"))),
            None => serde_json::from_slice(bytes).map_err(to_error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A document of a later release, which needs a feature only when it has stages.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Staged {
        stages: Vec<String>,
    }

    impl Document for Staged {
        const NAME: &str = "staged document";

        fn required_features(&self) -> Vec<&'static str> {
            if self.stages.is_empty() { Vec::new() } else { vec!["feature-of-a-later-release"] }
        }
    }

    #[test]
    fn a_reader_without_a_required_feature_refuses_the_document() {
        let stored = Staged { stages: vec!["canary".into()] }.encode();
        assert_eq!(stored, r#"{"requires":["feature-of-a-later-release"],"stages":["canary"]}"#);
        let refusal =
            Error::UnsupportedFormat(r#"the feature "feature-of-a-later-release""#.into());
        assert_eq!(Staged::decode(stored.as_bytes()), Err(refusal));
    }

    #[test]
    fn a_document_that_uses_no_feature_requires_none() {
        let plain = Staged { stages: Vec::new() };
        assert_eq!(plain.encode(), r#"{"requires":[],"stages":[]}"#);
        assert_eq!(Staged::decode(plain.encode().as_bytes()), Ok(plain));
    }
}
