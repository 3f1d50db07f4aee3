//! Finds the tables whose names differ only in letter case, so that routes can tell them apart.
//!
//! The origin is asked only once a message spells a table differently than a route does.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashSet;

use crate::{
    config::TablePattern,
    error::Result,
    model::{Event, TableSchema},
    origin::Origin,
};

/// Looks up each table that a message names, to learn whether another has a similar name.
pub(super) struct SimilarTables {
    origin: Arc<dyn Origin>,
    followed: Vec<TablePattern>,
    /// The table names that messages have had.
    seen_names: HashSet<Arc<str>>,
    /// True if one of those names matches a pattern only when letter case is ignored.
    has_seen_other_case: bool,
    found: BTreeMap<Arc<str>, Arc<TableSchema>>,
}

impl SimilarTables {
    pub(super) fn new(origin: Arc<dyn Origin>, followed: Vec<TablePattern>) -> Self {
        Self {
            origin,
            followed,
            seen_names: HashSet::default(),
            has_seen_other_case: false,
            found: BTreeMap::new(),
        }
    }

    /// Returns the event that routes need before a change to the table `name`, if they need one.
    pub(super) async fn event_before(&mut self, name: &Arc<str>) -> Result<Option<Event>> {
        if self.seen_names.contains(name) {
            return Ok(None);
        }
        let matching: Vec<_> = self.followed.iter().filter(|table| table.matches(name)).collect();
        self.has_seen_other_case |= matching.iter().any(|table| !table.matches_exactly(name));
        let mut event = None;
        if self.has_seen_other_case && !matching.is_empty() {
            let pattern = Vec::from_iter(TablePattern::try_from(name.to_string()));
            let tables = self.origin.tables(&pattern).await?;
            if tables.len() > 1 {
                self.found.extend(tables.into_iter().map(|table| (table.name.clone(), table)));
                event = Some(Event::SimilarTables(self.found.values().cloned().collect()));
            }
        }
        self.seen_names.insert(name.clone());
        Ok(event)
    }

    /// Looks every name up again when it next appears.
    pub(super) fn forget_names(&mut self) {
        self.seen_names.clear();
    }
}
