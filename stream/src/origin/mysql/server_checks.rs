//! Finds problems in a server's settings and grants. Each finding says how to fix it.

use std::collections::BTreeSet;

use mysql_async::{Conn, prelude::Queryable};

use super::{
    MysqlDatabase, global_variable, is_mariadb, is_variable_on,
    position::{
        BINLOG_DO_DB_COLUMN, BINLOG_IGNORE_DB_COLUMN, SHOW_BINARY_LOG_STATUS, SHOW_MASTER_STATUS,
    },
};
use crate::{config::TablePattern, error::Result, model::Finding};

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
        let mut databases = BTreeSet::new();
        for pattern in patterns {
            let names = self.table_names(pattern).await?;
            databases.extend(names.into_iter().map(|(database, _)| database));
        }
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            findings.extend(check_privileges(&mut connection, &account).await?);
            findings.extend(check_gtid_mode(&mut connection).await?);
            findings.extend(check_replica_logging(&mut connection).await?);
            findings.extend(check_logged_databases(&mut connection, &databases).await?);
            Ok(findings)
        })
        .await
    }

    /// Returns the account that is logged in, quoted for a GRANT statement.
    pub(super) async fn current_account(&self) -> Result<String> {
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
    let granted: Vec<_> = grants.iter().flat_map(|grant| global_privileges(grant)).collect();
    let mut findings = Vec::new();
    if granted.contains(&"ALL PRIVILEGES") {
        return Ok(findings);
    }
    for names in REQUIRED_PRIVILEGES {
        if !names.iter().any(|name| granted.contains(name)) {
            let privilege = names[0];
            let fix = format!("GRANT {privilege} ON *.* TO {account};");
            findings.push(Finding::fatal(format!("the user lacks {privilege}: run {fix}")));
        }
    }
    Ok(findings)
}

/// Returns the privileges that a line of SHOW GRANTS gives on all databases.
fn global_privileges(grant: &str) -> Vec<&str> {
    match grant.strip_prefix("GRANT ").and_then(|rest| rest.split_once(" ON *.* ")) {
        Some((list, _)) => list.split(',').map(str::trim).collect(),
        None => Vec::new(),
    }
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

/// Warns if the server is a replica that keeps the changes of its primary out of its own binlog.
///
/// It is only a warning, because the followed tables may be written on the replica itself.
async fn check_replica_logging(connection: &mut Conn) -> Result<Option<Finding>> {
    // MySQL has both names since 8.0.26. MariaDB has only the second.
    for name in ["log_replica_updates", "log_slave_updates"] {
        let Some(value) = global_variable(connection, name).await? else { continue };
        if value == "ON" || !is_replica(connection).await? {
            break;
        }
        return Ok(Some(Finding::warning(format!(
            "the server is a replica and {name} is OFF, so the changes that it replicates never \
             reach the stream: put `{name} = ON` under [mysqld] and restart, or read from the primary"
        ))));
    }
    Ok(None)
}

/// Returns true if the server gets changes from another one.
async fn is_replica(connection: &mut Conn) -> Result<bool> {
    // This is a member of a Galera cluster.
    if is_variable_on(connection, "wsrep_on").await? {
        return Ok(true);
    }
    for sql in ["SHOW ALL SLAVES STATUS", "SHOW REPLICA STATUS", "SHOW SLAVE STATUS"] {
        if let Ok(primary) = connection.query_first::<mysql_async::Row, _>(sql).await {
            return Ok(primary.is_some());
        }
    }
    // On MariaDB, those statements need a privilege that a stream does not. Anyone can see whether
    // replication is running.
    let running: Option<(String, String)> =
        connection.query_first("SHOW GLOBAL STATUS LIKE 'Slaves_running'").await?;
    Ok(running.is_some_and(|(_, count)| count != "0"))
}

/// Finds those of `databases` that the server's binlog filters exclude.
async fn check_logged_databases(
    connection: &mut Conn,
    databases: &BTreeSet<String>,
) -> Result<Vec<Finding>> {
    let Some(status) = binlog_status(connection).await else { return Ok(Vec::new()) };
    let included: String = status.get(BINLOG_DO_DB_COLUMN).unwrap_or_default();
    let ignored: String = status.get(BINLOG_IGNORE_DB_COLUMN).unwrap_or_default();
    let case_setting = global_variable(connection, "lower_case_table_names").await?;
    let ignores_case = case_setting.is_some_and(|value| value != "0");
    let mut findings = Vec::new();
    for database in databases {
        let is_same =
            |name: &str| name == database || (ignores_case && name.eq_ignore_ascii_case(database));
        let is_in = |list: &str| list.split(',').any(is_same);
        let is_logged = if included.is_empty() { !is_in(&ignored) } else { is_in(&included) };
        if !is_logged {
            findings.push(Finding::fatal(format!(
                "the binlog leaves {database} out: \
                 change `binlog_do_db` or `binlog_ignore_db`, and restart"
            )));
        }
    }
    Ok(findings)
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
