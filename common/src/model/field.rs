use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer as _, Serialize,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// A field of a record: a name, or a path with dots such as `address.city`.
///
/// An array on the way stands for each of its elements.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Field(String);

impl Field {
    /// The path as it is written.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether `record` has a value in it that is not null or blank.
    pub fn is_in(&self, record: &[u8]) -> bool {
        let mut found = false;
        self.values(record, &mut |_| found = true);
        found
    }

    /// Calls `found` with each value that the field has in `record`, unless it is null or blank.
    ///
    /// A string is given as its text, and any other value as its JSON.
    pub fn values<'a>(&self, record: &'a [u8], found: &mut dyn FnMut(Cow<'a, str>)) {
        Walk { path: Some(&self.0), found }.value(str::from_utf8(record).unwrap_or_default());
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

struct Walk<'w, 'a> {
    /// What is left of the path; `None` at its end.
    path: Option<&'w str>,
    found: &'w mut dyn FnMut(Cow<'a, str>),
}

/// The text of a JSON string, borrowed unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Walk<'_, 'a> {
    /// The collector has checked every record, so what does not parse simply has no values.
    fn value(self, json: &'a str) {
        let Self { path, found } = self;
        match (json.as_bytes().first(), path) {
            (Some(b'['), _) => {
                for item in serde_json::from_str::<Vec<&RawValue>>(json).unwrap_or_default() {
                    Walk { path, found }.value(item.get());
                }
            }
            (Some(b'{'), Some(_)) => {
                let _ =
                    serde_json::Deserializer::from_str(json).deserialize_map(Self { path, found });
            }
            (Some(b'"'), None) => match serde_json::from_str(json) {
                Ok(Text(text)) if !text.trim().is_empty() => found(text),
                _ => {}
            },
            (Some(_), None) if json != "null" => found(json.into()),
            _ => {}
        }
    }
}

impl<'a> Visitor<'a> for Walk<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((Text(name), value)) = map.next_entry::<_, &RawValue>()? {
            // A name may hold dots itself, as a CSV column can.
            let path = match self.path.and_then(|path| path.strip_prefix(&*name)) {
                Some("") => None,
                Some(rest) if rest.starts_with('.') => Some(&rest[1..]),
                _ => continue,
            };
            Walk { path, found: self.found }.value(value.get());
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
