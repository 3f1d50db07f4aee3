//! A row as a JSON object whose values can be picked out without parsing it again.

use std::{borrow::Cow, sync::Arc};

use indexmap::IndexMap;
use serde_json::value::RawValue;

/// The values of a key's columns, joined with `:`.
pub(crate) type Key = Arc<str>;

/// The columns that some rows have.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// Each name, and its start in an object: `,"name":`.
    columns: Vec<(String, String)>,
}

impl Header {
    pub(crate) fn new<T: Into<String>>(names: impl IntoIterator<Item = T>) -> Arc<Self> {
        let column = |(index, name): (usize, T)| {
            let (name, opener): (String, _) = (name.into(), if index == 0 { '{' } else { ',' });
            let label = format!("{opener}{}:", serde_json::Value::from(&*name));
            (name, label)
        };
        Arc::new(Self { columns: names.into_iter().enumerate().map(column).collect() })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    header: Arc<Header>,
    json: String,
    /// Where each value ends in `json`.
    ends: Vec<u32>,
}

impl Row {
    /// `value` appends the JSON of the column at an index.
    pub(crate) fn build(
        header: &Arc<Header>,
        mut value: impl FnMut(usize, &mut Vec<u8>) -> Result<(), String>,
    ) -> Result<Self, String> {
        let count = header.columns.len();
        let (mut json, mut ends) = (Vec::with_capacity(32 * count), Vec::with_capacity(count));
        for (index, (name, label)) in header.columns.iter().enumerate() {
            json.extend_from_slice(label.as_bytes());
            value(index, &mut json).map_err(|cause| format!("column {name:?}: {cause}"))?;
            ends.push(json.len() as u32);
        }
        json.extend_from_slice(if count == 0 { b"{}" } else { b"}" });
        let json = String::from_utf8(json).map_err(|_| "the row is not UTF-8")?;
        Ok(Self { header: header.clone(), json, ends })
    }

    /// A row of names and JSON values. Of two values under one name, the later stands.
    pub(crate) fn of<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let fields: IndexMap<_, _> = fields.into_iter().collect();
        let value = |index: usize, out: &mut Vec<u8>| {
            out.extend_from_slice(fields[index].as_bytes());
            Ok(())
        };
        Self::build(&Header::new(fields.keys().copied()), value).expect("the values are text")
    }

    pub(crate) fn parse(json: &str) -> Result<Self, String> {
        let fields: IndexMap<String, &RawValue> =
            serde_json::from_str(json).map_err(|error| format!("no JSON object: {error}"))?;
        Ok(Self::of(fields.iter().map(|(name, value)| (name.as_str(), value.get()))))
    }

    /// This row, with the values of `other` in place of its own.
    pub(crate) fn with(&self, other: &Self) -> Self {
        Self::of(self.fields().chain(other.fields()))
    }

    pub(crate) fn json(&self) -> &str {
        &self.json
    }

    pub(crate) fn into_json(self) -> String {
        self.json
    }

    /// Each column's name, and its value as JSON.
    pub(crate) fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        let starts = [0].into_iter().chain(self.ends.iter().copied());
        (self.header.columns.iter().zip(starts.zip(&self.ends))).map(
            |((name, label), (start, end))| {
                (name.as_str(), &self.json[start as usize + label.len()..*end as usize])
            },
        )
    }

    /// A column's value as JSON. Names match in any letter case, as they do in MySQL.
    pub(crate) fn get(&self, column: &str) -> Option<&str> {
        self.fields().find(|(name, _)| name.eq_ignore_ascii_case(column)).map(|(_, value)| value)
    }

    /// A column's value as text; `None` if it is NULL.
    pub(crate) fn text(&self, column: &str) -> Result<Option<Cow<'_, str>>, String> {
        self.get(column).map(text).ok_or_else(|| format!("the row has no column {column:?}"))
    }

    /// The key that `columns` make; `None` if one of them is NULL.
    pub(crate) fn key(&self, columns: &[String]) -> Result<Option<Key>, String> {
        if let [column] = columns {
            return Ok(self.text(column)?.map(Key::from));
        }
        let parts: Result<Option<Vec<_>>, _> = columns.iter().map(|name| self.text(name)).collect();
        Ok(parts?.map(|parts| parts.join(":").into()))
    }
}

/// A JSON string without its quotes, or any other value as it is written; `None` for null.
pub(crate) fn text(json: &str) -> Option<Cow<'_, str>> {
    match json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(plain) if !plain.contains('\\') => Some(plain.into()),
        Some(_) => Some(serde_json::from_str::<String>(json).map_or(json.into(), Cow::Owned)),
        None => (json != "null").then_some(json.into()),
    }
}

/// Every way to cut `key` into the values of `count` columns. There are several if one holds a `:`.
pub(crate) fn splits(key: &str, count: usize) -> Vec<Vec<&str>> {
    const MOST: usize = 256;
    if count <= 1 {
        return vec![vec![key]];
    }
    let cuts = key.match_indices(':').map(|(at, _)| (&key[..at], &key[at + 1..]));
    let whole = |(first, rest)| {
        splits(rest, count - 1).into_iter().map(move |rest| [vec![first], rest].concat())
    };
    cuts.flat_map(whole).take(MOST).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_order_and_digits_and_finds_columns_in_any_case() {
        let row = Row::parse(r#"{"Z": 1.10, "a": "x\"y", "n": null}"#).unwrap();
        assert_eq!(row.json(), r#"{"Z":1.10,"a":"x\"y","n":null}"#);
        let key =
            |columns: &[&str]| row.key(&columns.iter().map(|&c| c.into()).collect::<Vec<_>>());
        assert_eq!(key(&["z", "A"]), Ok(Some("1.10:x\"y".into())));
        assert_eq!(key(&["z", "n"]), Ok(None));
        assert!(key(&["b"]).unwrap_err().contains("no column \"b\""));
        assert_eq!(row.with(&Row::of([("a", "2")])).json(), r#"{"Z":1.10,"a":2,"n":null}"#);
    }

    #[test]
    fn a_key_with_a_colon_in_a_value_splits_both_ways() {
        assert_eq!(splits("a:b:c", 2), [["a", "b:c"], ["a:b", "c"]]);
        assert!(splits("a", 2).is_empty());
    }
}
