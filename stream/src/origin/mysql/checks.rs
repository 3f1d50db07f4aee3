//! Finds problems in a server's settings, grants and tables. Each finding says how to fix it.

use std::{slice, sync::Arc};

use mysql_async::{Conn, prelude::Queryable};

use super::{
    MysqlDatabase, global_variable, is_mariadb, is_variable_on,
    position::{
        BINLOG_DO_DB_COLUMN, BINLOG_IGNORE_DB_COLUMN, SHOW_BINARY_LOG_STATUS, SHOW_MASTER_STATUS,
    },
    quote_identifier,
};
use crate::{
    Error,
    config::{RouteConfig, TableConfig, TablePattern, TargetConfig},
    error::Result,
    model::{ColumnType, Finding, TableSchema},
};

/// The settings that decide whether rows can be read from the binlog, with their accepted values.
/// A finding recommends the first value.
const REQUIRED_SETTINGS: [(&str, &[&str]); 4] = [
    ("binlog_format", &["ROW"]),
    ("binlog_row_image", &["FULL", "FULL_NODUP"]),
    ("binlog_row_value_options", &[""]),
    ("log_bin_compress", &["OFF"]),
];

/// The privileges that are needed to read the binlog, each with all the names that it can have.
const REQUIRED_PRIVILEGES: [&[&str]; 2] =
    [&["REPLICATION SLAVE"], &["REPLICATION CLIENT", "BINLOG MONITOR"]];

const CASCADES_SQL: &str = "SELECT CONSTRAINT_NAME FROM information_schema.REFERENTIAL_CONSTRAINTS \
    WHERE CONCAT(CONSTRAINT_SCHEMA, '.', TABLE_NAME) = ? \
    AND (DELETE_RULE IN ('CASCADE', 'SET NULL') OR UPDATE_RULE IN ('CASCADE', 'SET NULL'))";

impl MysqlDatabase {
    /// Finds the settings that keep rows out of the binlog, or make them unreadable.
    pub(crate) async fn check_settings(&self) -> Result<Vec<Finding>> {
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let mut findings = Vec::new();
            if !is_variable_on(&mut connection, "log_bin").await? {
                let fix = "put `log_bin = binlog` and `server_id = 1` under [mysqld], and restart";
                findings.push(Finding::fatal(format!("log_bin is OFF: {fix}")));
            }
            let scope = if is_mariadb(&mut connection).await? { "GLOBAL" } else { "PERSIST" };
            for (name, accepted) in REQUIRED_SETTINGS {
                let Some(value) = global_variable(&mut connection, name).await? else { continue };
                if !accepted.contains(&value.as_str()) {
                    let fix = format!("SET {scope} {name} = '{}';", accepted[0]);
                    findings.push(Finding::fatal(format!("{name} is {value}: run {fix}")));
                }
            }
            Ok(findings)
        })
        .await
    }

    /// Finds everything that prevents reading the changes to `patterns`, or makes it less safe.
    pub(crate) async fn check_binlog(&self, patterns: &[TablePattern]) -> Result<Vec<Finding>> {
        let mut findings = self.check_settings().await?;
        let account = self.current_account().await?;
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            findings.extend(check_privileges(&mut connection, &account).await?);
            findings.extend(check_gtid_mode(&mut connection).await?);
            findings.extend(check_logged_databases(&mut connection, patterns).await);
            Ok(findings)
        })
        .await
    }

    /// Finds the problems of the tables that `route` follows.
    pub(super) async fn check_tables(
        &self,
        route: &RouteConfig,
        reads_binlog: bool,
    ) -> Result<Vec<Finding>> {
        let account = self.current_account().await?;
        let mut findings = Vec::new();
        let mut all_tables = Vec::new();
        for (index, table_config) in route.tables.iter().enumerate() {
            let is_first_pattern = index == 0;
            let pattern = &table_config.table;
            let grant = grant_select_statement(pattern, &account);
            let tables = self.tables(slice::from_ref(pattern)).await?;
            if tables.is_empty() {
                findings.push(Finding::fatal(format!(
                    "no table matches {pattern} (views and system-versioned tables do not count): \
                     correct the name, or run {grant}"
                )));
            }
            for table in tables {
                if !self.can_select(&table).await? {
                    let message = format!("the user cannot read {}: run {grant}", table.name);
                    findings.push(Finding::fatal(message));
                }
                findings.extend(check_columns(route, table_config, &table, is_first_pattern));
                findings.extend(self.check_cascades(&table).await?);
                if reads_binlog {
                    findings.extend(check_compressed_columns(&table));
                }
                all_tables.push(table);
            }
        }
        let has_fatal_finding = findings.iter().any(|finding| finding.is_fatal);
        if !has_fatal_finding && !route.target.stores_rows() {
            findings.extend(check_location_columns(route, &all_tables));
        }
        Ok(findings)
    }

    /// Returns true if the user may read every column of `table`.
    async fn can_select(&self, table: &TableSchema) -> Result<bool> {
        let sql = format!("SELECT * FROM {} LIMIT 0", table.quoted_name);
        let select = async {
            let mut connection = self.get_connection().await?;
            Ok(connection.query_drop(sql).await?)
        };
        match self.with_timeout(select).await {
            Ok(()) => Ok(true),
            Err(Error::Setup(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Warns about each foreign key that changes rows of `table`, because the binlog omits those.
    async fn check_cascades(&self, table: &TableSchema) -> Result<Vec<Finding>> {
        let to_warning = |name: String| {
            Finding::warning(format!(
                "the foreign key {name} of {} has a cascade, whose changes the binlog never shows: \
                 schedule `verify` with `repair`",
                table.name
            ))
        };
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            Ok(connection.exec_map(CASCADES_SQL, (&*table.name,), to_warning).await?)
        })
        .await
    }

    /// Returns the account that is logged in, quoted for a GRANT statement.
    async fn current_account(&self) -> Result<String> {
        let select = async {
            let mut connection = self.get_connection().await?;
            Ok(connection.query_first("SELECT CURRENT_USER()").await?)
        };
        let account: String = self.with_timeout(select).await?.unwrap_or_default();
        let (user, host) = account.rsplit_once('@').unwrap_or((&account, "%"));
        let user = user.replace('\'', "''");
        Ok(format!("'{user}'@'{host}'"))
    }
}

/// Finds the replication privileges that `account` lacks.
async fn check_privileges(connection: &mut Conn, account: &str) -> Result<Vec<Finding>> {
    let grants: Vec<String> = connection.query("SHOW GRANTS").await?;
    let global_grants: String =
        grants.into_iter().filter(|grant| grant.contains(" ON *.* ")).collect();
    let mut findings = Vec::new();
    if global_grants.contains("ALL PRIVILEGES") {
        return Ok(findings);
    }
    for names in REQUIRED_PRIVILEGES {
        if !names.iter().any(|name| global_grants.contains(name)) {
            let privilege = names[0];
            let fix = format!("GRANT {privilege} ON *.* TO {account};");
            findings.push(Finding::fatal(format!("the user lacks {privilege}: run {fix}")));
        }
    }
    Ok(findings)
}

/// Warns if a MySQL server does not use GTIDs.
async fn check_gtid_mode(connection: &mut Conn) -> Result<Option<Finding>> {
    if is_mariadb(connection).await? || is_variable_on(connection, "gtid_mode").await? {
        return Ok(None);
    }
    let message = "gtid_mode is not ON, so a change of primary means a resync: \
        put `gtid_mode = ON` and `enforce_gtid_consistency = ON` under [mysqld], and restart";
    Ok(Some(Finding::warning(message.into())))
}

/// Finds the databases of `patterns` that the server's binlog filters exclude.
async fn check_logged_databases(connection: &mut Conn, patterns: &[TablePattern]) -> Vec<Finding> {
    let Some(status) = binlog_status(connection).await else { return Vec::new() };
    let included: String = status.get(BINLOG_DO_DB_COLUMN).unwrap_or_default();
    let ignored: String = status.get(BINLOG_IGNORE_DB_COLUMN).unwrap_or_default();
    let mut findings = Vec::new();
    for database in patterns.iter().map(database_of) {
        let is_in = |list: &str| list.split(',').any(|name| name == database);
        let is_logged = if included.is_empty() { !is_in(&ignored) } else { is_in(&included) };
        if !is_logged {
            findings.push(Finding::fatal(format!(
                "the binlog leaves {database} out: \
                 change `binlog_do_db` or `binlog_ignore_db`, and restart"
            )));
        }
    }
    findings
}

/// Returns the binlog's status, from whichever statement the server understands.
///
/// Returns `None` if both fail. Other checks report a binlog that is off, or a missing privilege.
async fn binlog_status(connection: &mut Conn) -> Option<mysql_async::Row> {
    for sql in [SHOW_BINARY_LOG_STATUS, SHOW_MASTER_STATUS] {
        if let Ok(Some(status)) = connection.query_first(sql).await {
            return Some(status);
        }
    }
    None
}

/// Returns the part of `pattern` before the dot. It may contain wildcards.
fn database_of(pattern: &TablePattern) -> String {
    pattern.to_string().split('.').next().unwrap_or_default().to_owned()
}

/// Returns the statement that lets `account` read the tables of `pattern`.
fn grant_select_statement(pattern: &TablePattern, account: &str) -> String {
    let database = database_of(pattern);
    let has_wildcard = database.contains(['*', '?']);
    let database = if has_wildcard { "*".into() } else { quote_identifier(&database) };
    format!("GRANT SELECT ON {database}.* TO {account};")
}

/// Finds MariaDB's COMPRESSED columns. The driver cannot read the form that they have in the
/// binlog.
fn check_compressed_columns(table: &TableSchema) -> Vec<Finding> {
    let mut findings = Vec::new();
    for column in &table.columns {
        if column.declared_type.ends_with("COMPRESSED*/") {
            findings.push(Finding::fatal(format!(
                "the column {:?} of {} is COMPRESSED, and cannot be read from the binlog: \
                 MODIFY it to be plain",
                column.name, table.name
            )));
        }
    }
    findings
}

/// Finds the columns that the target needs for its cache keys, but that none of `tables` has.
fn check_location_columns(route: &RouteConfig, tables: &[Arc<TableSchema>]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in route.target.location_columns() {
        if tables.iter().all(|table| table.column(name).is_err()) {
            let message = format!("none of the route's tables has the column {name:?}");
            findings.push(Finding::fatal(message));
        }
    }
    findings
}

/// Finds the columns that `route` needs but `table` lacks, and columns of an unsuitable type.
///
/// `is_first_pattern` is true if the route's first pattern matched `table`. Such a table has one
/// row for each key. The other tables only tell the route which keys have changed.
fn check_columns(
    route: &RouteConfig,
    table_config: &TableConfig,
    table: &TableSchema,
    is_first_pattern: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in required_columns(route, table_config, is_first_pattern) {
        if let Err(error) = table.column(name) {
            findings.push(Finding::fatal(error.to_string()));
        }
    }

    let key_columns = table_config.key.names();
    let stores_rows = route.target.stores_rows();
    let is_float = |name: &String| {
        table.column(name).is_ok_and(|column| column.declared_type.starts_with("float"))
    };
    if stores_rows && key_columns.iter().any(is_float) {
        findings.push(Finding::fatal(format!(
            "the key of {} is a FLOAT, by which rows cannot be found exactly",
            table.name
        )));
    }
    if !is_first_pattern {
        return findings;
    }

    findings.extend(check_shard_column(route, table));
    if findings.is_empty() && stores_rows && !table.is_unique(key_columns) {
        let columns = table.select_list(key_columns);
        findings.push(Finding::warning(format!(
            "rows of {} that share a key overwrite each other: \
             run ALTER TABLE {} ADD UNIQUE ({columns});",
            table.name, table.quoted_name
        )));
    }
    findings
}

/// Returns the columns that every table of `table_config` must have.
fn required_columns<'a>(
    route: &'a RouteConfig,
    table_config: &'a TableConfig,
    is_first_pattern: bool,
) -> Vec<&'a String> {
    let mut columns = Vec::from_iter(table_config.key.names());
    columns.extend(&table_config.columns);
    if is_first_pattern {
        columns.extend(&route.tenant_column);
        columns.extend(&route.verify.time_column);
        columns.extend(&route.patch);
    }
    // With several patterns or with `fetch`, the target's columns may come from somewhere else.
    if route.tables.len() == 1 && route.fetch.is_none() {
        columns.extend(route.target.location_columns());
    }
    columns
}

/// Warns if the target chooses shards by an integer, but the column is not numeric.
fn check_shard_column(route: &RouteConfig, table: &TableSchema) -> Option<Finding> {
    let TargetConfig::Sql(shards) = &route.target else { return None };
    let column = table.column(shards.integer_column()?).ok()?;
    if matches!(column.column_type, ColumnType::Integer { .. } | ColumnType::Number) {
        return None;
    }
    Some(Finding::warning(format!(
        "a row whose {:?} is no integer will be parked: for text, set `shard_hash = \"java\"`",
        column.name
    )))
}
