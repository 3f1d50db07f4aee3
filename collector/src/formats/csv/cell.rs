//! A CSV cell as a JSON value.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use crate::{CellType, error::Quoted, formats::object::compact};

/// Appends the JSON value that the text of a cell stands for.
pub fn write(text: &str, kind: CellType, out: &mut Vec<u8>) -> Result<(), String> {
    let trimmed = || text.trim();
    match kind {
        CellType::String => serde_json::to_writer(out, text).map_err(|error| error.to_string())?,
        _ if trimmed().is_empty() => out.extend(b"null"),
        CellType::Number => out.extend(number(trimmed())?.as_bytes()),
        CellType::Boolean => out.extend(match trimmed().to_ascii_lowercase().as_str() {
            "true" | "yes" | "1" => &b"true"[..],
            "false" | "no" | "0" => b"false",
            _ => return Err(format!("{} is not true, false, yes, no, 1 or 0", Quoted(text))),
        }),
        CellType::Json => {
            let invalid = |error| format!("{} is not JSON: {error}", Quoted(text));
            serde_json::from_str::<IgnoredAny>(text).map_err(invalid)?;
            compact(text, 1, out)?;
        }
    }
    Ok(())
}

/// Appends a key cell as the record will show it, so that an export gives the same key.
pub(super) fn write_key(text: &str, kind: CellType, key: &mut String) -> Result<(), String> {
    let is_integer = |number: &Cow<'_, str>| !number.contains(['.', 'e', 'E']);
    let part = match kind {
        CellType::String => Some(text.into()),
        CellType::Number => number(text.trim()).ok().filter(is_integer),
        _ => None,
    };
    let part =
        part.ok_or_else(|| format!("must be a string or an integer, but is {}", Quoted(text)))?;
    key.push_str(&part);
    Ok(())
}

/// The same digits as a JSON number, which allows no plus sign, leading zero or bare point.
fn number(text: &str) -> Result<Cow<'_, str>, String> {
    let is_json = |text: &str| {
        text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
            && serde_json::from_str::<IgnoredAny>(text).is_ok()
    };
    if is_json(text) {
        return Ok(text.into());
    }
    let (sign, unsigned) = match text.strip_prefix(['-', '−']) {
        Some(unsigned) => ("-", unsigned),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let digits = unsigned.trim_start_matches('0');
    let zero = if digits.starts_with(|first: char| first.is_ascii_digit()) { "" } else { "0" };
    Some(format!("{sign}{zero}{digits}"))
        .filter(|number| {
            unsigned.starts_with(|first: char| first == '.' || first.is_ascii_digit())
                && is_json(number)
        })
        .map(Cow::Owned)
        .ok_or_else(|| {
            format!(
                "{} is not a number: write it like -1234.5, without separators or units",
                Quoted(text)
            )
        })
}
