//! Finds problems in the tables that a route follows. Each finding says how to fix it.

use std::slice;

use mysql_async::prelude::Queryable;

use super::{MysqlDatabase, quote_identifier};
use crate::{
    Error,
    config::{RouteConfig, TablePattern},
    error::Result,
    model::{Column, ColumnType, Finding, TableSchema},
    origin::{
        route_checks::{check_across_tables, check_columns, skipped_table_finding},
        skipped_tables,
    },
};

/// The name that MySQL gives to the column of a primary key that it generates.
const GENERATED_KEY_COLUMN: &str = "my_row_id";
/// The error code for a column that does not exist.
const ER_BAD_FIELD: u16 = 1054;

const CASCADES_SQL: &str = "SELECT CONSTRAINT_NAME FROM information_schema.REFERENTIAL_CONSTRAINTS \
    WHERE CONCAT(CONSTRAINT_SCHEMA, '.', TABLE_NAME) = ? \
    AND (DELETE_RULE IN ('CASCADE', 'SET NULL') OR UPDATE_RULE IN ('CASCADE', 'SET NULL'))";

impl MysqlDatabase {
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
            let skipped = skipped_tables(table_config, &tables);
            findings.extend(skipped.iter().map(skipped_table_finding));
            for table in tables {
                // The binlog source decodes the rows of a skipped table too.
                if reads_binlog {
                    findings.extend(self.check_decoding(&table).await?);
                }
                if skipped.iter().any(|skipped| skipped.name == table.name) {
                    continue;
                }
                if !self.can_select(&table, "*").await? {
                    let message = format!("the user cannot read {}: run {grant}", table.name);
                    findings.push(Finding::fatal(message));
                }
                findings.extend(check_columns(
                    route,
                    table_config,
                    &table,
                    is_first_pattern,
                    quote_identifier,
                ));
                findings.extend(self.check_cascades(&table).await?);
                all_tables.push(table);
            }
        }
        check_across_tables(route, &all_tables, &mut findings);
        Ok(findings)
    }

    /// Finds everything that prevents decoding the rows of `table` from the binlog.
    async fn check_decoding(&self, table: &TableSchema) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for column in &table.columns {
            if let Some(problem) = self.decoding_problem(table, column).await? {
                let message = format!("the column {:?} of {} {problem}", column.name, table.name);
                findings.push(Finding::fatal(message));
            }
        }
        let may_hide_key =
            !table.indexes.contains_key("PRIMARY") && table.column(GENERATED_KEY_COLUMN).is_err();
        if may_hide_key && self.can_select(table, GENERATED_KEY_COLUMN).await? {
            findings.push(Finding::fatal(format!(
                "{} has a generated invisible primary key, which the server does not describe: \
                 run SET PERSIST show_gipk_in_create_table_and_information_schema = ON;",
                table.name
            )));
        }
        Ok(findings)
    }

    /// Returns why `column` cannot be decoded, as the rest of a sentence that starts with its name.
    async fn decoding_problem(
        &self,
        table: &TableSchema,
        column: &Column,
    ) -> Result<Option<String>> {
        const UNREADABLE: &str = "and cannot be read from the binlog";
        // The server marks both of these forms with a comment after the type.
        if column.declared_type.ends_with("COMPRESSED*/") {
            return Ok(Some(format!("is COMPRESSED, {UNREADABLE}: MODIFY it to be plain")));
        }
        if column.declared_type.ends_with("/* mariadb-5.3 */") {
            return Ok(Some(format!(
                "has the old temporal format, {UNREADABLE}: with mysql56_temporal_format = ON, \
                 run ALTER TABLE {} FORCE;",
                table.quoted_name
            )));
        }
        if let (ColumnType::Text, Some(charset)) = (&column.column_type, &column.charset)
            && self.charset(charset).await?.is_none()
        {
            let fix = "convert it to utf8mb4";
            return Ok(Some(format!("has the character set {charset}, {UNREADABLE}: {fix}")));
        }
        Ok(None)
    }

    /// Returns true if `table` has the columns of `select_list`, and the user may read them.
    async fn can_select(&self, table: &TableSchema, select_list: &str) -> Result<bool> {
        let sql = format!("SELECT {select_list} FROM {} LIMIT 0", table.quoted_name);
        let select = async {
            let mut connection = self.get_connection().await?;
            match connection.query_drop(sql).await {
                Err(mysql_async::Error::Server(error)) if error.code == ER_BAD_FIELD => Ok(false),
                result => Ok(result.map(|()| true)?),
            }
        };
        match self.with_timeout(select).await {
            Err(Error::Setup(_)) => Ok(false),
            result => result,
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
