//! Spreadsheets as LibreOffice saves them, and some that no one would make by hand.

use snapsync_tests::harness::TestEnv;

use super::{copy_fixture, fixture, records_of, zip};
use crate::support::{COLLECT_ONCE, LAB};

const EXTENSIONS: [&str; 3] = ["xlsx", "xls", "ods"];
const PRICES: &str = r#"{"sku":"007","name":"绿茶\nnew","price":0.1,"gross price":0.2,"sold":false,"since":"2026-01-31T12:00:05.25","opens":"255:10:10","note":""}
{"sku":12345,"name":"Tea  & <milk>","price":2.5,"gross price":5,"sold":true,"since":"2026-01-31","opens":"09:30:00","note":null}
"#;

/// Returns an ods file whose one sheet has a header, and then `rows` in XML.
fn ods_with_rows(rows: &str) -> Vec<u8> {
    let content = format!(
        "<office:spreadsheet><table:table table:name='S'><table:table-row>\
         <table:table-cell><text:p>sku</text:p></table:table-cell>\
         </table:table-row>{rows}</table:table></office:spreadsheet>"
    );
    zip(&[("mimetype", b""), ("META-INF/manifest.xml", b""), ("content.xml", content.as_bytes())])
}

#[tokio::test]
async fn every_format_and_both_epochs_give_the_same_records() {
    let env = TestEnv::start(LAB).await;
    for name in ["prices.xlsx", "prices.xls", "prices.ods", "prices-1904.xlsx", "prices-1904.xls"] {
        copy_fixture(&env, name);
        assert_eq!(records_of(&env, &format!("{name} --key sku")).await, PRICES, "{name}");
    }
    for name in ["renamed.XLS", "no-extension"] {
        env.write(name, fixture("prices.xlsx"));
        assert_eq!(records_of(&env, &format!("{name} --key sku")).await, PRICES, "{name}");
    }
}

#[tokio::test]
async fn a_boolean_that_was_typed_in_libreoffice_is_a_boolean() {
    let env = TestEnv::start(LAB).await;
    let row = "<table:table-row><table:table-cell><text:p>a</text:p></table:table-cell>\
               <table:table-cell office:value-type='boolean' office:boolean-value='true'>\
               <text:p>WAHR</text:p></table:table-cell></table:table-row>";
    env.write("a.ods", ods_with_rows(row));
    let records = records_of(&env, "a.ods --key sku --skip 1 --columns sku,sold").await;
    assert_eq!(records, "{\"sku\":\"a\",\"sold\":true}\n");
}

#[tokio::test]
async fn the_settings_choose_the_sheet_the_columns_and_the_types() {
    let env = TestEnv::start(LAB).await;
    for extension in EXTENSIONS {
        let name = format!("prices.{extension}");
        copy_fixture(&env, &name);
        let hidden = records_of(&env, &format!("{name} --key sku --sheet old")).await;
        assert!(hidden.starts_with(r#"{"sku":"old""#), "{hidden}");

        let publish = format!("publish e {name} --key code");
        env.run(&publish).await.fails(2, "`--sheet`").fails(2, "\"Codes\"");
        env.run(&format!("{publish} --sheet Codes")).await.fails(2, "`--columns`");
        env.run(&format!("{publish} --sheet Nope")).await.fails(2, "no sheet \"Nope\"");

        let source =
            format!("file = '{name}', sheet = 'Codes', columns = ['code', 'dial'], skip = 1");
        let config =
            format!("[datasets.t]\nkey = 'code'\ntypes.dial = 'string'\nsource = {{ {source} }}");
        env.write("c.toml", config);
        env.run(COLLECT_ONCE).await.succeeds();
        assert_eq!(env.run("export t").await.stdout, "{\"code\":\"FR\",\"dial\":\"33\"}\n");
    }
}

#[tokio::test]
async fn a_cell_without_a_value_is_named() {
    let env = TestEnv::start(LAB).await;
    for extension in EXTENSIONS {
        copy_fixture(&env, &format!("prices.{extension}"));
        let output =
            env.run(&format!("publish d prices.{extension} --key sku --sheet Broken")).await;
        output.fails(2, "the cell B2 has the error \"#DIV/0!\"");
    }
    copy_fixture(&env, "uncalculated.xlsx");
    let output = env.run("publish d uncalculated.xlsx --key sku").await;
    output.fails(2, "the cell E4 has a formula without a stored value");
}

#[tokio::test]
async fn a_workbook_from_a_script_is_not_misread() {
    let env = TestEnv::start(LAB).await;
    copy_fixture(&env, "scripted.xlsx");
    let publish = async |flags: &str| env.run(&format!("publish e scripted.xlsx {flags}")).await;
    publish("--key sku --sheet Formula").await.fails(2, "B2 has a formula without a stored value");
    publish("--key sku --sheet Filter").await.fails(2, "`--skip 1` for line 2");
    publish("--sheet Dated").await.fails(2, "unique values are [\"sku\"]");
    publish("--key sku --sheet Dated").await.fails(2, "`--skip 1`");
    let records = records_of(&env, "scripted.xlsx --key sku").await;
    assert_eq!(records, "{\"sku\":\"a\",\"price\":1234.5}\n");
}

#[tokio::test]
async fn a_far_away_cell_is_ignored_if_it_is_empty_and_named_if_it_is_not() {
    let env = TestEnv::start(LAB).await;
    for name in ["far.xlsx", "far.ods"] {
        copy_fixture(&env, name);
        let records = records_of(&env, &format!("{name} --key sku")).await;
        assert_eq!(records, "{\"sku\":\"a\",\"price\":1}\n");
        let output = env.run(&format!("publish d {name} --sheet Filled")).await;
        output.fails(2, "the cell IV60000 has \"stray\"");
    }
    copy_fixture(&env, "far.xls");
    env.run("publish d far.xls").await.fails(2, "far away");
}

#[tokio::test]
async fn a_small_file_that_expands_without_bounds_is_refused() {
    let env = TestEnv::start(LAB).await;
    let row = |row_count: u32, cell_count: u32, text: &str| {
        format!(
            "<table:table-row table:number-rows-repeated='{row_count}'>\
             <table:table-cell table:number-columns-repeated='{cell_count}'>\
             <text:p>{text}</text:p></table:table-cell></table:table-row>"
        )
    };
    env.write(
        "c.toml",
        "[datasets.t]\nkey = 'sku'\nsource.file = 'a.ods'\nlimits.dataset = '1MiB'",
    );
    for (rows, expected) in [
        (row(4_000_000_000, 1, "a"), "row 3: the key \"a\" is already used on row 2"),
        (row(1, 4_000_000_000, "a"), "the cell XFE2 is out of place"),
        (row(1, 1, "<text:s text:c='4000000000'/>"), "`limits.record`"),
        (row(1, 1, &"a".repeat(2 << 20)), "`limits.dataset`"),
    ] {
        env.write("a.ods", ods_with_rows(&rows));
        env.run(COLLECT_ONCE).await.fails(2, expected);
    }
}

#[tokio::test]
async fn a_file_that_is_not_what_its_name_says_is_explained() {
    let env = TestEnv::start(LAB).await;
    env.write("a.csv", fixture("prices.xlsx"));
    env.run("publish d a.csv --key sku").await.fails(2, "a spreadsheet, not text: set `--format`");
    env.write("a.xls", "sku\tname\n1\ttea\n");
    env.run("publish d a.xls --key sku").await.fails(2, "set `--format` to csv");
    for extension in EXTENSIONS {
        let whole = fixture(&format!("prices.{extension}"));
        env.write("cut.xlsx", &whole[..whole.len() / 2]);
        env.run("publish d cut.xlsx --key sku").await.fails(2, "damaged");
    }
}
