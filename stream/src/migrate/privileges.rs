//! Finds the privileges that a migration's users lack.
//!
//! Each statement is only prepared, which changes nothing. The server checks its privileges
//! anyway, so roles and wildcards count exactly as they will later.

use mysql_async::prelude::Queryable;

use super::MigrationTables;
use crate::{
    error::Result,
    model::Finding,
    origin::mysql::{MysqlDatabase, quote_identifier},
    targets::{ACCESS_DENIED_ERRORS, SqlTarget},
};

impl MigrationTables {
    /// Returns a fatal finding for each privilege that `run` needs and lacks. `key_column` is a
    /// column that both sides have.
    pub(super) async fn check_privileges(&self, key_column: &str) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        let database = &self.state_row.database;
        for table in self.state_row.tables() {
            let name = table.name;
            if !self.state_row.has_table(name).await? {
                findings.extend(check(database, "CREATE", name, &table.create_statement()).await?);
            }
            for (privilege, statement) in write_statements(name, table.written_column) {
                // The migration never deletes from its own tables.
                if privilege != "DELETE" {
                    findings.extend(check(database, privilege, name, &statement).await?);
                }
            }
        }
        for side in [&self.old, &self.new] {
            findings.extend(check_side(side, key_column).await?);
        }
        Ok(findings)
    }
}

/// Returns the findings of the first table of `side` that cannot be written. Its other tables
/// probably have the same problem.
async fn check_side(side: &SqlTarget, key_column: &str) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for shard in 0..side.shards.count {
        let database = &side.databases[side.shards.server_index(shard)];
        let (database_name, table_name) = side.shards.table_name(shard);
        let table =
            format!("{}.{}", quote_identifier(&database_name), quote_identifier(&table_name));
        for (privilege, statement) in write_statements(&table, key_column) {
            findings.extend(check(database, privilege, &table, &statement).await?);
        }
        if !findings.is_empty() {
            break;
        }
    }
    Ok(findings)
}

/// Returns each privilege for writing `table`, with a statement that needs it.
fn write_statements(table: &str, column: &str) -> [(&'static str, String); 3] {
    let column = quote_identifier(column);
    [
        ("INSERT", format!("INSERT INTO {table} ({column}) VALUES (?)")),
        ("UPDATE", format!("UPDATE {table} SET {column} = ?")),
        ("DELETE", format!("DELETE FROM {table}")),
    ]
}

/// Returns a finding if the user may not run `statement`, which needs `privilege` on `table`.
async fn check(
    database: &MysqlDatabase,
    privilege: &str,
    table: &str,
    statement: &str,
) -> Result<Option<Finding>> {
    let prepare = async {
        let mut connection = database.get_connection().await?;
        match connection.prep(statement).await {
            Ok(prepared) => connection.close(prepared).await?,
            Err(mysql_async::Error::Server(error))
                if ACCESS_DENIED_ERRORS.contains(&error.code) =>
            {
                let account: Option<String> =
                    connection.query_first("SELECT CURRENT_USER()").await?;
                return Ok(Some(Finding::fatal(format!(
                    "{database}: the user lacks {privilege} on {table}: grant it to {}",
                    account.unwrap_or_default()
                ))));
            }
            // The table may not exist yet. Other checks report a table that should.
            Err(mysql_async::Error::Server(_)) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(None)
    };
    database.with_timeout(prepare).await
}
