//! Turns the text of a PostgreSQL value into the JSON that the server's `row_to_json` gives.

use std::collections::BTreeMap;

use serde::Deserialize;
use snapsync_collector::sql::row_writer::write_json;
use tokio_postgres::types::Type;

use super::database::{Database, oid_array};
use crate::{error::Result, model::ColumnType};

/// Describes the types `$1`, and all types that they are made of.
const TYPES_SQL: &str = "
    WITH RECURSIVE used(oid) AS (
        SELECT unnest($1::oid[])
        UNION
        SELECT inner_type FROM used JOIN pg_type t USING (oid), LATERAL (
            VALUES (t.typbasetype), (t.typelem)
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
        ) AS parts(inner_type)
    )
    SELECT oid::bigint, typtype AS kind, typdelim AS delimiter,
        nullif(typbasetype, 0)::bigint AS base,
        CASE WHEN typlen = -1 THEN nullif(typelem, 0)::bigint END AS element,
        EXISTS (
            SELECT FROM pg_cast WHERE castsource = t.oid AND casttarget = 'json'::regtype
        ) AS has_cast_to_json,
        ARRAY(
            SELECT enumlabel || xmin FROM pg_enum WHERE enumtypid = t.oid ORDER BY pg_enum.oid
        ) AS labels,
        ARRAY(
            SELECT json_build_array(attname, atttypid::bigint) FROM pg_attribute
            WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum
        ) AS fields,
        current_setting('DateStyle') LIKE 'ISO%' AS has_iso_dates
    FROM used JOIN pg_type t USING (oid)";

/// Some of a database's types, by their ids.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Types(BTreeMap<u32, TypeDescription>);

#[derive(Debug, PartialEq, Deserialize)]
struct TypeDescription {
    oid: u32,
    /// `c` is a composite type, `e` an enum, `r` a range and `m` a multirange.
    kind: char,
    /// The character between the elements of an array of this type.
    delimiter: char,
    /// The type that a domain restricts.
    base: Option<u32>,
    /// The type of an array's elements.
    element: Option<u32>,
    has_cast_to_json: bool,
    /// Each label of an enum, followed by the transaction that has last written it.
    labels: Vec<String>,
    /// The names and types of a composite type's fields.
    fields: Vec<(String, u32)>,
    /// True if the server's queries write the dates inside a range as the stream reads them.
    has_iso_dates: bool,
}

/// How the text of a value becomes JSON.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum JsonForm {
    String,
    Number,
    Boolean,
    Json,
    /// A timestamp, with or without a time zone.
    Timestamp,
    Array {
        element: Box<Self>,
        delimiter: char,
    },
}

impl Types {
    pub(super) async fn read(
        database: &Database,
        oids: impl IntoIterator<Item = u32>,
    ) -> Result<Self> {
        let types: Vec<TypeDescription> = database.query_as(TYPES_SQL, &[&oid_array(oids)]).await?;
        Ok(Self(types.into_iter().map(|found| (found.oid, found)).collect()))
    }

    /// Returns `None` if only the server can write the JSON, so that a row must be fetched.
    pub(super) fn json_form(&self, oid: u32) -> Option<JsonForm> {
        let description = self.0.get(&oid);
        if let Some(base) = description.and_then(|found| found.base) {
            return self.json_form(base);
        }
        match Type::from_oid(oid) {
            Some(Type::BOOL) => return Some(JsonForm::Boolean),
            Some(Type::INT2 | Type::INT4 | Type::INT8) => return Some(JsonForm::Number),
            Some(Type::FLOAT4 | Type::FLOAT8 | Type::NUMERIC) => return Some(JsonForm::Number),
            Some(Type::JSON | Type::JSONB) => return Some(JsonForm::Json),
            Some(Type::TIMESTAMP | Type::TIMESTAMPTZ) => return Some(JsonForm::Timestamp),
            // These are arrays in JSON, but their text is not that of an array.
            Some(Type::INT2_VECTOR | Type::OID_VECTOR) => return None,
            _ => {}
        }
        let description = description?;
        if let Some(element) = description.element {
            let delimiter = self.0.get(&element)?.delimiter;
            return Some(JsonForm::Array { element: self.json_form(element)?.into(), delimiter });
        }
        let may_have_other_dates =
            matches!(description.kind, 'r' | 'm') && !description.has_iso_dates;
        let needs_server =
            description.kind == 'c' || description.has_cast_to_json || may_have_other_dates;
        (!needs_server).then_some(JsonForm::String)
    }

    /// Returns the type by which the values in Debezium's messages are converted.
    pub(super) fn column_type(&self, oid: u32, declared_type: &str) -> ColumnType {
        match (self.0.get(&oid), Type::from_oid(oid)) {
            (Some(TypeDescription { base: Some(base), .. }), _) => self.column_type(*base, ""),
            (Some(TypeDescription { kind: 'e', .. }), _) => ColumnType::Text,
            (_, Some(Type::INT2 | Type::INT4 | Type::INT8)) => {
                ColumnType::Integer { is_unsigned: false }
            }
            (_, Some(Type::NUMERIC)) if declared_type.starts_with("numeric(") => ColumnType::Number,
            (_, Some(Type::TEXT | Type::VARCHAR | Type::BPCHAR)) => ColumnType::Text,
            (_, Some(Type::UUID)) => ColumnType::Uuid,
            (_, Some(Type::DATE)) => ColumnType::Date,
            _ => ColumnType::Unknown,
        }
    }

    /// Returns the enum labels and field names in a type. Renaming one changes values in place.
    pub(super) fn inner_names(&self, oid: u32) -> Vec<&str> {
        let Some(description) = self.0.get(&oid) else { return Vec::new() };
        let mut names: Vec<_> = description.labels.iter().map(String::as_str).collect();
        for (name, field_type) in &description.fields {
            names.push(name);
            names.extend(self.inner_names(*field_type));
        }
        if let Some(inner) = description.base.or(description.element) {
            names.extend(self.inner_names(inner));
        }
        names
    }
}

impl JsonForm {
    /// Appends the JSON for `text`, which the server wrote with ISO dates and in UTC.
    pub(super) fn write(&self, text: &str, out: &mut Vec<u8>) -> Result<(), String> {
        match self {
            // NaN and the infinities are strings.
            Self::Number if text.ends_with(|last: char| last.is_ascii_digit()) => {
                out.extend_from_slice(text.as_bytes());
            }
            Self::String | Self::Number => write_json(text, out),
            Self::Boolean => write_json(&(text == "t"), out),
            Self::Json => out.extend_from_slice(on_one_line(text.trim_ascii()).as_bytes()),
            Self::Timestamp => {
                write_json(&text.replacen(' ', "T", 1).replace("+00", "+00:00"), out)
            }
            Self::Array { element, delimiter } => write_array(text, element, *delimiter, out)?,
        }
        Ok(())
    }
}

/// Replaces the line breaks and tabs that a `json` column keeps between its tokens.
pub(super) fn on_one_line(json: &str) -> String {
    json.replace(['\n', '\r', '\t'], " ")
}

/// Appends the JSON for the text of an array, such as `{{1,NULL},{"a b",4}}`.
fn write_array(
    text: &str,
    element: &JsonForm,
    delimiter: char,
    out: &mut Vec<u8>,
) -> Result<(), String> {
    const MALFORMED: &str = "the array is malformed";
    // Bounds such as `[0:1]=` may come first. JSON does not have them.
    let mut rest = &text[text.find('{').ok_or(MALFORMED)?..];
    while let Some(first) = rest.chars().next() {
        let mut length = 1;
        match first {
            '{' => out.push(b'['),
            '}' => out.push(b']'),
            _ if first == delimiter => out.push(b','),
            '"' => {
                let (value, quoted_length) = unquote(rest).ok_or(MALFORMED)?;
                element.write(&value, out)?;
                length = quoted_length;
            }
            _ => {
                length = rest.find([delimiter, '}']).ok_or(MALFORMED)?;
                match &rest[..length] {
                    "NULL" => out.extend_from_slice(b"null"),
                    value => element.write(value, out)?,
                }
            }
        }
        rest = &rest[length..];
    }
    Ok(())
}

/// Returns the quoted element that `text` starts with, and its length with the quotes.
fn unquote(text: &str) -> Option<(String, usize)> {
    let mut value = String::new();
    let mut characters = text.char_indices().skip(1);
    loop {
        match characters.next()? {
            (index, '"') => return Some((value, index + 1)),
            (_, '\\') => value.push(characters.next()?.1),
            (_, character) => value.push(character),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn json(form: &JsonForm, text: &str) -> Result<String, String> {
        let mut out = Vec::new();
        form.write(text, &mut out).map(|()| String::from_utf8(out).unwrap())
    }

    #[test]
    fn an_array_keeps_its_dimensions_and_tells_null_from_the_word() {
        let texts = JsonForm::Array { element: JsonForm::String.into(), delimiter: ',' };
        let converted = json(&texts, r#"[0:1][1:2]={{é,NULL},{"NULL","a\"},\\"}}"#);
        assert_eq!(converted.unwrap(), r#"[["é",null],["NULL","a\"},\\"]]"#);
        assert_eq!(json(&texts, "{}").unwrap(), "[]");
        assert!(json(&texts, r#"{"a}"#).is_err());
    }
}
