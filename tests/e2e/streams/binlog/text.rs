//! Values whose text depends on the server: character sets, labels and addresses.

use mysql_async::prelude::Queryable;
use snapsync_tests::harness::wait_until;

use super::scenario::FOLLOW_T;
use crate::streams::support::{Shop, wait_for_route};

/// Runs `insert` while a stream follows the table that `create` makes. Asserts that the rows came
/// from the binlog, and that they equal those of a query.
async fn assert_binlog_equals_query(shop: &mut Shop, create: &str, insert: &str) {
    let stream = shop.follow(create, FOLLOW_T).await;
    shop.execute(&format!("SET NAMES utf8mb4, sql_mode = ''; {insert}")).await;
    let row_count = shop.query("SELECT id FROM t").await.len();
    wait_for_route(&shop.env, "out", |route| route["delivered"] == row_count).await;
    assert_eq!(stream.log_count("resyncing"), 0, "{}", stream.log());

    let url = shop.database.url();
    let source = format!("source = {{ sql = '{url}', query = 'SELECT * FROM t' }}");
    shop.env.write("c.toml", format!("[datasets.queried]\nkey = 'id'\n{source}"));
    shop.env.run("collector -c c.toml --once").await.succeeds();
    let streamed = shop.records("out").await;
    let queried = shop.records("queried").await;
    assert_eq!((streamed.len(), queried.len()), (row_count, row_count));
    for (streamed, queried) in streamed.iter().zip(&queried) {
        for (column, value) in queried.as_object().unwrap() {
            assert_eq!(&streamed[column], value, "{column} of row {}", queried["id"]);
        }
    }
}

/// Compares every character of one or two bytes in every character set, and many longer ones.
pub(super) async fn every_character_set_is_decoded(shop: &mut Shop) {
    let list = "SELECT CHARACTER_SET_NAME, MAXLEN FROM information_schema.CHARACTER_SETS";
    let mut session = shop.database.connect().await.unwrap();
    let charsets: Vec<(String, u32)> = session.query(list).await.unwrap();
    assert!(charsets.len() >= 40);

    let mut columns = String::from("id INT PRIMARY KEY");
    let mut values = String::from("high.n");
    for (charset, max_length) in &charsets {
        columns += &format!(", c_{charset} TEXT CHARSET {charset}");
        columns += &format!(", padded_{charset} CHAR(3) CHARSET {charset}");
        let code = "high.n * 256 + low.n";
        let codes = match charset.as_str() {
            // These are characters from all planes of Unicode, apart from the surrogates.
            name if name.starts_with("utf") || name == "ucs2" => {
                let character = format!("CHAR(IF(high.n = 0, low.n, ({code}) * 17) USING utf32)");
                let text =
                    format!("GROUP_CONCAT(IF(high.n IN (12, 13), NULL, {character}) SEPARATOR '')");
                values += &format!(", CONVERT({text} USING {charset}), 'a '");
                continue;
            }
            _ if *max_length == 1 => vec!["IF(high.n = 0, low.n, NULL)".to_owned()],
            "ujis" | "eucjpms" => vec![code.to_owned(), format!("0x8F0000 + {code}")],
            "gb18030" => vec![
                code.to_owned(),
                "0x81308130 + (high.n DIV 10 << 24) + (high.n % 10 << 16) + (low.n % 126 << 8) \
                 + low.n % 10"
                    .to_owned(),
            ],
            _ => vec![code.to_owned()],
        };
        let to_text = |code: &String| {
            let character = format!("NULLIF(BINARY CHAR({code} USING {charset}), x'')");
            let valid = format!("IF({code} IS NULL, NULL, {character})");
            format!("IFNULL(GROUP_CONCAT({valid} SEPARATOR ''), x'')")
        };
        let texts: Vec<_> = codes.iter().map(to_text).collect();
        values += &format!(", CONCAT({}), 'a '", texts.join(", "));
    }
    let bytes: Vec<_> = (0..256).map(|byte| format!("({byte})")).collect();
    let create = format!(
        "CREATE TABLE t ({columns}) ENGINE MyISAM; \
         CREATE TABLE byte (n INT PRIMARY KEY); INSERT INTO byte VALUES {}",
        bytes.join(",")
    );
    let insert = format!(
        "SET group_concat_max_len = 10000; INSERT INTO t SELECT {values} \
         FROM byte high, byte low WHERE high.n = 0 OR high.n > 128 GROUP BY high.n"
    );
    assert_binlog_equals_query(shop, &create, &insert).await;
    let records = shop.records("out").await;
    let has = |column: &str, character: char| {
        records.iter().any(|record| record[column].as_str().unwrap_or("").contains(character))
    };
    assert!(has("c_gb2312", '\u{30FB}') && has("c_sjis", '\u{301C}') && has("c_big5", '\u{2022}'));
    assert!(has("c_ujis", '丂') && has("c_cp850", 'Ç') && has("c_utf16", '\u{89100}'));
}

pub(super) async fn labels_keep_all_their_characters(shop: &mut Shop) {
    let create = "CREATE TABLE t (id INT PRIMARY KEY, one ENUM('tea 🍵', 'cake 🍰', 'why?'), \
        many SET('a', 'b 🍵', 'c?', 'd 🍰'), raw ENUM('a', 'é') CHARSET binary, \
        old ENUM('é', 'a?') CHARSET latin1)";
    let insert = "INSERT INTO t VALUES (1, 'cake 🍰', 'a,d 🍰', 1, 1), (2, 'why?', 15, 2, 2), \
        (3, 'tea 🍵', '', NULL, NULL)";
    assert_binlog_equals_query(shop, create, insert).await;
    assert_eq!(shop.records("out").await[0]["one"], "cake 🍰");

    // When this row's label is first needed, the table no longer has it.
    let create =
        "CREATE TABLE t (id ENUM('tea 🍵', 'cake 🍰') PRIMARY KEY); INSERT INTO t VALUES (1), (2)";
    let _stream = shop.follow(create, FOLLOW_T).await;
    shop.execute("DELETE FROM t WHERE id = 1").await;
    wait_until("the row is deleted", async || shop.records("out").await.len() == 1).await;
    assert_eq!(shop.records("out").await[0]["id"], "cake 🍰");
}

/// Runs on MariaDB, which can show a label that no row has.
pub(super) async fn a_label_that_no_row_has_causes_no_resync(shop: &mut Shop) {
    let create = "CREATE TABLE t (id INT PRIMARY KEY, state ENUM('paid?', 'paid'))";
    let stream = shop.follow(create, FOLLOW_T).await;
    shop.execute("BEGIN; INSERT INTO t VALUES (1, 'paid?'); UPDATE t SET state = 'paid'; COMMIT")
        .await;
    shop.wait_for_rows_of("SELECT * FROM t").await;
    assert_eq!(stream.log_count("resyncing"), 0);
}

/// Compares the types that only MariaDB has. The addresses have every pattern of zero groups.
pub(super) async fn mariadb_types_are_decoded(shop: &mut Shop) {
    let create =
        "CREATE TABLE t (id INT PRIMARY KEY, a INET6, b INET6, c INET4, d UUID, e YEAR(2))";
    let row = |id: u32| {
        let address = |group: &str| {
            let groups: Vec<_> =
                (0..8).map(|bit| if id >> bit & 1 == 1 { group } else { "0" }).collect();
            groups.join(":")
        };
        let uuid = format!("123e4567-e89b-{:x}2d3-{:x}456-426614174000", id % 6, id / 16);
        format!(
            "({id}, '{}', '{}', '{id}.0.2.0', '{uuid}', {})",
            address("c0"),
            address("ffff"),
            id % 100
        )
    };
    let rows: Vec<_> = (0..256).map(row).collect();
    let insert = format!("INSERT INTO t VALUES {}", rows.join(","));
    assert_binlog_equals_query(shop, create, &insert).await;
}

pub(super) async fn values_inside_mysql_json_are_decoded(shop: &mut Shop) {
    let insert = "INSERT INTO t VALUES (1, JSON_ARRAY(DATE '2026-01-02', TIME '-100:02:03.5', \
        TIMESTAMP '2026-01-02 03:04:05', x'ff00', b'101', CAST(REPEAT('x', 200) AS BINARY), 1.50))";
    assert_binlog_equals_query(shop, "CREATE TABLE t (id INT PRIMARY KEY, doc JSON)", insert).await;
}
