//! Turns a row change into operations on the keys of a route's target. It changes no state.

use std::{borrow::Cow, collections::BTreeSet};

use crate::{
    config::{RouteConfig, TableConfig, TenantFilter},
    engine::scheduler::Lane,
    model::{Key, KeyOperation, Location, LookupKey, Row, RowAction, RowChange, lists_column},
    targets::{MissingColumn, Target},
};

/// A column's name, and its value as JSON.
type Field<'a> = (&'a str, &'a str);

/// An operation on one key, and the lane in which it waits.
pub(super) struct KeyChange {
    pub(super) key: Key,
    pub(super) operation: KeyOperation,
    pub(super) lane: Lane,
}

/// The rules for the changes to one of a route's tables.
pub(super) struct Transform<'a> {
    pub(super) route: &'a RouteConfig,
    pub(super) target: &'a dyn Target,
    /// A reference to one of the elements of `route.tables`.
    pub(super) table: &'a TableConfig,
    pub(super) has_origin: bool,
    pub(super) tenant_filter: &'a TenantFilter,
}

impl Transform<'_> {
    /// Returns the operations that deliver `change`. An error says why the change must be parked.
    pub(super) fn apply(&self, change: &RowChange) -> Result<Vec<KeyChange>, String> {
        let before = change.before.as_ref();
        let after = change.after.as_ref();
        let updated_fields = match (before, after) {
            (Some(before), Some(after)) => Some(self.updated_fields(before, after)),
            _ => None,
        };
        if updated_fields.as_ref().is_some_and(Vec::is_empty) {
            return Ok(Vec::new());
        }
        let old_key = self.key(before)?;
        let new_key = self.key(after)?;

        if self.table.affects.is_some() {
            let keys = BTreeSet::from_iter(old_key.into_iter().chain(new_key));
            return Ok(keys.into_iter().map(|key| self.fan_out(key)).collect());
        }
        if let Some(key) = old_key.clone().filter(|_| self.moves_to_excluded_tenant(change)) {
            // The new tenant gets nothing, but the old one must still lose the row.
            let operation = self.operation(change, RowAction::Delete, self.locations(before)?);
            return Ok(vec![KeyChange { key, operation, lane: self.lane(before) }]);
        }
        if !self.target.capabilities().stores_rows {
            let mut cache_keys = self.locations(before)?;
            cache_keys.extend(self.locations(after)?);
            cache_keys.sort_unstable();
            cache_keys.dedup();
            let key = new_key.or(old_key).unwrap_or_default();
            let operation = self.operation(change, RowAction::Delete, cache_keys);
            let mut lane = self.lane(after.or(before));
            // A resync of one tenant replaces its lane, and would not delete another tenant's keys.
            if before.is_some()
                && lane != self.lane(before)
                && matches!(&lane, Lane::Tenant(tenant) if self.tenant_filter.allows(tenant))
            {
                lane = Lane::Common;
            }
            return Ok(vec![KeyChange { key, operation, lane }]);
        }

        let mut key_changes = Vec::new();
        let keeps_key = old_key == new_key;
        if !keeps_key && let Some(key) = old_key {
            let operation =
                self.operation(change, self.removal_action(before), self.locations(before)?);
            key_changes.push(KeyChange { key, operation, lane: self.lane(before) });
        }
        match (after, new_key) {
            (Some(row), Some(key)) => {
                let action = self.write_action(row, updated_fields);
                let old_locations = if keeps_key { self.locations(before)? } else { Vec::new() };
                let mut operation = self.operation(change, action, old_locations);
                operation.ambiguous_inserts = u8::from(!keeps_key && self.may_share_key(&key));
                key_changes.push(KeyChange { key, operation, lane: self.lane(after) });
            }
            (Some(_), None) if self.is_first_table() => return Err("the row's key is NULL".into()),
            // The row was deleted, or it is a row of a later table that belongs to no document.
            _ => {}
        }
        Ok(key_changes)
    }

    /// Returns true if the rows before and after `change` belong to some of `tenants`.
    pub(super) fn has_only_tenants(&self, change: &RowChange, tenants: &BTreeSet<String>) -> bool {
        let Some(column) = &self.route.tenant_column else { return false };
        let is_listed = |row: &Row| {
            row.text(column).is_ok_and(|tenant| tenant.is_some_and(|name| tenants.contains(&*name)))
        };
        !tenants.is_empty()
            && self.table.affects.is_none()
            && change.before.iter().chain(&change.after).all(is_listed)
    }

    /// Returns true if `change` deletes a row of the first table, or gives it another key.
    pub(super) fn removes_row(&self, change: &RowChange) -> bool {
        let has_changed = |before: &Row, column: &String| {
            before.get(column) != change.after.as_ref().and_then(|after| after.get(column))
        };
        let Some(before) = change.before.as_ref().filter(|_| self.is_first_table()) else {
            return false;
        };
        self.table.key.names().iter().any(|column| has_changed(before, column))
    }

    /// Returns the operation that finds the documents of the lookup table's row `key`.
    fn fan_out(&self, key: Key) -> KeyChange {
        let mut entries = self.route.tables.iter();
        let table = entries.position(|entry| std::ptr::eq(entry, self.table)).unwrap_or_default();
        KeyChange {
            key: LookupKey { table, key }.to_queue_key(),
            operation: KeyOperation::new(RowAction::FanOut, Vec::new()),
            // The documents may belong to any tenant.
            lane: Lane::Common,
        }
    }

    /// Returns true if `change` takes a key from an allowed tenant to one that is shut out.
    fn moves_to_excluded_tenant(&self, change: &RowChange) -> bool {
        let (Some(before), Some(after)) = (&change.before, &change.after) else { return false };
        let column = self.route.tenant_column.as_deref();
        // A document stays when a row of one of its later tables moves.
        let is_removed = self.is_first_table() || !self.target.capabilities().stores_rows;
        is_removed
            && !self.tenant_filter.allows_all()
            && self.tenant_filter.excludes_row(after, column)
            && !self.tenant_filter.excludes_row(before, column)
    }

    /// Returns true if another row of the origin could have `key`, despite any unique index.
    fn may_share_key(&self, key: &str) -> bool {
        let column_count = self.table.key.names().len();
        let has_colon_in_value = column_count > 1 && key.matches(':').count() >= column_count;
        self.is_first_table() && (self.table.table.is_glob() || has_colon_in_value)
    }

    /// Returns true for the route's first table, which has one row for each key of the target.
    fn is_first_table(&self) -> bool {
        std::ptr::eq(self.table, &self.route.tables[0])
    }

    fn key(&self, row: Option<&Row>) -> Result<Option<Key>, String> {
        match row {
            Some(row) => row.key(self.table.key.names()),
            None => Ok(None),
        }
    }

    fn lane(&self, row: Option<&Row>) -> Lane {
        if let (Some(row), Some(column)) = (row, &self.route.tenant_column)
            && let Ok(tenant) = row.text(column)
        {
            return Lane::Tenant(tenant.unwrap_or_default().into());
        }
        Lane::Common
    }

    fn operation(
        &self,
        change: &RowChange,
        action: RowAction,
        old_locations: Vec<Location>,
    ) -> KeyOperation {
        let table = self.table.table.is_glob().then(|| change.table.clone());
        let knows_locations = self.has_origin && self.target.capabilities().locations_follow_row;
        let removes_row = action == RowAction::Delete || self.removes_row(change);
        KeyOperation {
            table,
            knows_locations,
            removes_row,
            ..KeyOperation::new(action, old_locations)
        }
    }

    /// Returns the action for a key that a row no longer has.
    fn removal_action(&self, row: Option<&Row>) -> RowAction {
        // A row that leaves one table of a glob may still exist in another one.
        let may_have_moved = self.has_origin && self.table.table.is_glob();
        if self.route.fetch.is_some() || may_have_moved || row.is_some_and(Row::is_provisional) {
            RowAction::Fetch
        } else {
            RowAction::Delete
        }
    }

    /// Returns the action for a row that was inserted, or whose `updated_fields` have changed.
    fn write_action(&self, row: &Row, updated_fields: Option<Vec<Field<'_>>>) -> RowAction {
        if !row.is_exact() {
            return RowAction::Fetch;
        }
        if self.route.fetch.is_none() {
            return RowAction::Put(self.route.document(Cow::Borrowed(row)).into());
        }
        let is_patchable = |(name, _): &Field<'_>| lists_column(&self.route.patch, name);
        match updated_fields {
            Some(fields) if self.is_first_table() && fields.iter().all(is_patchable) => {
                RowAction::Patch(self.route.document(Cow::Owned(Row::from_fields(fields))).into())
            }
            _ => RowAction::Fetch,
        }
    }

    /// Returns the shards or the cache keys of `row`.
    fn locations(&self, row: Option<&Row>) -> Result<Vec<Location>, String> {
        let Some(row) = row else { return Ok(Vec::new()) };
        for column in &self.target.capabilities().location_columns {
            row.require_exact(column)?;
        }
        if !self.is_first_table() {
            return self.target.locations(&self.with_route_key(row), MissingColumn::Skip);
        }
        let has_several_tables = self.route.tables.len() > 1;
        let missing = if has_several_tables { MissingColumn::Skip } else { MissingColumn::Fail };
        self.target.locations(row, missing)
    }

    /// Returns a row of a later table, with its key also under the first table's column names.
    fn with_route_key(&self, row: &Row) -> Row {
        let route_columns = self.route.key_columns();
        let own_columns = self.table.key.names();
        let has_same_length = route_columns.len() == own_columns.len();
        let column_pairs = route_columns.iter().zip(own_columns).filter(|_| has_same_length);
        let key = column_pairs.filter_map(|(name, own)| Some((name.as_str(), row.get(own)?)));
        // The key goes first, because a lookup finds the first of two names that differ in case. It
        // also goes last, because the last of two equal names supplies the value.
        Row::from_fields(key.clone().chain(row.fields()).chain(key))
    }

    /// Returns the fields of `after` that differ from those of `before` and matter to the route.
    fn updated_fields<'r>(&self, before: &Row, after: &'r Row) -> Vec<Field<'r>> {
        let mut old_fields = before.fields();
        let mut updated = Vec::new();
        for (name, value) in after.fields() {
            // Both rows mostly have the same order of columns, which saves the lookup by name.
            let is_unchanged =
                old_fields.next() == Some((name, value)) || before.get(name) == Some(value);
            if !is_unchanged && self.is_relevant(name) {
                updated.push((name, value));
            }
        }
        updated
    }

    /// Returns true if a change to the column `name` must be delivered.
    fn is_relevant(&self, name: &str) -> bool {
        if self.table.columns.is_empty() {
            // A cached value or a fetched document may depend on an omitted column.
            let copies_row = self.route.fetch.is_none() && self.target.capabilities().stores_rows;
            return !(copies_row && lists_column(&self.route.omit, name));
        }
        let relevant = (self.table.columns.iter())
            .chain(self.table.key.names())
            .chain(&self.route.patch)
            .chain(&self.route.tenant_column)
            .chain(self.route.target.part().map(|part| &part.column))
            .chain(&self.target.capabilities().location_columns);
        lists_column(relevant, name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        engine::fixtures::{StubTarget, change, route_config},
        targets::TargetCapabilities,
    };

    /// Returns the actions for an update on a route with these extra `settings`.
    fn update(settings: &str, before: &str, after: &str) -> Result<Vec<(Key, RowAction)>, String> {
        let route = route_config(settings);
        let target = StubTarget(TargetCapabilities::KEY_VALUE);
        let transform = Transform {
            route: &route,
            target: &target,
            table: &route.tables[0],
            has_origin: true,
            tenant_filter: &route.flow.tenant_filter,
        };
        let key_changes =
            transform.apply(&change(Row::parse(before).ok(), Row::parse(after).ok()))?;
        Ok(key_changes.into_iter().map(|change| (change.key, change.operation.action)).collect())
    }

    #[test]
    fn a_new_key_deletes_the_old_one_first() {
        let actions = update("", r#"{"id":1}"#, r#"{"id":2}"#).unwrap();
        let put = RowAction::Put(r#"{"id":2}"#.into());
        assert_eq!(actions, [("1".into(), RowAction::Delete), ("2".into(), put)]);
    }

    #[test]
    fn an_update_is_delivered_only_if_it_changes_a_relevant_column() {
        let count =
            |after| update("columns = ['a']", r#"{"id":1,"a":1,"b":1}"#, after).unwrap().len();
        assert_eq!(count(r#"{"id":1,"a":1,"b":2}"#), 0);
        assert_eq!(count(r#"{"b":1,"a":1,"id":1}"#), 0);
        assert_eq!(count(r#"{"id":1,"a":2,"b":1}"#), 1);
    }

    #[test]
    fn an_update_is_a_patch_only_if_all_its_columns_can_be_patched() {
        let settings = "fetch = { query = 'SELECT {keys}' }\npatch = ['a']";
        let action =
            |after| update(settings, r#"{"id":1,"a":1,"b":1}"#, after).unwrap().remove(0).1;
        assert_eq!(action(r#"{"id":1,"a":2,"b":1}"#), RowAction::Patch(r#"{"a":2}"#.into()));
        assert_eq!(action(r#"{"id":1,"a":2,"b":2}"#), RowAction::Fetch);
    }

    #[test]
    fn a_null_key_is_an_error() {
        let result = update("", r#"{"id":1}"#, r#"{"id":null}"#);
        assert_eq!(result, Err("the row's key is NULL".into()));
    }
}
