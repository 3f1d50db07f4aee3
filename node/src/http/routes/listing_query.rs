//! Reads the parameters of a listing. `value` may be repeated, which serde's forms cannot express.

use utoipa::IntoParams;

use crate::{
    Query,
    http::{ApiError, MAX_RECORDS_PER_REQUEST},
};

const DEFAULT_LIMIT: usize = 1000;

#[derive(Default, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Listing {
    /// The most records in the page; 1,000 by default.
    #[param(value_type = Option<u32>, minimum = 1, maximum = 10_000)]
    limit: Option<String>,
    /// The `next` of the page before. Send the same query with it.
    pub(super) cursor: Option<String>,
    /// The fields of an index, joined with commas.
    index: Option<String>,
    /// The value of a leading field of the index. Repeat it for more fields.
    #[param(value_type = Option<Vec<String>>)]
    value: Vec<String>,
    /// In an ordered index, what the next field starts with.
    prefix: Option<String>,
    /// In an ordered index, the lowest value of the next field.
    from: Option<String>,
    /// In an ordered index, the highest value of the next field.
    to: Option<String>,
    /// In an ordered index, `asc` or `desc`.
    #[param(pattern = "^(asc|desc)$")]
    order: Option<String>,
    #[param(ignore)]
    table: Option<String>,
    #[param(ignore)]
    pub(super) fields: Option<String>,
    #[param(ignore)]
    min_version: Option<String>,
}

impl Listing {
    pub(super) fn new(parameters: Vec<(String, String)>) -> Result<Self, ApiError> {
        let mut listing = Self::default();
        for (name, text) in parameters {
            let parameter = match name.as_str() {
                "value" => {
                    listing.value.push(text);
                    continue;
                }
                "limit" => &mut listing.limit,
                "cursor" => &mut listing.cursor,
                "index" => &mut listing.index,
                "prefix" => &mut listing.prefix,
                "from" => &mut listing.from,
                "to" => &mut listing.to,
                "order" => &mut listing.order,
                "table" => &mut listing.table,
                "fields" => &mut listing.fields,
                "min_version" => &mut listing.min_version,
                _ => return Err(ApiError::bad_request(format!("unknown parameter `{name}`"))),
            };
            if parameter.replace(text).is_some() {
                return Err(ApiError::bad_request(format!("`{name}` is given twice")));
            }
        }
        Ok(listing)
    }

    /// Returns the `limit`. An empty one counts as absent.
    pub(super) fn limit(&self) -> Result<usize, ApiError> {
        let Some(text) = not_empty(&self.limit) else { return Ok(DEFAULT_LIMIT) };
        match text.parse() {
            Ok(limit @ 1..=MAX_RECORDS_PER_REQUEST) => Ok(limit),
            _ => {
                let message = format!("`limit` must be from 1 to {MAX_RECORDS_PER_REQUEST}");
                Err(ApiError::bad_request(message))
            }
        }
    }

    pub(super) fn min_version(&self) -> Result<Option<u64>, ApiError> {
        let version = self.min_version.as_deref().map(str::parse).transpose();
        version.map_err(|_| ApiError::bad_request("`min_version` must be a whole number"))
    }

    /// Returns the query, or `None` if all records are listed.
    pub(super) fn query(&self) -> Result<Option<Query>, ApiError> {
        let is_descending = match not_empty(&self.order).map(str::to_ascii_lowercase).as_deref() {
            None => None,
            Some("asc") => Some(false),
            Some("desc") => Some(true),
            Some(_) => return Err(ApiError::bad_request("`order` must be `asc` or `desc`")),
        };
        let table = not_empty(&self.table).map(String::from);
        let query = Query {
            table: None,
            index: self.index.clone().unwrap_or_default(),
            values: self.value.clone(),
            prefix: not_empty(&self.prefix).map(String::from),
            from: bound("from", &self.from)?,
            to: bound("to", &self.to)?,
            is_descending,
        };
        if self.index.is_some() {
            Ok(Some(Query { table, ..query }))
        } else if query == Query::new("") {
            Ok(table.map(|table| query.table(table)))
        } else {
            Err(ApiError::bad_request(
                "`value`, `prefix`, `from`, `to` and `order` need an `index`",
            ))
        }
    }
}

/// Refuses an empty bound. It usually comes from an unset variable, and ignoring it would give a
/// believable but wrong record.
fn bound(name: &str, parameter: &Option<String>) -> Result<Option<String>, ApiError> {
    if parameter.as_deref() == Some("") {
        return Err(ApiError::bad_request(format!(
            "`{name}` is empty: give a value, or leave it out"
        )));
    }
    Ok(parameter.clone())
}

fn not_empty(parameter: &Option<String>) -> Option<&str> {
    parameter.as_deref().filter(|text| !text.is_empty())
}
