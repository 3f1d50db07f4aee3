//! Converts the text of a CSV cell to a JSON value, or to a part of a key.

use std::borrow::Cow;

use serde::de::IgnoredAny;

use crate::{CellType, formats::object::write_compact, quoting::Quoted};

/// The Unicode minus sign, which is accepted in place of `-`.
const UNICODE_MINUS: char = '\u{2212}';

/// Appends the text of a cell to `out`, as a JSON value of the given type.
pub fn write_cell(text: &str, cell_type: CellType, out: &mut Vec<u8>) -> Result<(), String> {
    match cell_type {
        CellType::String => serde_json::to_writer(out, text).map_err(|error| error.to_string())?,
        _ if text.trim().is_empty() => out.extend(b"null"),
        CellType::Number => out.extend(to_json_number(text.trim())?.as_bytes()),
        CellType::Boolean => match text.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "1" => out.extend(b"true"),
            "false" | "no" | "0" => out.extend(b"false"),
            _ => return Err(format!("{} is not true, false, yes, no, 1 or 0", Quoted(text))),
        },
        CellType::Json => {
            if let Err(error) = serde_json::from_str::<IgnoredAny>(text) {
                return Err(format!("{} is not JSON: {error}", Quoted(text)));
            }
            // The value is a field of the record, so it is already one level deep.
            write_compact(text, 1, out)?;
        }
    }
    Ok(())
}

/// Appends a key cell to `key`.
///
/// A number is written as it will appear in the record, so that publishing an export of the
/// dataset gives the same key.
pub(super) fn write_key_part(
    text: &str,
    cell_type: CellType,
    key: &mut String,
) -> Result<(), String> {
    let is_integer = |number: &Cow<'_, str>| !number.contains(['.', 'e', 'E']);
    let part = match cell_type {
        CellType::String => Some(text.into()),
        CellType::Number => to_json_number(text.trim()).ok().filter(is_integer),
        _ => None,
    };
    let Some(part) = part else {
        return Err(format!("must be a string or an integer, but is {}", Quoted(text)));
    };
    key.push_str(&part);
    Ok(())
}

/// Returns `text` as a JSON number with the same digits.
///
/// JSON allows no plus sign, no leading zeros and no leading point, so those are corrected.
fn to_json_number(text: &str) -> Result<Cow<'_, str>, String> {
    if is_json_number(text) {
        return Ok(text.into());
    }
    let (sign, unsigned) = match text.strip_prefix(['-', UNICODE_MINUS]) {
        Some(unsigned) => ("-", unsigned),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let significant = unsigned.trim_start_matches('0');
    let zero = if starts_with_digit(significant) { "" } else { "0" };
    let number = format!("{sign}{zero}{significant}");

    // Without this check, the added zero would turn text such as `e5` or `-` into a number.
    let starts_like_number = unsigned.starts_with('.') || starts_with_digit(unsigned);
    if starts_like_number && is_json_number(&number) {
        return Ok(number.into());
    }
    Err(format!(
        "{} is not a number: write it like -1234.5, without separators or units",
        Quoted(text)
    ))
}

fn is_json_number(text: &str) -> bool {
    text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        && serde_json::from_str::<IgnoredAny>(text).is_ok()
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit())
}
