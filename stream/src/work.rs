//! What a target is to do about one key, and how two such orders become one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::row::Row;

/// Where in a target a key lives: a shard's table, or a cache's key.
pub(crate) type Place = Box<str>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Action {
    /// Hold this JSON object.
    Put(Box<str>),
    Delete,
    /// Change these fields of what is held.
    Patch(Box<str>),
    /// Ask the source, and then put or delete.
    Fetch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Work {
    pub(crate) action: Action,
    /// Places that the key has had. It must leave each, unless it is put there again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) former: Vec<Place>,
    /// The table that the row is in, or was deleted from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) table: Option<Arc<str>>,
    /// Whether it only repeats a delivery, and so is not to be repeated itself.
    #[serde(skip)]
    pub(crate) is_echo: bool,
}

impl Work {
    pub(crate) fn new(action: Action, former: Vec<Place>) -> Self {
        Self { action, former, table: None, is_echo: false }
    }

    /// Makes this the work that has the effect of itself and then `later`.
    pub(crate) fn merge(&mut self, later: Self) {
        self.former.extend(later.former);
        // Sorting at each doubling keeps a key that changes all day from costing more each time.
        if self.former.len().is_power_of_two() {
            self.former.sort_unstable();
            self.former.dedup();
        }
        self.is_echo &= later.is_echo;
        let is_other_table =
            self.table.as_ref().zip(later.table.as_ref()).is_some_and(|(a, b)| a != b);
        self.action = match (&self.action, later.action) {
            // A row that moves between the tables of a glob may arrive before it leaves.
            (Action::Put(_), Action::Delete) if is_other_table => return,
            (Action::Patch(first), Action::Patch(second)) => {
                let both =
                    Row::parse(first).and_then(|first| Ok(first.with(&Row::parse(&second)?)));
                both.map_or(Action::Fetch, |both| Action::Patch(both.json().into()))
            }
            (_, Action::Patch(_)) => Action::Fetch,
            (_, action) => action,
        };
        self.table = later.table;
    }

    /// About how much memory it holds, beside its own size.
    pub(crate) fn bytes(&self) -> usize {
        const ALLOCATION: usize = 32;
        let own = match &self.action {
            Action::Put(json) | Action::Patch(json) => ALLOCATION + json.len(),
            Action::Delete | Action::Fetch => 0,
        };
        let each = self.former.first().map_or(0, |place| 2 * ALLOCATION + place.len());
        own + each * self.former.len()
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, *};

    fn merged(works: impl IntoIterator<Item = Work>) -> Work {
        let merge = |mut sum: Work, later| {
            sum.merge(later);
            sum
        };
        works.into_iter().reduce(merge).unwrap()
    }

    #[test]
    fn keeps_every_former_place_and_the_last_action() {
        let moved = |from: &str| Work::new(Put(from.into()), vec![from.into()]);
        let work = merged([moved("a"), moved("b"), Work::new(Delete, vec!["c".into()])]);
        assert_eq!(work, Work::new(Delete, vec!["a".into(), "b".into(), "c".into()]));
    }

    #[test]
    fn patches_add_up_and_never_replace_a_fetch() {
        let of = |actions: [Action; 2]| merged(actions.map(|a| Work::new(a, Vec::new()))).action;
        let patch = |json: &str| Patch(json.into());
        assert_eq!(of([patch(r#"{"a":1,"b":1}"#), patch(r#"{"a":2}"#)]), patch(r#"{"a":2,"b":1}"#));
        assert_eq!([of([Fetch, patch("{}")]), of([patch("{}"), Fetch])], [Fetch, Fetch]);
    }

    #[test]
    fn a_row_that_moves_to_another_table_stays() {
        let on =
            |table: &str, action| Work { table: Some(table.into()), ..Work::new(action, vec![]) };
        let put = || Put("{}".into());
        assert_eq!(merged([on("t1", put()), on("t0", Delete)]).action, put());
        assert_eq!(merged([on("t1", put()), on("t1", Delete)]).action, Delete);
    }
}
