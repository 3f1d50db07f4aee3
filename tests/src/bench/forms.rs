//! Measures a first publish from a gzip file and from a Parquet file, against one from JSON Lines.

use std::{
    fs::{self, File},
    io,
    path::Path,
    sync::Arc,
    time::Duration,
};

use flate2::{Compression, write::GzEncoder};
use parquet::{
    basic,
    data_type::{BoolType, ByteArray, ByteArrayType, DataType, Int64Type},
    file::{
        properties::WriterProperties,
        writer::{SerializedColumnWriter, SerializedFileWriter},
    },
    schema::parser::parse_message_type,
};
use serde_json::Value;

use super::{
    Bench,
    collector::DATASET,
    report::Amount::{Bytes, Time},
    timing::time_command,
    workload::{FILE, Shape, Workload},
};

const GZIP_FILE: &str = "data.jsonl.gz";
const PARQUET_FILE: &str = "data.parquet";
const ROWS_PER_GROUP: usize = 125_000;
/// The fields of a catalog record. They are optional, as in the files that most programs write.
const SCHEMA: &str = "message product {
    optional binary id (STRING);
    optional binary title (STRING);
    optional binary barcode (STRING);
    optional int64 tenant;
    optional binary category (STRING);
    optional int64 price;
    optional int64 stock;
    optional boolean on_sale;
    optional int64 updated_at (TIMESTAMP(MILLIS,true));
}";

/// What a first publish of one file took.
struct Cost {
    time: Duration,
    peak_memory: u64,
}

pub(super) async fn measure(bench: &Bench) {
    let Bench { env, report, .. } = bench;
    let workload = Workload::write(env, &Shape::Catalog(bench.records));
    write_gzip(&workload.path, &env.path(GZIP_FILE)).unwrap();
    write_parquet(&workload.path, &env.path(PARQUET_FILE));

    for _ in 0..bench.runs {
        for (name, file) in [("gzip", GZIP_FILE), ("Parquet", PARQUET_FILE)] {
            let plain = publish(bench, FILE).await;
            let other = publish(bench, file).await;
            let outcome = &env.json(&format!("publish {DATASET} {FILE}")).await["outcome"];
            assert_eq!(outcome, "unchanged", "{name} gives the same records");

            let label = format!("First publish: from JSON Lines, and from {name}");
            report.add_pair(&label, Time(plain.time), Time(other.time));
            let label = format!("A collector's peak memory: JSON Lines, and {name}");
            report.add_pair(&label, Bytes(plain.peak_memory), Bytes(other.peak_memory));
        }
    }
}

/// Publishes `file` into an empty Redis, once with the command and once with a collector.
async fn publish(bench: &Bench, file: &str) -> Cost {
    let env = &bench.env;
    bench.empty_redis().await;
    let time = time_command(env.command(&format!("publish {DATASET} {file} --key id"))).await;

    bench.empty_redis().await;
    env.write("forms.toml", format!("[datasets.{DATASET}]\nsource.file = '{file}'\nkey = 'id'"));
    let mut collector = env.spawn("collector -c forms.toml");
    collector.wait_for_log("published").await;
    let peak_memory = collector.peak_memory();
    collector.terminate().await;
    Cost { time, peak_memory }
}

fn write_gzip(from: &Path, to: &Path) -> io::Result<()> {
    let mut encoder = GzEncoder::new(File::create(to)?, Compression::default());
    io::copy(&mut File::open(from)?, &mut encoder)?;
    encoder.finish()?.sync_all()
}

fn write_parquet(from: &Path, to: &Path) {
    let schema = Arc::new(parse_message_type(SCHEMA).unwrap());
    let properties =
        WriterProperties::builder().set_compression(basic::Compression::SNAPPY).build();
    let file = File::create(to).unwrap();
    let mut writer = SerializedFileWriter::new(&file, schema.clone(), properties.into()).unwrap();

    let text = fs::read_to_string(from).unwrap();
    for lines in text.lines().collect::<Vec<_>>().chunks(ROWS_PER_GROUP) {
        let records: Vec<Value> =
            lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect();
        let mut group = writer.next_row_group().unwrap();
        for field in schema.get_fields() {
            let column = group.next_column().unwrap().unwrap();
            let values = records.iter().map(|record| &record[field.name()]);
            match field.get_physical_type() {
                basic::Type::BOOLEAN => {
                    write_column::<BoolType>(column, values.map(|value| value == true));
                }
                basic::Type::INT64 => write_column::<Int64Type>(column, values.map(as_integer)),
                _ => {
                    let texts = values.map(|value| ByteArray::from(value.as_str().unwrap()));
                    write_column::<ByteArrayType>(column, texts);
                }
            }
        }
        group.close().unwrap();
    }
    writer.close().unwrap();
    file.sync_all().unwrap();
}

fn write_column<T: DataType>(
    mut column: SerializedColumnWriter<'_>,
    values: impl Iterator<Item = T::T>,
) {
    let values: Vec<_> = values.collect();
    let all_present = vec![1; values.len()];
    column.typed::<T>().write_batch(&values, Some(&all_present), None).unwrap();
    column.close().unwrap();
}

/// Returns a number as it is, and a timestamp as milliseconds.
fn as_integer(value: &Value) -> i64 {
    value.as_i64().unwrap_or_else(|| {
        value.as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_millisecond()
    })
}
