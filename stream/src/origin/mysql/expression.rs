//! Writes the SQL expression that stores a value in a column.
//!
//! For most values that is one parameter. But when MySQL parses JSON, it reads every number with a
//! fraction as a double, and may get the last digit of a long one wrong. Such numbers are therefore
//! passed as parameters of their own, and put into the parsed document.

use std::borrow::Cow;

use indexmap::IndexMap;
use mysql_async::Value;
use serde_json::value::RawValue;

use crate::model::{Column, ColumnType};

/// MySQL's parser is exact for a number with at most this many digits and no exponent.
const MAX_EXACTLY_PARSED_DIGITS: usize = 15;
/// MySQL's limits for a DECIMAL.
const MAX_DECIMAL_DIGITS: usize = 65;
const MAX_DECIMAL_SCALE: usize = 30;
/// MySQL refuses a document that is nested more deeply.
const MAX_DEPTH: usize = 100;
/// Each replaced number takes two of the 65,535 parameters that a statement can have.
const MAX_REPLACED_NUMBERS: usize = 16_000;

/// A number that MySQL's JSON parser may change.
#[derive(Debug, PartialEq)]
enum ExactNumber<'a> {
    Double(f64),
    Decimal { digits: &'a str, scale: usize },
}

/// Returns the SQL that stores `json` in `column`, and appends its parameters to `params`.
///
/// Fails if the column cannot hold the value exactly.
pub(crate) fn value_expression(
    column: &Column,
    json: &str,
    params: &mut Vec<Value>,
) -> Result<Cow<'static, str>, String> {
    params.push(column.json_to_param(json)?);
    let mut numbers = Vec::new();
    if column.column_type == ColumnType::Json {
        find_numbers(json, "$", 0, &mut numbers)
            .map_err(|cause| format!("the column {:?} {cause}", column.name))?;
    }
    if numbers.is_empty() {
        return Ok("?".into());
    }
    let mut sql = String::from("JSON_REPLACE(CAST(? AS JSON)");
    for (path, number) in numbers {
        params.push(path.into());
        match number {
            ExactNumber::Double(double) => {
                sql += ", ?, ? + 0E0";
                params.push(double.into());
            }
            ExactNumber::Decimal { digits, scale } => {
                sql += &format!(", ?, CAST(? AS DECIMAL({MAX_DECIMAL_DIGITS},{scale}))");
                params.push(digits.into());
            }
        }
    }
    Ok((sql + ")").into())
}

/// Adds the numbers in `json` that MySQL's parser may change to `found`, each with its JSON path.
fn find_numbers<'a>(
    json: &'a str,
    path: &str,
    depth: usize,
    found: &mut Vec<(String, ExactNumber<'a>)>,
) -> Result<(), String> {
    match json.as_bytes().first() {
        _ if depth > MAX_DEPTH => {}
        Some(b'{') => {
            let fields: IndexMap<String, &RawValue> =
                serde_json::from_str(json).unwrap_or_default();
            for (name, value) in fields {
                let path = format!("{path}.{}", serde_json::Value::from(name));
                find_numbers(value.get(), &path, depth + 1, found)?;
            }
        }
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
            for (index, item) in items.into_iter().enumerate() {
                find_numbers(item.get(), &format!("{path}[{index}]"), depth + 1, found)?;
            }
        }
        Some(b'-' | b'0'..=b'9') => {
            found.extend(classify_number(json)?.map(|number| (path.to_owned(), number)));
        }
        _ => {}
    }
    if found.len() > MAX_REPLACED_NUMBERS {
        return Err(format!("has more than {MAX_REPLACED_NUMBERS} numbers that MySQL may round"));
    }
    Ok(())
}

/// Returns how to pass a JSON number so that it keeps its digits, or `None` if parsing keeps them.
fn classify_number(text: &str) -> Result<Option<ExactNumber<'_>>, String> {
    if text.parse::<i64>().is_ok() || text.parse::<u64>().is_ok() {
        return Ok(None);
    }
    let double: f64 = text.parse().unwrap_or(f64::NAN);
    if text.contains(['e', 'E']) && double.is_finite() {
        return Ok(Some(ExactNumber::Double(double)));
    }
    let digit_count = text.bytes().filter(u8::is_ascii_digit).count();
    let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let is_short = digit_count <= MAX_EXACTLY_PARSED_DIGITS;
    // MySQL shows a double with its fewest digits, and uses an exponent outside this range.
    let is_shown_as_double = scale > 0
        && double.to_string() == text.trim_end_matches(".0")
        && (is_short || (1e-15..1e15).contains(&double.abs()));
    if is_shown_as_double {
        return Ok((!is_short).then_some(ExactNumber::Double(double)));
    }
    if !double.is_finite() || digit_count > MAX_DECIMAL_DIGITS || scale > MAX_DECIMAL_SCALE {
        return Err("has a number with more digits than MySQL can store in JSON".into());
    }
    Ok(Some(ExactNumber::Decimal { digits: text, scale }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expression(json: &str) -> Result<(String, Vec<Value>), String> {
        let column = Column { column_type: ColumnType::Json, ..Column::untyped("doc") };
        let mut params = Vec::new();
        let sql = value_expression(&column, json, &mut params)?;
        Ok((sql.into(), params.split_off(1)))
    }

    #[test]
    fn ordinary_json_is_one_parameter() {
        let json = r#"[1,-2.5,3.0,0.0,18446744073709551615,"1.10",null]"#;
        assert_eq!(expression(json), Ok(("?".into(), Vec::new())));
    }

    #[test]
    fn numbers_that_parsing_may_change_are_parameters_of_their_own() {
        let (sql, params) = expression(r#"{"a?":[12.50],"b":0.30000000000000004}"#).unwrap();
        assert_eq!(sql, "JSON_REPLACE(CAST(? AS JSON), ?, CAST(? AS DECIMAL(65,2)), ?, ? + 0E0)");
        let expected: [Value; 4] =
            [r#"$."a?"[0]"#.into(), "12.50".into(), r#"$."b""#.into(), (0.1_f64 + 0.2).into()];
        assert_eq!(params, expected);
    }

    #[test]
    fn a_number_that_no_type_can_hold_is_refused_with_the_name_of_its_column() {
        assert!(expression(&"7".repeat(66)).unwrap_err().contains("\"doc\""));
    }
}
