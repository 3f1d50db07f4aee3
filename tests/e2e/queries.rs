//! Compares every kind of query with SQLite, on seeded random records across random versions.

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc};

use fastrand::Rng;
use rusqlite::{Connection, params, params_from_iter, types::Value as SqlValue};
use serde_json::{Value, json};
use snapsync_collector::{Collection, LeaseGuard, PublishContext, PublishPolicy, Publisher};
use snapsync_common::{
    DatasetName, FieldList, Services, format::Indexes, net::http::init_tls, store::EmbeddedStore,
};
use snapsync_node::{Node, NodeConfig, Query, Snapshot, http};
use snapsync_tests::harness::wait_until;
use tokio::net::TcpListener;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

const VERSIONS: usize = 12;
const QUERIES_PER_VERSION: usize = 50;
const KEYS: usize = 5000;

const PLAIN: [&str; 2] = ["group", "group,name"];
const ORDERED: [&str; 6] =
    ["name", "alias:nocase", "price:number", "ip:ip", "group,price:number", "tags"];

/// A value as a record or a query spells it, and as SQLite must compare it.
#[derive(Clone)]
struct Cell {
    text: String,
    sql: SqlValue,
}

fn random_cell(field: &str, rng: &mut Rng) -> Cell {
    let mut word = |letters: &str, max_length| -> String {
        let letters: Vec<_> = letters.chars().collect();
        (0..rng.usize(1..=max_length)).map(|_| letters[rng.usize(..letters.len())]).collect()
    };
    let (text, sql) = match field {
        "group" => text_pair(word("xy", 2)),
        // The long start makes entries tie in the bytes that a leaf keeps.
        "name" => text_pair(word("aB", 1).repeat(9) + &word("aBé😀\u{ffff}", 3)),
        "tags" => text_pair(word("abc", 4)),
        "alias" => {
            let text = word("aAbBéÉ", 4);
            (text.clone(), text.to_lowercase().into())
        }
        "price" => {
            let cents = rng.i64(-2000..2000);
            let spellings = [format!("{cents}e-2"), format!("{:.3}", cents as f64 / 100.0)];
            (rng.choice(spellings).unwrap(), cents.into())
        }
        _ => {
            let address = Ipv4Addr::new(rng.u8(..), 0, 0, rng.u8(..4));
            let number = i64::from(address.to_bits());
            match rng.u8(..3) {
                0 => (address.to_string(), number.into()),
                1 => (format!("::ffff:{address}"), number.into()),
                _ => (format!("2001:db8::{address}"), (number + IPV6_START).into()),
            }
        }
    };
    Cell { text, sql }
}

/// In SQLite, an address is a number, and IPv6 addresses start at this one.
const IPV6_START: i64 = 1 << 32;

fn text_pair(text: String) -> (String, SqlValue) {
    (text.clone(), text.into())
}

/// The published records, and the same in SQLite, where each field has a table.
struct Model {
    records: BTreeMap<String, String>,
    database: Connection,
}

impl Model {
    const FIELDS: [&str; 6] = ["group", "name", "alias", "price", "ip", "tags"];

    fn new() -> Self {
        let database = Connection::open_in_memory().unwrap();
        for field in Self::FIELDS {
            let create = format!("CREATE TABLE \"{field}\" (key, value, PRIMARY KEY (key, value))");
            database.execute(&create, []).unwrap();
        }
        Self { records: BTreeMap::new(), database }
    }

    fn remove(&mut self, key: &str) {
        self.records.remove(key);
        for field in Self::FIELDS {
            let delete = format!("DELETE FROM \"{field}\" WHERE key = ?");
            self.database.execute(&delete, [key]).unwrap();
        }
    }

    fn put_random(&mut self, key: &str, rng: &mut Rng) {
        self.remove(key);
        let mut record = json!({});
        for field in Self::FIELDS {
            if rng.u8(..10) == 0 {
                record[field] = rng.choice([Value::Null, json!(" "), json!([])]).unwrap();
                continue;
            }
            let count = if field == "tags" { rng.usize(1..4) } else { 1 };
            let cells: Vec<_> = (0..count).map(|_| random_cell(field, rng)).collect();
            for cell in &cells {
                let insert = format!("INSERT OR IGNORE INTO \"{field}\" VALUES (?, ?)");
                self.database.execute(&insert, params![key, cell.sql]).unwrap();
            }
            record[field] = match field {
                "tags" => cells.into_iter().map(|cell| cell.text).collect(),
                "price" if rng.bool() => cells[0].text.parse().unwrap(),
                _ => cells[0].text.as_str().into(),
            };
        }
        self.records.insert(key.into(), record.to_string());
    }

    /// Changes a few records, many of them, or nearly all.
    fn change(&mut self, rng: &mut Rng) {
        let count = rng.choice([1, 20, 400, 400, 3 * KEYS]).unwrap();
        let share_of_deletes = rng.choice([0.0, 0.3, 0.9]).unwrap();
        for _ in 0..count {
            let key = rng.usize(..KEYS).to_string();
            if rng.f32() < share_of_deletes {
                self.remove(&key)
            } else {
                self.put_random(&key, rng)
            }
        }
    }
}

/// One query, for the library, for HTTP and for SQLite.
struct Case {
    query: Query,
    parameters: Vec<(&'static str, String)>,
    conditions: Vec<String>,
    arguments: Vec<SqlValue>,
}

impl Case {
    fn bound(&mut self, field: &str, operator: &str, value: SqlValue) {
        self.conditions.push(format!("\"{field}\".value {operator} ?"));
        self.arguments.push(value);
    }

    fn add(&mut self, parameter: &'static str, text: String, build: fn(Query, String) -> Query) {
        self.query = build(self.query.clone(), text.clone());
        self.parameters.push((parameter, text));
    }

    fn add_random_range(&mut self, field: &str, rng: &mut Rng) {
        let from = random_cell(field, rng);
        if matches!(from.sql, SqlValue::Text(_)) && rng.u8(..3) == 0 {
            let prefix: String = from.text.chars().take(rng.usize(1..12)).collect();
            let folded = if field == "alias" { prefix.to_lowercase() } else { prefix.clone() };
            self.bound(field, "GLOB", format!("{folded}*").into());
            return self.add("prefix", prefix, Query::prefix);
        }
        let from = rng.bool().then_some(from);
        let to = rng.bool().then(|| random_cell(field, rng));
        if let (Some(only), None) | (None, Some(only)) = (&from, &to)
            && field == "ip"
        {
            let is_ipv6 = only.text.starts_with("2001:");
            self.bound(field, if is_ipv6 { ">=" } else { "<" }, IPV6_START.into());
        }
        if let Some(from) = from {
            self.bound(field, ">=", from.sql);
            self.add("from", from.text, Query::from);
        }
        if let Some(to) = to {
            self.bound(field, "<=", to.sql);
            self.add("to", to.text, Query::to);
        }
    }

    /// Returns a random query, and the keys that SQLite finds for it.
    fn random(model: &Model, rng: &mut Rng) -> (Self, Vec<String>) {
        let index = *rng.choice(&[&PLAIN[..], &ORDERED].concat()).unwrap();
        let is_ordered = ORDERED.contains(&index);
        let fields: Vec<_> =
            index.split(',').map(|field| field.split(':').next().unwrap()).collect();
        let name = fields.join(",");
        let mut case = Self {
            query: Query::new(&name),
            parameters: vec![("index", name)],
            conditions: vec!["true".into()],
            arguments: Vec::new(),
        };
        let value_count = rng.usize(usize::from(!is_ordered)..=fields.len());
        for field in &fields[..value_count] {
            let cell = random_cell(field, rng);
            case.bound(field, "=", cell.sql);
            case.add("value", cell.text, Query::value);
        }
        if is_ordered && let Some(field) = fields.get(value_count) {
            case.add_random_range(field, rng);
        }
        let direction = if is_ordered && rng.bool() { "desc" } else { "asc" };
        if direction == "desc" {
            case.add("order", direction.into(), |query, _| query.descending());
        }

        let tables: Vec<_> = fields.iter().map(|field| format!("\"{field}\"")).collect();
        let joins: Vec<_> =
            tables[1..].iter().map(|table| format!("JOIN {table} USING (key)")).collect();
        let order: Vec<_> =
            tables.iter().map(|table| format!("{table}.value {direction},")).collect();
        let select = format!(
            "SELECT key FROM {} {} WHERE {} ORDER BY {} key {direction}",
            tables[0],
            joins.concat(),
            case.conditions.join(" AND "),
            order.concat(),
        );
        let mut statement = model.database.prepare(&select).unwrap();
        let rows = statement.query_map(params_from_iter(&case.arguments), |row| row.get(0));
        let mut keys: Vec<String> = rows.unwrap().map(Result::unwrap).collect();
        // An index that matches one field exactly lists its records in the order of their hashes.
        if index == "group" {
            keys.sort_by_key(|key| snapsync_common::KeyHash::of(key.as_bytes()));
        }
        (case, keys)
    }

    fn keys_in(&self, snapshot: &Snapshot) -> Vec<String> {
        snapshot.query(&self.query).unwrap().map(|record| record.key().into()).collect()
    }

    async fn keys_over_http(
        &self,
        client: &reqwest::Client,
        url: &str,
        limit: usize,
    ) -> Vec<String> {
        let mut keys = Vec::new();
        let mut cursor = String::new();
        loop {
            let paging = [("limit", limit.to_string()), ("cursor", cursor)];
            let parameters = self.parameters.iter().chain(&paging);
            let url = reqwest::Url::parse_with_params(url, parameters).unwrap();
            let page: Value = client.get(url).send().await.unwrap().json().await.unwrap();
            let records = page["records"].as_array().unwrap_or_else(|| panic!("{page}"));
            keys.extend(records.iter().map(|record| record["key"].as_str().unwrap().to_owned()));
            let Some(next) = page["next"].as_str() else { return keys };
            cursor = next.into();
        }
    }
}

#[tokio::test]
async fn every_kind_of_query_gives_what_sqlite_gives() {
    let services = Services::new(Arc::new(EmbeddedStore::default()));
    let node = Node::new(NodeConfig::default(), services.clone()).spawn();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1/datasets/t/records", listener.local_addr().unwrap());
    let server = http::serve(Node::clone(&node), listener, CancellationToken::new());
    let _server = AbortOnDropHandle::new(tokio::spawn(server));
    init_tls();
    let client =
        reqwest::Client::builder().no_proxy().no_gzip().tls_certs_only([]).build().unwrap();

    let name: DatasetName = "t".parse().unwrap();
    let context = PublishContext::new(services);
    let lists = |texts: &[&str]| -> Vec<FieldList> {
        texts.iter().map(|text| text.parse().unwrap()).collect()
    };
    let mut policy = PublishPolicy::default();
    policy.force = true;
    policy.indexes = Some(Indexes::new(&lists(&PLAIN), &[], &lists(&ORDERED)).unwrap());
    let mut publisher = Publisher::new(context.clone(), name.clone(), policy);

    let seed = std::env::var("QUERY_SEED").map_or(1, |seed| seed.parse().unwrap());
    let rng = &mut Rng::with_seed(seed);
    let mut model = Model::new();
    for key in 0..KEYS / 2 {
        model.put_random(&key.to_string(), rng);
    }
    let mut compared_keys = 0;
    for _ in 0..VERSIONS {
        let lease = LeaseGuard::acquire(&context, &name).await.unwrap().unwrap();
        let collect = async { Collection::from_records(&model.records) };
        let version = publisher.publish(&lease, collect).await.unwrap().version;
        lease.release().await;
        let is_served =
            async || node.snapshot("t").is_ok_and(|current| current.version() == version);
        wait_until("the node follows", is_served).await;

        for number in 0..QUERIES_PER_VERSION {
            let (case, expected) = Case::random(&model, rng);
            assert_eq!(case.keys_in(&node.snapshot("t").unwrap()), expected, "{:?}", case.query);
            if number % 5 == 0 {
                let listed = case.keys_over_http(&client, &url, expected.len() / 7 + 1).await;
                assert_eq!(listed, expected, "{:?}", case.query);
            }
            compared_keys += expected.len();
        }
        model.change(rng);
    }
    assert!(compared_keys > 10_000);
}
