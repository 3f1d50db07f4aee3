//! Collecting a table, beside the database's own client writing it to a file.

use std::{process::Command, time::Instant};

use super::{
    Bench, life,
    report::Amount::{Bytes, Time},
    workload::{Shape, Workload},
};
use crate::harness::{Database, Engine};

const COLUMNS: [(&str, &str); 9] = [
    ("id", "VARCHAR(20) PRIMARY KEY"),
    ("title", "VARCHAR(80)"),
    ("barcode", "CHAR(13)"),
    ("tenant", "INT"),
    ("category", "VARCHAR(20)"),
    ("price", "INT"),
    ("stock", "INT"),
    ("on_sale", "VARCHAR(5)"),
    ("updated_at", "CHAR(20)"),
];

pub(super) async fn measure(bench: &Bench) {
    let (env, workload) = (&bench.env, Workload::write(&bench.env, &Shape::Catalog(bench.records)));
    let database = Database::start(Engine::Mariadb, "--innodb-buffer-pool-size=1G").await;
    let columns = COLUMNS.map(|(name, kind)| format!("{name} {kind}")).join(", ");
    let values =
        COLUMNS.map(|(name, _)| format!("{name} = JSON_VALUE(@line, '$.{name}')")).join(", ");
    let file = database.folder().join("rows");
    std::fs::copy(&workload.path, &file).unwrap();
    let load = format!(
        "LOAD DATA INFILE '{}' INTO TABLE product CHARSET utf8mb4 (@line) SET {values}",
        file.display()
    );
    database.run(&format!("CREATE TABLE product ({columns}) CHARSET utf8mb4; {load}")).await;
    let source =
        format!("source = {{ sql = '{}', query = 'SELECT * FROM product' }}", database.url());
    env.write("sql.toml", format!("[datasets.product]\nkey = 'id'\n{source}"));

    for _ in 0..bench.runs {
        let mut client = Command::new("sh");
        let flags = format!(
            "--no-defaults --protocol=tcp -h 127.0.0.1 -P {} -u root --skip-ssl --quick --batch",
            database.port
        );
        client
            .arg("-c")
            .arg(format!("mariadb {flags} -e 'SELECT * FROM product' shop > table.tsv"))
            .current_dir(env.path(""));
        let dumped = life::timed(client).await;

        bench.empty_redis().await;
        let (started, collector) = (Instant::now(), env.spawn("collector -c sql.toml"));
        let (published, line) = collector.says("published").await;
        assert!(line.contains(&format!("records={} ", bench.records)), "{line}");
        bench.report.pair(
            "A MariaDB table: its client to a file, and snapsync to a commit",
            Time(dumped),
            Time(published - started),
        );
        bench.report.pair(
            "Raw size, and the collector's peak memory",
            Bytes(workload.bytes()),
            Bytes(collector.peak_memory()),
        );
    }
}
