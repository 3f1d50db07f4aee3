//! Turns the tuples of one relation into rows.
//!
//! A value that the log does not determine is marked as inexact. The engine then fetches the row,
//! or parks the change if it needs the old value. It never takes such a value for a null.

use std::sync::Arc;

use super::pgoutput::{RelationColumn, Tuple, Value};
use crate::{
    model::{Row, RowChange, RowHeader},
    postgres::{
        catalog::Table,
        types::{JsonForm, Types},
    },
};

/// How the tuples of a table, or of one of its partitions, are read.
pub(super) struct Layout {
    table: Arc<str>,
    tuple_length: usize,
    before: RowLayout,
    after: RowLayout,
}

struct RowLayout {
    header: Arc<RowHeader>,
    fields: Vec<Field>,
}

#[derive(Clone)]
struct Field {
    name: String,
    /// The place of the value in a tuple, or `None` if the server does not send the column.
    index: Option<usize>,
    /// It is `None` if only the server can write the JSON.
    form: Option<JsonForm>,
}

impl Layout {
    /// `sent` are the relation's columns at the time of the change, and `table` has today's.
    pub(super) fn new(table: &Table, sent: &[RelationColumn], types: &Types) -> Self {
        // A partition may have its columns in another order than its table.
        let mut names: Vec<_> = table.schema.columns.iter().map(|column| &column.name).collect();
        let others: Vec<_> =
            sent.iter().map(|column| &column.name).filter(|name| !names.contains(name)).collect();
        names.extend(others);

        let to_field = |name: &String| {
            let index = sent.iter().position(|column| column.name == *name);
            let form = index.and_then(|index| types.json_form(sent[index].type_oid));
            Field { name: name.clone(), index, form }
        };
        let all: Vec<_> = names.into_iter().map(to_field).collect();
        let has_old_value =
            |field: &&Field| field.index.is_some_and(|index| sent[index].has_old_value);
        let old = all.iter().filter(has_old_value).cloned().collect();
        let mut before = RowLayout::new(old, &all);
        if table.details.may_share_keys {
            // Another row may have the key that this one gives up, so the key is fetched.
            before.header = before.header.provisional(Vec::new());
        }
        Self {
            table: table.schema.name.clone(),
            tuple_length: sent.len(),
            before,
            after: RowLayout::new(all.clone(), &all),
        }
    }

    pub(super) fn table(&self) -> &str {
        &self.table
    }

    pub(super) fn decode<'a>(
        &self,
        is_insert: bool,
        old: Option<Tuple<'a>>,
        mut new: Option<Tuple<'a>>,
    ) -> Result<RowChange, String> {
        if old.iter().chain(&new).any(|tuple| tuple.len() != self.tuple_length) {
            return Err("a row has other columns than its table".into());
        }
        if let (Some(old), Some(new)) = (&old, &mut new) {
            for index in self.before.fields.iter().filter_map(|field| field.index) {
                if new[index] == Value::Unchanged {
                    new[index] = old[index];
                }
            }
        }
        // An update has no old tuple if it leaves the replica identity as it was.
        let old = old.as_ref().or(new.as_ref()).filter(|_| !is_insert);
        Ok(RowChange {
            table: self.table.clone(),
            before: old.map(|tuple| self.before.decode(tuple)).transpose()?,
            after: new.as_ref().map(|tuple| self.after.decode(tuple)).transpose()?,
        })
    }
}

impl RowLayout {
    /// Creates the layout of a row that has only `fields`, out of `all` that the table has.
    fn new(fields: Vec<Field>, all: &[Field]) -> Self {
        let is_exact = |field: &Field| {
            field.form.is_some() && fields.iter().any(|other| other.name == field.name)
        };
        let inexact = all.iter().filter(|field| !is_exact(field)).map(|field| field.name.clone());
        let header = RowHeader::new(fields.iter().map(|field| &field.name));
        Self { header: header.with_inexact_columns(inexact.collect()), fields }
    }

    fn decode(&self, tuple: &Tuple<'_>) -> Result<Row, String> {
        let mut unchanged = Vec::new();
        let row = Row::build(&self.header, |index, out| {
            let Field { name, index, form } = &self.fields[index];
            let value = index.map_or(Value::Null, |index| tuple[index]);
            if value == Value::Unchanged {
                unchanged.push(name.clone());
            }
            match value {
                // The text of an inexact value still shows whether an update has changed it.
                Value::Text(text) => form.as_ref().unwrap_or(&JsonForm::String).write(text, out)?,
                Value::Null | Value::Unchanged => out.extend_from_slice(b"null"),
            }
            Ok(())
        })?;
        Ok(row.with_inexact_columns(unchanged))
    }
}
