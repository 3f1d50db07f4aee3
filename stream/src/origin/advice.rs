//! What is wrong with a server's settings, grants and tables, and the statement that mends it.

use mysql_async::prelude::Queryable;
use serde::Serialize;

use super::{Column, Database, Kind, Table, is_mariadb, quote, variable};
use crate::{
    Error,
    config::{RouteConfig, TableConfig, TargetConfig},
    error::Result,
};

/// Something that `check` has found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Whether the stream cannot run with it.
    pub is_fatal: bool,
    /// What it is, and what mends it.
    pub message: String,
}

impl Finding {
    pub(crate) fn fatal(message: String) -> Self {
        Self { is_fatal: true, message }
    }

    fn warning(message: String) -> Self {
        Self { is_fatal: false, message }
    }
}

/// The settings that decide whether rows can be read from the binlog, and their right values.
const SETTINGS: [(&str, &[&str]); 4] = [
    ("binlog_format", &["ROW"]),
    ("binlog_row_image", &["FULL", "FULL_NODUP"]),
    ("binlog_row_value_options", &[""]),
    ("log_bin_compress", &["OFF"]),
];

impl Database {
    /// The settings that keep rows out of the binlog, or make them unreadable.
    pub(crate) async fn wrong_settings(&self) -> Result<Vec<Finding>> {
        self.within(async {
            let (mut connection, mut findings) = (self.borrow().await?, Vec::new());
            if variable(&mut connection, "log_bin").await?.as_deref() != Some("ON") {
                let cure = "put `log_bin = binlog` and `server_id = 1` under [mysqld], and restart";
                findings.push(Finding::fatal(format!("log_bin is OFF: {cure}")));
            }
            let scope = if is_mariadb(&mut connection).await? { "GLOBAL" } else { "PERSIST" };
            for (name, right) in SETTINGS {
                let value = variable(&mut connection, name).await?;
                if let Some(value) = value.filter(|value| !right.contains(&value.as_str())) {
                    let cure = format!("SET {scope} {name} = '{}';", right[0]);
                    findings.push(Finding::fatal(format!("{name} is {value}: run {cure}")));
                }
            }
            Ok(findings)
        })
        .await
    }

    /// All that stands in the way of reading the binlog for `databases`, or makes it less safe.
    pub(crate) async fn binlog_findings(&self, databases: &[&str]) -> Result<Vec<Finding>> {
        let mut findings = self.wrong_settings().await?;
        let user = self.user().await?;
        self.within(async {
            let mut connection = self.borrow().await?;
            let grants: Vec<String> = connection.query("SHOW GRANTS").await?;
            let global: String = grants.into_iter().filter(|grant| grant.contains(" ON *.* ")).collect();
            for names in [&["REPLICATION SLAVE"][..], &["REPLICATION CLIENT", "BINLOG MONITOR"]] {
                if !names.iter().chain(&["ALL PRIVILEGES"]).any(|name| global.contains(name)) {
                    let cure = format!("GRANT {} ON *.* TO {user};", names[0]);
                    findings.push(Finding::fatal(format!("the user lacks {}: run {cure}", names[0])));
                }
            }
            let is_mariadb = is_mariadb(&mut connection).await?;
            if !is_mariadb && variable(&mut connection, "gtid_mode").await?.as_deref() != Some("ON") {
                findings.push(Finding::warning(
                    "gtid_mode is not ON, so a change of primary means a resync: put `gtid_mode = ON` and \
                     `enforce_gtid_consistency = ON` under [mysqld], and restart".into(),
                ));
            }
            for statement in ["SHOW BINARY LOG STATUS", "SHOW MASTER STATUS"] {
                let Ok(Some(status)) = connection.query_first::<mysql_async::Row, _>(statement).await else { continue };
                let [only, ignored] = [2, 3].map(|index| status.get::<String, _>(index).unwrap_or_default());
                let is_in = |list: &str, database: &str| list.split(',').any(|name| name == database);
                let is_left_out = |name: &&&str| if only.is_empty() { is_in(&ignored, name) } else { !is_in(&only, name) };
                findings.extend(databases.iter().filter(is_left_out).map(|database| {
                    Finding::fatal(format!("the binlog leaves {database} out: change `binlog_do_db` or `binlog_ignore_db`, and restart"))
                }));
                break;
            }
            Ok(findings)
        })
        .await
    }

    /// What is wrong with the tables that `route` follows.
    pub(crate) async fn table_findings(
        &self,
        route: &RouteConfig,
        is_binlog: bool,
    ) -> Result<Vec<Finding>> {
        let (mut findings, user) = (Vec::new(), self.user().await?);
        let mut all = Vec::new();
        for (index, followed) in route.tables.iter().enumerate() {
            let tables = self.tables([&followed.table]).await?;
            let database = followed.table.to_string();
            let database = database
                .split('.')
                .next()
                .filter(|name| !name.contains(['*', '?']))
                .map_or("*".into(), quote);
            let grant = format!("GRANT SELECT ON {database}.* TO {user};");
            if tables.is_empty() {
                findings.push(Finding::fatal(format!(
                    "no table matches {} (views and system-versioned tables do not count): mend the name, or run {grant}",
                    followed.table
                )));
            }
            for table in tables {
                let read = format!("SELECT * FROM {} LIMIT 0", table.quoted);
                match self.within(async { Ok(self.borrow().await?.query_drop(read).await?) }).await
                {
                    Err(Error::Setup(_)) => findings.push(Finding::fatal(format!(
                        "the user cannot read {}: run {grant}",
                        table.name
                    ))),
                    other => other?,
                }
                findings.extend(column_findings(route, followed, &table, index == 0));
                findings.extend(self.cascades(&table).await?);
                if is_binlog {
                    findings.extend(compressed_columns(&table));
                }
                all.push(table);
            }
        }
        if findings.iter().all(|finding| !finding.is_fatal) && !route.target.holds_rows() {
            let unknown = |name: &&String| all.iter().all(|table| table.column(name).is_err());
            let finding = |name| {
                Finding::fatal(format!("none of the route's tables has the column {name:?}"))
            };
            findings.extend(route.target.columns().into_iter().filter(unknown).map(finding));
        }
        Ok(findings)
    }

    async fn cascades(&self, table: &Table) -> Result<Vec<Finding>> {
        const CASCADES: &str = "SELECT CONSTRAINT_NAME FROM information_schema.REFERENTIAL_CONSTRAINTS \
            WHERE CONCAT(CONSTRAINT_SCHEMA, '.', TABLE_NAME) = ? \
            AND (DELETE_RULE IN ('CASCADE', 'SET NULL') OR UPDATE_RULE IN ('CASCADE', 'SET NULL'))";
        let warn = |name: String| {
            Finding::warning(format!(
                "the foreign key {name} of {} has a cascade, whose changes the binlog never shows: schedule `verify` with `repair`",
                table.name
            ))
        };
        self.within(async {
            Ok(self.borrow().await?.exec_map(CASCADES, (&*table.name,), warn).await?)
        })
        .await
    }

    /// The account that is logged in, for a GRANT.
    async fn user(&self) -> Result<String> {
        let ask = async { Ok(self.borrow().await?.query_first("SELECT CURRENT_USER()").await?) };
        let account: String = self.within(ask).await?.unwrap_or_default();
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        Ok(format!("'{}'@'{host}'", user.replace('\'', "''")))
    }
}

/// MariaDB logs these in a form that the driver cannot read.
fn compressed_columns(table: &Table) -> impl Iterator<Item = Finding> {
    let finding = |Column { name, .. }: &Column| {
        Finding::fatal(format!(
            "the column {name:?} of {} is COMPRESSED, and cannot be read from the binlog: MODIFY it to be plain",
            table.name
        ))
    };
    table.columns.iter().filter(|column| column.declared.ends_with("COMPRESSED*/")).map(finding)
}

fn column_findings(
    route: &RouteConfig,
    followed: &TableConfig,
    table: &Table,
    is_first: bool,
) -> Vec<Finding> {
    let (key, is_only) = (followed.key.names(), route.tables.len() == 1);
    let of_first = route
        .tenant_column
        .iter()
        .chain(&route.verify.time_column)
        .chain(&route.patch)
        .filter(|_| is_first);
    let of_target = route.target.columns().into_iter().filter(|_| is_only && route.fetch.is_none());
    let needed = key.iter().chain(&followed.columns).chain(of_first).chain(of_target);
    let mut findings: Vec<_> = needed
        .filter_map(|name| table.column(name).err())
        .map(|error| Finding::fatal(error.to_string()))
        .collect();
    let is_float =
        |name: &String| table.column(name).is_ok_and(|column| column.declared.starts_with("float"));
    if route.target.holds_rows() && key.iter().any(is_float) {
        findings.push(Finding::fatal(format!(
            "the key of {} is a FLOAT, by which rows cannot be found exactly",
            table.name
        )));
    }
    if let TargetConfig::Sql(shards) = &route.target
        && let Some(Ok(column)) = shards.integer_column().map(|name| table.column(name))
        && is_first
        && !matches!(column.kind, Kind::Integer { .. } | Kind::Number)
    {
        findings.push(Finding::warning(format!(
            "a row whose {:?} is no integer will be parked: for text, set `shard_hash = \"java\"`",
            column.name
        )));
    }
    if findings.is_empty() && is_first && route.target.holds_rows() && !table.is_unique(key) {
        let columns = table.select(key);
        findings.push(Finding::warning(format!(
            "rows of {} that share a key overwrite each other: run ALTER TABLE {} ADD UNIQUE ({columns});",
            table.name, table.quoted
        )));
    }
    findings
}
