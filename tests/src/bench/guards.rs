//! Measures what the guards that look at the data add to a publish.

use super::{
    Bench,
    collector::DATASET,
    report::Amount::Time,
    timing::time_command,
    workload::{FILE, Shape, Workload},
};

/// A schema with a rule for each field of a catalog record.
const SCHEMA: &str = r#"{
    "type": "object",
    "required": ["id", "title", "barcode", "category", "price"],
    "properties": {
        "id": { "type": "string", "pattern": "^sku-[0-9]+$" },
        "title": { "type": "string", "minLength": 1 },
        "barcode": { "type": "string", "maxLength": 13 },
        "tenant": { "type": "integer" },
        "category": { "type": "string" },
        "price": { "type": "integer", "minimum": 1 },
        "stock": { "type": "integer", "minimum": 0 },
        "on_sale": { "type": "boolean" },
        "updated_at": { "type": "string", "format": "date-time" }
    }
}"#;

pub(super) async fn measure(bench: &Bench) {
    let Bench { env, report, .. } = bench;
    let mut workload = Workload::write(env, &Shape::Catalog(bench.records));
    env.write("schema.json", SCHEMA);
    bench.empty_redis().await;
    let mut time_publish = async |guard: &str| {
        let config = format!(
            "[datasets.{DATASET}]\nsource.file = '{FILE}'\nkey = 'id'\nguard = {{ {guard} }}"
        );
        env.write("guards.toml", config);
        workload.change_one_percent();
        Time(time_command(env.command("collector --once -c guards.toml")).await)
    };
    time_publish("").await;
    for _ in 0..bench.runs {
        for (name, guard) in [
            ("`max_changed` and `stable_fields`", "max_changed = '30%', stable_fields = true"),
            ("a schema", "schema = 'schema.json'"),
        ] {
            let label = format!("Publish of a 1% change: the default guard, and {name}");
            report.add_pair(&label, time_publish("").await, time_publish(guard).await);
        }
    }
}
