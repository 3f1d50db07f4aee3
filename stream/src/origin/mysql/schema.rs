//! Reads the current columns and indexes of tables from `information_schema`.

use std::{collections::BTreeMap, sync::Arc};

use mysql_async::{Conn, prelude::Queryable};

use super::{MysqlDatabase, quote_identifier};
use crate::{
    config::TablePattern,
    error::Result,
    model::{Column, ColumnType, IndexSchema, RowHeader, TableSchema},
};

const TABLES_SQL: &str = "SELECT TABLE_SCHEMA, TABLE_NAME FROM information_schema.TABLES \
    WHERE TABLE_TYPE = 'BASE TABLE' AND LOWER(CONCAT(TABLE_SCHEMA, '.', TABLE_NAME)) LIKE ?";
const COLUMNS_SQL: &str = "SELECT COLUMN_NAME, COLUMN_TYPE, CHARACTER_SET_NAME, EXTRA, IS_NULLABLE \
    FROM information_schema.COLUMNS \
    WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY ORDINAL_POSITION";
const INDEXES_SQL: &str = "SELECT INDEX_NAME, COLUMN_NAME, NON_UNIQUE = 0, INDEX_TYPE = 'HASH' \
    FROM information_schema.STATISTICS \
    WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ? ORDER BY SEQ_IN_INDEX";

impl MysqlDatabase {
    /// Returns the tables that match any of `patterns`, ordered by name.
    pub(crate) async fn tables(&self, patterns: &[TablePattern]) -> Result<Vec<Arc<TableSchema>>> {
        let mut tables = BTreeMap::new();
        for pattern in patterns {
            for (database, table) in self.table_names(pattern).await? {
                let name = format!("{database}.{table}");
                if tables.contains_key(&name) {
                    continue;
                }
                if let Some(schema) = self.table(&database, &table).await? {
                    tables.insert(name, schema);
                }
            }
        }
        Ok(tables.into_values().collect())
    }

    /// Returns the database and the name of each table that matches `pattern`.
    pub(super) async fn table_names(
        &self,
        pattern: &TablePattern,
    ) -> Result<Vec<(String, String)>> {
        let list_tables = async {
            let mut connection = self.get_connection().await?;
            Ok(connection.exec(TABLES_SQL, (pattern.to_like_pattern(),)).await?)
        };
        let mut names: Vec<(String, String)> = self.with_timeout(list_tables).await?;
        // The LIKE pattern may match more tables than `pattern` does.
        names.retain(|(database, table)| {
            !is_system_database(database) && pattern.matches(&format!("{database}.{table}"))
        });
        Ok(names)
    }

    /// Returns the schema of one table, or `None` if the table does not exist.
    pub(crate) async fn table(
        &self,
        database: &str,
        table: &str,
    ) -> Result<Option<Arc<TableSchema>>> {
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let columns = read_columns(&mut connection, database, table).await?;
            let indexes = read_indexes(&mut connection, database, table).await?;
            if columns.is_empty() {
                return Ok(None);
            }
            Ok(Some(Arc::new(TableSchema {
                name: format!("{database}.{table}").into(),
                quoted_name: format!("{}.{}", quote_identifier(database), quote_identifier(table)),
                header: RowHeader::new(columns.iter().map(|column| &column.name)),
                columns,
                indexes,
                storage_ids: Vec::new(),
                columns_without_old_values: Vec::new(),
            })))
        })
        .await
    }
}

async fn read_columns(connection: &mut Conn, database: &str, table: &str) -> Result<Vec<Column>> {
    let rows: Vec<(String, String, Option<String>, String, String)> =
        connection.exec(COLUMNS_SQL, (database, table)).await?;
    let columns = rows.into_iter().map(|(name, declared_type, charset, extra, nullable)| Column {
        name,
        column_type: ColumnType::parse(&declared_type),
        declared_type,
        charset,
        revision: None,
        is_generated: extra.contains("VIRTUAL") || extra.contains("STORED"),
        is_nullable: nullable == "YES",
    });
    Ok(columns.collect())
}

async fn read_indexes(
    connection: &mut Conn,
    database: &str,
    table: &str,
) -> Result<BTreeMap<String, IndexSchema>> {
    let rows: Vec<(String, Option<String>, bool, bool)> =
        connection.exec(INDEXES_SQL, (database, table)).await?;
    let mut indexes = BTreeMap::<String, IndexSchema>::new();
    for (name, column, is_unique, is_hashed) in rows {
        let index = indexes.entry(name).or_default();
        index.is_unique = is_unique;
        index.is_hashed = is_hashed;
        // A part of an index that is an expression has no column name.
        index.columns.push(column.unwrap_or_default());
    }
    Ok(indexes)
}

/// Returns true for the server's own databases, whose tables are never followed.
pub(crate) fn is_system_database(name: &str) -> bool {
    matches!(name, "mysql" | "sys" | "performance_schema" | "information_schema")
}
