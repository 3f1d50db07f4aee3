//! Tests of every format, from the input's bytes to the collection.

use std::{collections::BTreeMap, io::Read};

use super::*;
use crate::{CellType, CollectError, Limits, RecordRules};

pub(super) fn rules(key: &str) -> RecordRules {
    RecordRules { key: key.parse().unwrap(), types: BTreeMap::new(), limits: Limits::default() }
}

/// Returns the records of `input` as sorted `key=value` lines, or the error message.
pub(super) fn read_with(
    rules: &RecordRules,
    format: Format,
    options: &FormatOptions,
    input: &[u8],
) -> Result<String, String> {
    let mut builder = CollectionBuilder::new(rules.clone());
    let result = builder.add_input("in", input, format, options).and_then(|_| builder.finish());
    let collection = result.map_err(|error| match error {
        CollectError::Input(message) => message,
        other => panic!("expected an input error: {other}"),
    })?;
    let text = |bytes| str::from_utf8(bytes).unwrap();
    let records = collection.slots_by_page(0)[0].iter().map(|slot| collection.record(slot));
    let mut lines: Vec<_> =
        records.map(|record| format!("{}={}", text(record.key), text(record.value))).collect();
    lines.sort();
    Ok(lines.join("\n"))
}

fn read(format: Format, input: impl AsRef<[u8]>) -> Result<String, String> {
    read_with(&rules("code"), format, &FormatOptions::default(), input.as_ref())
}

#[track_caller]
pub(super) fn assert_refused(result: Result<String, String>, expected: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(expected), "{message}");
}

/// The records that every variant of the sample CSV file must give.
const SAMPLE_RECORDS: &str =
    "007={\"code\":\"007\",\"name\":\"Zoë\"}\nNA={\"code\":\"NA\",\"name\":\"Namibia\"}";

#[test]
fn untidy_csv_gives_the_same_records_as_clean_csv() {
    for text in [
        "code,name\nNA,Namibia\n007,Zoë\n",
        "\u{FEFF}code,name\r\nNA,Namibia\r\n007,Zoë",
        "code,name\rNA,Namibia\r007,Zoë\r",
        "code;name\nNA;Namibia\n007;\"Zoë\"\n",
        "sep=|\ncode|name\nNA|Namibia\n007|Zoë\n",
        "code\tname\nNA\tNamibia\n007\tZoë\n",
        "\n\ncode,name\n\nNA,Namibia\n,\n  \n007,Zoë\n\n\n",
        "\"Countries, 5\" list\ncode,name\nNA,Namibia\n007,Zoë\n",
        "Code,\nExported,today\n,\ncode,name\nNA,Namibia\n007,Zoë\n",
        " CODE ,name\nNA,Namibia\n007,Zoë\n",
        "code, name\nNA, Namibia\n007, Zoë\n",
        ",code,name,\n,NA,Namibia,\n,007,Zoë\n",
        "code,name\nNA,Namibia\ncode,name\n007,Zoë\n",
    ] {
        assert_eq!(read(Format::Csv, text).as_deref(), Ok(SAMPLE_RECORDS), "{text:?}");
    }
}

#[test]
fn broken_csv_is_refused_with_its_line_number() {
    for (text, expected) in [
        (
            "id,name\n1,a\n",
            "line 1: no header has the key \"code\"; the columns here are [\"id\", \"name\"]",
        ),
        (
            "code,name\r\n\r\na,\"1\r\n2\"\r\n\r\na,3\r\n",
            "line 6: the key \"a\" is already used on line 3",
        ),
        ("code,name\na,1\n ,2\n", "line 3: the key field \"code\" is empty"),
        ("code,name\na,1\nb\n", "line 3: the row has 1 of the header's 2 cells"),
        ("code,name\na,1,5\n", "line 2: cell 3, \"5\", has no name"),
        ("code,name\na,\"one\nb,two\n", "line 2: a quote is never closed"),
        ("code,name\na,\"one\nb,\"two\"\n", "line 2: a quoted cell is not closed"),
        ("code,name\na, \"one\"\n", "line 2: remove the space"),
        ("code,name,name\na,1,2\n", "line 1: two columns are called \"name\""),
        ("a,1\ncode,name\nz,2\n", "line 2: this looks like the header"),
    ] {
        assert_refused(read(Format::Csv, text), expected);
    }
}

#[test]
fn the_encoding_comes_from_the_byte_order_mark_or_the_setting_and_is_never_guessed() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let clean = "code,name\nNA,Namibia\n007,Zoë\n";
    assert_eq!(
        read(Format::Csv, utf16(&format!("\u{FEFF}{clean}"))).as_deref(),
        Ok(SAMPLE_RECORDS)
    );
    assert_refused(read(Format::Csv, utf16(clean)), "set `encoding`");
    assert_refused(read(Format::Jsonl, utf16("{\"code\":1}")), "set `encoding`");

    let latin = b"code,name\nNA,Namibia\n007,Zo\xEB\n";
    let read_latin_as = |name: &str| {
        let options =
            FormatOptions { encoding: Some(name.parse().unwrap()), ..FormatOptions::default() };
        read_with(&rules("code"), Format::Csv, &options, latin)
    };
    assert_refused(read(Format::Csv, latin), "line 3: the text is not UTF-8: set `encoding`");
    assert_eq!(read_latin_as("latin1").as_deref(), Ok(SAMPLE_RECORDS));
    assert_refused(read_latin_as("utf-8"), "line 3: the text is not UTF-8");
    assert_refused(read_latin_as("gbk"), "line 3: the text is not GBK");
}

#[test]
fn binary_input_is_named_and_gets_no_advice_about_settings() {
    let mut random = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = (0..10_000).map(|_| random.u8(..)).collect();
    let tar = [&[b'a'; 257][..], b"ustar\0", b"\ncode\n1\n"].concat();
    let inputs: [(&[u8], &str); 5] = [
        (b"\xFD7zXZ\0\ncode\n1\n", "xz"),
        (&tar, "tar archive"),
        (b"\x89PNG\r\n\x1A\n\0\0\0\rIHDR\0\0\0\x01", "binary"),
        (&[0; 100], "binary"),
        (&noise, "binary"),
    ];
    for (input, expected) in inputs {
        for format in [Format::Csv, Format::Json, Format::Jsonl] {
            for encoding in [None, "gbk".parse().ok(), "utf-16le".parse().ok()] {
                let options = FormatOptions { encoding, ..FormatOptions::default() };
                let message = read_with(&rules("code"), format, &options, input).unwrap_err();
                assert!(message.contains(expected), "{message}");
                assert!(!message.contains("encoding") && !message.contains("format"), "{message}");
            }
        }
    }
}

#[test]
fn text_in_another_encoding_or_with_control_characters_is_not_called_binary() {
    let text = "code,name\n1,北京😀上海\n";
    let encoded = [
        ("gb18030", encoding_rs::GB18030.encode(text).0.into_owned()),
        ("utf-16le", text.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("utf-16be", text.encode_utf16().flat_map(u16::to_be_bytes).collect()),
    ];
    for (name, bytes) in encoded {
        assert_refused(read(Format::Csv, &bytes), "set `encoding`");
        let options = FormatOptions { encoding: name.parse().ok(), ..FormatOptions::default() };
        assert_eq!(
            read_with(&rules("code"), Format::Csv, &options, &bytes),
            read(Format::Csv, text)
        );
    }
    assert!(read(Format::Csv, "PAR1,code\n\0\0\0,1\n").is_ok());
    assert_refused(read(Format::Csv, "code\x01name\n1\x01a\n"), "`delimiter`");
}

#[test]
fn an_input_that_fails_adds_no_records() {
    let options = FormatOptions::default();
    let lines: String = (0..50_000).map(|n| format!("{{\"code\":{n}}}\n")).collect();
    let broken = lines.as_bytes().chain(&b"{"[..]);
    let mut builder = CollectionBuilder::new(rules("code"));
    builder.add_input("in", broken, Format::Jsonl, &options).unwrap_err();
    builder.add_input("in", lines.as_bytes(), Format::Jsonl, &options).unwrap();
    assert_eq!(builder.finish().unwrap().records(), 50_000);
}

#[test]
fn typed_cells_keep_their_digits() {
    let convert = |cell_type, text: &str| {
        let rules = RecordRules { types: [("v".into(), cell_type)].into(), ..rules("k") };
        let input = format!("k;V\na;{text}");
        let record = read_with(&rules, Format::Csv, &FormatOptions::default(), input.as_bytes())?;
        let value_start = r#"a={"k":"a","v":"#.len();
        Ok(record[value_start..record.len() - 1].to_owned())
    };
    for (cell_type, text, expected) in [
        (CellType::Number, "12345678901234567890.10", "12345678901234567890.10"),
        (CellType::Number, " +007 ", "7"),
        (CellType::Number, "-.5E3", "-0.5E3"),
        (CellType::Number, "00", "0"),
        (CellType::Number, "", "null"),
        (CellType::Boolean, "TRUE", "true"),
        (CellType::Json, "[1, {}]", "[1,{}]"),
    ] {
        assert_eq!(convert(cell_type, text).as_deref(), Ok(expected));
    }
    for text in ["1,234", "NaN", "-", "+", "e5", "1 kg", "true", "."] {
        assert_refused(convert(CellType::Number, text), "line 2: column \"v\"");
    }
}

#[test]
fn json_keeps_order_text_and_digits_whatever_its_layout() {
    let expected = r#"12:a"b={"z":1.10,"n":12,"s":"a\"b","o":{"t":"x  \\","u":[1e400]}}"#;
    let record = "{ \"z\": 1.10, \"n\": 12,\t\"s\": \"a\\\"b\", \"o\": {\"t\": \"x  \\\\\", \"u\": [ 1e400 ]} }";
    for (format, at, text) in [
        (Format::Jsonl, None, format!("\r\n{record}\r\n \n")),
        (Format::Json, None, format!("\u{FEFF}[\n{record}\n]")),
        (Format::Json, None, record.into()),
        (Format::Json, Some("/a~1b/1"), format!("{{\"a/b\": [0, [{record}]]}}")),
    ] {
        let options = FormatOptions { at: at.map(String::from), ..FormatOptions::default() };
        assert_eq!(
            read_with(&rules("n,s"), format, &options, text.as_bytes()).as_deref(),
            Ok(expected)
        );
    }
}

#[test]
fn broken_json_is_refused_with_its_line_number() {
    for (format, text, expected) in [
        (
            Format::Jsonl,
            "{\"code\":1}\r\n\r\n{\"code\":\"1\"}",
            "line 3: the key \"1\" is already used on line 1",
        ),
        (
            Format::Jsonl,
            "{\"code\":1}\n{\"Code\":2}",
            "line 2: the record has no key field \"code\"; its fields are [\"Code\"]",
        ),
        (Format::Jsonl, "{\"code\":1}\n{\"code\":2,\"a", "line 2: invalid JSON"),
        (Format::Jsonl, "{\"code\":1}{\"code\":2}", "trailing characters"),
        (Format::Jsonl, "{\"code\":1.5}", "must be a string or an integer"),
        (Format::Jsonl, "{\"code\":null}", "must be a string or an integer"),
        (Format::Jsonl, "{\"code\":1,\"cod\\u0065\":2}", "appears twice"),
        (Format::Jsonl, "[{\"code\":1}]", "set `format` to json"),
        (Format::Json, "[\n{\"code\":1},\n7]", "line 3: a record must be a JSON object"),
        (Format::Json, "[\n{\"code\":1},\n{\"code\":", "line 3: invalid JSON"),
        (Format::Json, "{\"code\":200,\"data\":[{\"code\":1}]}", "set `at`, perhaps to \"/data\""),
        (Format::Jsonl, "{\n\"code\":1\n}", "spans several lines"),
    ] {
        assert_refused(read(format, text), expected);
    }
}

#[test]
fn a_key_may_be_nested_but_a_name_with_that_dot_wins() {
    let read = |key: &str, text: &str| {
        read_with(&rules(key), Format::Json, &FormatOptions::default(), text.as_bytes())
    };
    for (record, key) in [
        (r#"{"a":{"b":{"c":"x"}}}"#, "x"),
        (r#"{"a":{"b.c":7}}"#, "7"),
        (r#"{"a":{"b":{"c":"x"}},"a.b.c":"y"}"#, "y"),
    ] {
        let geojson = format!(r#"{{"type": "FeatureCollection", "features": [{record}]}}"#);
        assert_eq!(read("a.b.c", &geojson), Ok(format!("{key}={record}")));
    }
    assert_refused(read("a.b", r#"[{"a":[{"b":1}]}]"#), "no key field \"a.b\"");
    assert_refused(read("a.b", r#"[{"a":{"b":1,"b":2}}]"#), "appears twice");
    assert_refused(read("b", r#"[{"a":{"b":1}}]"#), "the key may be \"a.b\"");
}

#[test]
fn the_names_of_a_keyed_object_become_the_key_field() {
    let options = FormatOptions { keyed: Some(true), ..FormatOptions::default() };
    let read_keyed =
        |text: &str| read_with(&rules("code"), Format::Json, &options, text.as_bytes());
    let text = r#"{ "1": { "code": 1 }, "a\u0022": { "n": 1.10 }, "b": { }, "c": [1], "d": null }"#;
    let expected = [
        r#"1={"code":1}"#,
        r#"a"={"code":"a\"","n":1.10}"#,
        r#"b={"code":"b"}"#,
        r#"c={"code":"c","value":[1]}"#,
        r#"d={"code":"d","value":null}"#,
    ];
    assert_eq!(read_keyed(text), Ok(expected.join("\n")));
    assert_refused(read(Format::Json, text), "set `keyed = true`");
    assert_refused(read_keyed("{\"a\":1,\n\"a\":2}"), "line 2: the key \"a\" is already used");
    assert_refused(read_keyed(r#"{"a":{"code":"b"}}"#), "another value in its field \"code\"");
    assert_refused(read_keyed("[]"), "needs an object");
}

#[test]
fn limits_are_exact_and_endless_input_is_refused() {
    let nested = |depth: usize| {
        format!("{{\"code\":1,\"a\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1))
    };
    assert!(read(Format::Jsonl, nested(128)).is_ok());
    assert_refused(read(Format::Jsonl, nested(129)), "limit of 128");
    assert_refused(read(Format::Json, format!("[{}]", nested(200_000))), "limit of 128");
    assert!(read(Format::Csv, format!("code\n{}", "k".repeat(1024))).is_ok());
    assert_refused(read(Format::Csv, format!("code\n{}", "k".repeat(1025))), "`limits.key`");

    let limits = Limits {
        record: "1KiB".parse().unwrap(),
        dataset: "1MiB".parse().unwrap(),
        ..Limits::default()
    };
    let rules = RecordRules { limits, ..rules("code") };
    for (format, start, expected) in [
        (Format::Jsonl, "{\"code\":\"", "line 1: the record is larger than the limit of 1.0 KiB"),
        (Format::Csv, "code\na\n\"", "line 3: the record is larger"),
        (Format::Json, "[", "`limits.dataset`"),
    ] {
        let endless = start.as_bytes().chain(std::io::repeat(b'x'));
        let error = CollectionBuilder::new(rules.clone())
            .add_input("in", endless, format, &FormatOptions::default())
            .unwrap_err();
        assert_refused(Err(error.to_string()), expected);
    }
    let rows: String = (0..100_000).map(|n| format!("{n}\n")).collect();
    let large = format!("code\n{rows}");
    let result = read_with(&rules, Format::Csv, &FormatOptions::default(), large.as_bytes());
    assert_refused(result, "`limits.dataset`");
}

#[test]
fn lines_are_counted_across_blocks() {
    let padding = "x".repeat(100);
    let rows: String = (0..12_000).map(|n| format!("{n},\"{padding}\r\n\"\r\n")).collect();
    assert_eq!(read(Format::Csv, format!("code,v\r\n{rows}")).unwrap().lines().count(), 12_000);
    let repeated = read(Format::Csv, format!("code,v\r\n{rows}6000,a"));
    assert_refused(repeated, "line 24002: the key \"6000\" is already used on line 12002");
    let lines: String =
        (0..12_000).map(|n| format!("{{\"code\":{n},\"v\":\"{padding}\"}},\n")).collect();
    assert_refused(
        read(Format::Json, format!("[{lines}{{}}]")),
        "line 12001: the record has no key",
    );
    assert_refused(
        read(Format::Jsonl, lines.replace(",\n", "\n") + "{}"),
        "line 12001: the record has no key",
    );
}
