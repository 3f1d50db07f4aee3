//! Runs a route's `affects` query as a subquery, so that its result can be read in pages.

use mysql_async::prelude::Queryable;

use super::{MysqlDatabase, paging::PagedQuery, quote_identifier, rows::bind_keys};
use crate::{
    error::Result,
    model::Column,
    origin::{AffectsQuery, RowChunk},
};

impl MysqlDatabase {
    pub(super) async fn affected_keys(&self, query: AffectsQuery<'_>) -> Result<RowChunk> {
        let user_sql = query.sql.trim_end().trim_end_matches(';');
        let Some((sql, params)) = bind_keys(user_sql, &query.lookup_columns, query.lookup_keys)
        else {
            return Ok(RowChunk::default());
        };
        self.with_timeout(async {
            let mut connection = self.get_connection().await?;
            let result_columns = connection.prep(&sql).await?.columns();
            query.check_result_width(result_columns.len())?;
            let mut select_list = Vec::new();
            let mut conditions = Vec::new();
            let mut order_columns = Vec::new();
            for (result_column, &key_column) in result_columns.iter().zip(&query.key_columns) {
                let name = result_column.name_str().into_owned();
                let quoted = quote_identifier(&name);
                select_list.push(format!("{quoted} AS {}", quote_identifier(&key_column.name)));
                conditions.push(format!("{quoted} IS NOT NULL"));
                order_columns.push(Column { name, ..key_column.clone() });
            }
            let paged = PagedQuery {
                select_list: select_list.join(", "),
                // The line break ends any comment at the end of the user's query.
                from: format!("({sql}\n) AS affected"),
                condition: conditions.join(" AND "),
                params,
                order_columns,
                page_rows: query.limit,
            };
            let page = paged.read_page(&mut connection, query.after).await?;
            Ok(page.without_cursor_below(query.limit))
        })
        .await
    }
}
