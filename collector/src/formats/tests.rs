use std::collections::BTreeMap;

use super::*;
use crate::{CellType, Limits};

fn rules(key: &str) -> RecordRules {
    RecordRules { key: key.parse().unwrap(), types: BTreeMap::new(), limits: Limits::default() }
}

/// The records as sorted `key=value` lines, or the message.
fn read_with(
    rules: &RecordRules,
    format: Format,
    syntax: &FormatOptions,
    input: &[u8],
) -> Result<String, String> {
    let mut intake = Intake::new(rules.clone());
    let read = intake.read("in", input, format, syntax).and_then(|_| intake.finish());
    let collection = read.map_err(|error| match error {
        CollectError::Input(message) => message,
        other => panic!("not blamed on the input: {other}"),
    })?;
    let text = |bytes| str::from_utf8(bytes).unwrap();
    let records = collection.pages(0)[0].iter().map(|slot| collection.record(slot));
    let mut lines: Vec<_> = records.map(|r| format!("{}={}", text(r.key), text(r.value))).collect();
    lines.sort();
    Ok(lines.join("\n"))
}

fn read(format: Format, input: impl AsRef<[u8]>) -> Result<String, String> {
    read_with(&rules("code"), format, &FormatOptions::default(), input.as_ref())
}

#[track_caller]
fn assert_refused(result: Result<String, String>, expected: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(expected), "{message}");
}

const CLEAN: &str =
    "007={\"code\":\"007\",\"name\":\"Zoë\"}\nNA={\"code\":\"NA\",\"name\":\"Namibia\"}";

#[test]
fn a_csv_as_people_save_it_reads_like_a_clean_one() {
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
        assert_eq!(read(Format::Csv, text).as_deref(), Ok(CLEAN), "{text:?}");
    }
}

#[test]
fn a_broken_csv_is_refused_with_its_line() {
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
fn text_is_decoded_by_its_mark_or_its_setting_and_never_guessed() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let clean = "code,name\nNA,Namibia\n007,Zoë\n";
    assert_eq!(read(Format::Csv, utf16(&format!("\u{FEFF}{clean}"))).as_deref(), Ok(CLEAN));
    assert_refused(read(Format::Csv, utf16(clean)), "set `encoding`");
    assert_refused(read(Format::Jsonl, utf16("{\"code\":1}")), "set `encoding`");

    let latin = b"code,name\nNA,Namibia\n007,Zo\xEB\n";
    let named = |name: &str| {
        let syntax =
            FormatOptions { encoding: Some(name.parse().unwrap()), ..FormatOptions::default() };
        read_with(&rules("code"), Format::Csv, &syntax, latin)
    };
    assert_refused(read(Format::Csv, latin), "line 3: the text is not UTF-8: set `encoding`");
    assert_eq!(named("latin1").as_deref(), Ok(CLEAN));
    assert_refused(named("utf-8"), "line 3: the text is not UTF-8");
    assert_refused(named("gbk"), "line 3: the text is not GBK");
}

#[test]
fn typed_cells_keep_their_digits() {
    let cell = |kind, text: &str| {
        let rules = RecordRules { types: [("v".into(), kind)].into(), ..rules("k") };
        let record = read_with(
            &rules,
            Format::Csv,
            &FormatOptions::default(),
            format!("k;V\na;{text}").as_bytes(),
        )?;
        Ok(record["a={\"k\":\"a\",\"v\":".len()..record.len() - 1].to_owned())
    };
    for (kind, text, expected) in [
        (CellType::Number, "12345678901234567890.10", "12345678901234567890.10"),
        (CellType::Number, " +007 ", "7"),
        (CellType::Number, "-.5E3", "-0.5E3"),
        (CellType::Number, "00", "0"),
        (CellType::Number, "", "null"),
        (CellType::Boolean, "TRUE", "true"),
        (CellType::Json, "[1, {}]", "[1,{}]"),
    ] {
        assert_eq!(cell(kind, text).as_deref(), Ok(expected));
    }
    for text in ["1,234", "NaN", "-", "+", "e5", "1 kg", "true", "."] {
        assert_refused(cell(CellType::Number, text), "line 2: column \"v\"");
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
        let syntax = FormatOptions { at: at.map(String::from), ..FormatOptions::default() };
        assert_eq!(
            read_with(&rules("n,s"), format, &syntax, text.as_bytes()).as_deref(),
            Ok(expected)
        );
    }
}

#[test]
fn broken_json_is_refused_with_its_line() {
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
fn limits_hold_exactly_and_endless_input_is_refused() {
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
        let error = Intake::new(rules.clone())
            .read("in", endless, format, &FormatOptions::default())
            .unwrap_err();
        assert_refused(Err(error.to_string()), expected);
    }
    let rows: String = (0..100_000).map(|n| format!("{n}\n")).collect();
    let large = read_with(
        &rules,
        Format::Csv,
        &FormatOptions::default(),
        format!("code\n{rows}").as_bytes(),
    );
    assert_refused(large, "`limits.dataset`");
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
