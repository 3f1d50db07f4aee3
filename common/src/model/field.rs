//! Finds the values of a field in a record's JSON, without building the whole object.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer as _, Serialize,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

/// A field of a record: a name, or a path with dots such as `address.city`.
///
/// If the path meets an array, it continues in each element of the array.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Field(String);

impl Field {
    /// Returns the path as it was written.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether `record` has a value for this field that is neither null nor blank.
    pub fn is_in(&self, record: &[u8]) -> bool {
        let mut found = false;
        self.values(record, &mut |_| found = true);
        found
    }

    /// Calls `on_value` with each value of this field in `record` that is neither null nor blank.
    ///
    /// A string is passed as its text, and any other value as its JSON.
    pub fn values<'a>(&self, record: &'a [u8], on_value: &mut dyn FnMut(Cow<'a, str>)) {
        let json = str::from_utf8(record).unwrap_or_default();
        PathVisitor { path: Some(&self.0), on_value }.visit_json(json);
    }
}

impl From<&str> for Field {
    fn from(path: &str) -> Self {
        Self(path.into())
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Follows a path through JSON, and reports the values at its end.
struct PathVisitor<'p, 'a> {
    /// The rest of the path, or `None` once its end is reached.
    path: Option<&'p str>,
    on_value: &'p mut dyn FnMut(Cow<'a, str>),
}

/// The text of a JSON string, borrowed unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> PathVisitor<'_, 'a> {
    /// Reports the values at the rest of the path in `json`.
    ///
    /// Invalid JSON has no values. It is not an error, because the collector checks every record.
    fn visit_json(self, json: &'a str) {
        let Self { path, on_value } = self;
        match (json.as_bytes().first(), path) {
            (Some(b'['), _) => {
                let mut deserializer = serde_json::Deserializer::from_str(json);
                // An invalid array just has no further values.
                let _ = deserializer.deserialize_seq(Self { path, on_value });
            }
            (Some(b'{'), Some(_)) => {
                let mut deserializer = serde_json::Deserializer::from_str(json);
                // An invalid object just has no further values.
                let _ = deserializer.deserialize_map(Self { path, on_value });
            }
            (Some(b'"'), None) => {
                if let Ok(Text(text)) = serde_json::from_str(json)
                    && !text.trim().is_empty()
                {
                    on_value(text);
                }
            }
            (Some(_), None) if json != "null" => on_value(json.into()),
            _ => {}
        }
    }
}

impl<'a> Visitor<'a> for PathVisitor<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element::<&RawValue>()? {
            PathVisitor { path: self.path, on_value: self.on_value }.visit_json(element.get());
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((Text(name), value)) = map.next_entry::<_, &RawValue>()? {
            // The path is not split at its dots, because a name may itself contain dots, as the
            // name of a CSV column can.
            let path = match self.path.and_then(|path| path.strip_prefix(&*name)) {
                Some("") => None,
                Some(rest) if rest.starts_with('.') => Some(&rest[1..]),
                _ => continue,
            };
            PathVisitor { path, on_value: self.on_value }.visit_json(value.get());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_dots_and_arrays_and_leaves_out_blanks() {
        let record =
            br#"{"a":[{"b":1.50},{"b":["x\n",null," "]},{"c":2}],"a.b":true,"ab":3,"n":null}"#;
        let values = |path: &str| {
            let mut values = Vec::new();
            Field::from(path).values(record, &mut |value| values.push(value));
            values
        };
        assert_eq!(values("a.b"), ["1.50", "x\n", "true"]);
        assert_eq!(values("ab"), ["3"]);
        assert!(["n", "b", "ab.c", ""].iter().all(|path| values(path).is_empty()));
    }
}
