use jiff::tz::TimeZone;
use serde_json::json;

use super::*;
use crate::capture::Change;

fn events(format: Format, is_typed: bool, message: impl ToString) -> Vec<Event> {
    let (zone, mut batch) = (TimeZone::get("Asia/Shanghai").unwrap(), Batch::default());
    read(message.to_string().as_bytes(), &Dialect { format, is_typed, zone }, &mut batch);
    batch.events
}

fn rows(format: Format, is_typed: bool, message: impl ToString) -> [String; 2] {
    match &events(format, is_typed, message)[..] {
        [Event::Row(Change { before, after, .. })] => {
            [before, after].map(|row| row.as_ref().map_or("", Row::json).into())
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn canal_values_become_those_of_a_query_if_asked() {
    for (declared, sent, plain, typed) in [
        ("INT(5) UNSIGNED ZEROFILL", "007", r#""007""#, "7"),
        (
            "decimal(30,2)",
            "12345678901234567890.10",
            r#""12345678901234567890.10""#,
            "12345678901234567890.10",
        ),
        ("enum('a','it''s')", "2", r#""it's""#, r#""it's""#),
        ("SET('a','b','c')", "5", r#""a,c""#, r#""a,c""#),
        ("binary(3)", "\u{ff}", "\"\u{ff}\"", r#""/wAA""#),
        ("json", r#"{"a": 1}"#, r#""{\"a\": 1}""#, r#"{"a":1}"#),
        (
            "timestamp(3)",
            "2026-01-01 07:00:00.5",
            r#""2026-01-01 07:00:00.5""#,
            r#""2025-12-31T23:00:00.500Z""#,
        ),
    ] {
        let message = json!({ "type": "INSERT", "database": "d", "table": "t", "data": [{ "v": sent }], "mysqlType": { "v": declared } });
        let after = |is_typed| rows(Format::Canal, is_typed, &message)[1].clone();
        assert_eq!(
            [after(false), after(true)],
            [plain, typed].map(|value| format!("{{\"v\":{value}}}"))
        );
    }
}

#[test]
fn in_old_a_missing_column_is_unchanged_and_null_was_null() {
    let (data, old) = (json!({ "a": "1", "b": "2" }), json!({ "b": null }));
    let canal =
        json!({ "type": "UPDATE", "database": "d", "table": "t", "data": [data], "old": [old] });
    let maxwell =
        json!({ "type": "update", "database": "d", "table": "t", "data": data, "old": old });
    let expected = [r#"{"a":"1","b":null}"#, r#"{"a":"1","b":"2"}"#];
    assert_eq!(rows(Format::Canal, false, canal), expected);
    assert_eq!(rows(Format::Maxwell, false, maxwell), expected);
}

#[test]
fn a_debezium_schema_makes_values_readable() {
    let field = |name: &str| json!({ "field": name, "name": format!("io.debezium.{name}"), "parameters": { "scale": "3" } });
    let fields = ["Date", "Decimal", "MicroTime", "Timestamp"].map(field);
    let after = json!({ "Date": 19439, "Decimal": "/w==", "MicroTime": -3_600_500_000_i64, "Timestamp": 1000 });
    let payload = json!({ "op": "r", "after": after, "source": { "db": "d", "table": "t" } });
    let message = json!({ "schema": { "fields": [{ "field": "after", "fields": fields }] }, "payload": payload });
    assert_eq!(
        rows(Format::Debezium, false, message)[1],
        r#"{"Date":"2023-03-23","Decimal":-0.001,"MicroTime":"-01:00:00.5","Timestamp":"1970-01-01T00:00:01"}"#
    );
}

#[test]
fn what_cannot_be_read_is_malformed_and_a_tombstone_is_nothing() {
    let maxwell = r#"{"type":"insert","database":"d","table":"t","data":{"a":1}}"#;
    let deep = maxwell.replace('1', &("[".repeat(500) + &"]".repeat(500)));
    for (format, message) in [
        (Format::Canal, "{"),
        (Format::Canal, maxwell),
        (Format::Debezium, maxwell),
        (Format::Maxwell, &deep),
    ] {
        assert!(
            matches!(events(format, false, message)[..], [Event::Malformed { .. }]),
            "{message}"
        );
    }
    assert_eq!(events(Format::Debezium, false, "null"), []);
}
