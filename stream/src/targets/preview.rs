//! Tells `check` what a route would do to its target, where that may surprise the user.

use futures_util::TryStreamExt;

use super::{ScanContent, Target};
use crate::{
    config::{KeyTemplate, MirrorLayout, SearchConfig, TargetConfig},
    error::Result,
    model::{ColumnType, Row, TableSchema},
    origin::{Fetcher, ReadFrom, RowFilter},
    state::Checkpoint,
};

/// Returns warnings about a target that works. `saved` is the route's checkpoint.
pub(crate) async fn target_warnings(
    target: &dyn Target,
    fetcher: &Fetcher,
    saved: Option<&Checkpoint>,
) -> Result<Vec<String>> {
    let route = &fetcher.route;
    let has_origin = fetcher.origin.is_some();
    let tables = if has_origin { fetcher.tables().await? } else { Vec::new() };
    let is_column = |name: &str| {
        route.key_columns().iter().any(|column| column == name)
            || tables.iter().any(|table| table.column(name).is_ok())
    };
    let mut warnings = literal_pattern_warnings(&route.target, is_column);

    let is_filled = saved.is_some_and(|saved| saved.identity == route.identity());
    if !is_filled && has_origin && target.capabilities().stores_rows {
        let count = count_keys_not_in_origin(target, fetcher).await?;
        if count > 0 {
            let table = &route.tables[0].table;
            warnings.push(format!(
                "the first fill would remove {count} of the target's entries, \
                 because {table} has no row for them"
            ));
        }
    }
    Ok(warnings)
}

/// Names the parts of a target's config that look like a pattern, and are taken literally.
fn literal_pattern_warnings(
    target: &TargetConfig,
    is_column: impl Fn(&str) -> bool,
) -> Vec<String> {
    let braces_warning = |key: &str, name: &str| {
        format!("the braces in `{key} = {name:?}` are taken literally, so all rows go to that name")
    };
    let star_warning = |template: &KeyTemplate| {
        format!(
            "in the key \"{template}\", `*` is no wildcard: \
             only a key with a literal star is deleted"
        )
    };
    match target {
        TargetConfig::Search(SearchConfig { index, .. }) if index.contains(['{', '}']) => {
            vec![braces_warning("index", index)]
        }
        // Other braces in a Redis key are a hash tag.
        TargetConfig::Mirror { layout: MirrorLayout::Hash(hash), .. }
            if hash.split(['{', '}']).skip(1).step_by(2).any(is_column) =>
        {
            vec![braces_warning("hash", hash)]
        }
        TargetConfig::Invalidate { keys, .. } => {
            keys.iter().filter(|template| template.has_literal('*')).map(star_warning).collect()
        }
        _ => Vec::new(),
    }
}

async fn count_keys_not_in_origin(target: &dyn Target, fetcher: &Fetcher) -> Result<usize> {
    let mut count = 0;
    let mut chunks = target.scan(ScanContent::Keys);
    while let Some(rows) = chunks.try_next().await? {
        let keys = rows.into_iter().map(|row| row.key).collect();
        count += fetcher.keys_without_rows(keys, ReadFrom::Primary).await?.len();
    }
    Ok(count)
}

/// Returns a key for each template of a cache, spelled as the origin's values are.
///
/// The values come from a row of the route's first table, or are made up if it has none. Without
/// an origin, the templates are returned as they are.
pub(crate) async fn example_keys(fetcher: &Fetcher) -> Result<Vec<String>> {
    let TargetConfig::Invalidate { keys: templates, .. } = &fetcher.route.target else {
        return Ok(Vec::new());
    };
    if fetcher.origin.is_none() {
        return Ok(templates.iter().map(KeyTemplate::to_string).collect());
    }
    let tables = fetcher.tables().await?;
    let columns = tables[0].columns.iter().map(|column| column.name.clone());
    let used_columns = fetcher.route.target.location_columns();
    let is_used = |name: &String| used_columns.iter().any(|used| used.eq_ignore_ascii_case(name));
    let mut chunks = fetcher.scan(columns.filter(is_used).collect(), RowFilter::All);
    let mut rows = chunks.try_next().await?.unwrap_or_default();
    rows.push(made_up_row(&tables[0]));
    let render = |template: &KeyTemplate| {
        let key = rows.iter().find_map(|row| template.render(row).ok().flatten());
        key.map_or_else(|| template.to_string(), String::from)
    };
    Ok(templates.iter().map(render).collect())
}

fn made_up_row(table: &TableSchema) -> Row {
    let fields = table.columns.iter().map(|column| {
        let json = match column.column_type {
            ColumnType::Integer { .. } | ColumnType::Number | ColumnType::Bits => "1",
            ColumnType::Date => r#""2000-01-31""#,
            ColumnType::DateTime => r#""2000-01-31T23:59:59""#,
            ColumnType::Timestamp => r#""2000-01-31T23:59:59Z""#,
            ColumnType::Time => r#""23:59:59""#,
            _ => r#""text""#,
        };
        (column.name.as_str(), json)
    });
    Row::from_fields(fields)
}
