//! Reads the envelope of a JSON page, which is what the page contains besides its records.
//!
//! Many APIs report a failure there, and leave the HTTP status at 200. No standard exists for this,
//! so `field` knows the usual names, and a page without records is also compared with the pages
//! before it. This folder does no I/O.

mod field;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::value::RawValue;

use self::field::{Field, Role, is_harmless, is_metadata};
use crate::formats::object_fields;

/// How deep objects of metadata are followed. An envelope is shallow, whatever else is in a page.
const MAX_METADATA_DEPTH: usize = 3;

/// The fields of a page that describe the response.
#[derive(Default)]
pub(super) struct Envelope {
    fields: Vec<Field>,
    records: Records,
}

/// What a page has in the place of its records.
#[derive(Clone, Copy, Default, PartialEq)]
enum Records {
    /// The place is missing, or it has something other than an array, such as `null`.
    #[default]
    NoArray,
    EmptyArray,
    Present,
}

/// What the envelopes of the accepted pages have said.
#[derive(Default)]
pub(super) struct GoodPages {
    /// The values of each field that may give a verdict, by the field's path.
    verdicts: BTreeMap<String, BTreeSet<String>>,
    /// The paths of the messages.
    messages: BTreeSet<String>,
    count: usize,
}

impl GoodPages {
    pub(super) fn add(&mut self, envelope: &Envelope) {
        self.count += 1;
        let has_status = envelope.has_status();
        for field in &envelope.fields {
            let is_message = field.role == Role::Message;
            if is_message {
                self.messages.insert(field.path.clone());
            }
            // Next to a status, a message may change freely, for example to "no more data".
            let is_only_for_people =
                has_status && matches!(field.role, Role::Message | Role::ErrorMessage);
            let is_status = matches!(field.role, Role::Status | Role::UnclearStatus);
            if is_status || (field.says_success() && !is_only_for_people) {
                self.verdicts.entry(field.path.clone()).or_default().insert(field.text());
            }
        }
    }

    /// Returns whether `field` gives another verdict than these pages did.
    fn disagree_with(&self, field: &Field) -> bool {
        match self.verdicts.get(&field.path) {
            // A field that differed among the good pages is not a verdict.
            Some(values) => values.len() == 1 && !values.contains(&field.text()),
            None => {
                let is_status = matches!(field.role, Role::Status | Role::UnclearStatus);
                is_status && self.count > 0 && !field.is_harmless()
            }
        }
    }
}

impl Envelope {
    /// Reads the envelope around the records at `records_pointer`. Without a pointer there is none.
    pub(super) fn read(document: Option<&RawValue>, records_pointer: &str) -> Self {
        let mut envelope = Self::default();
        let Some(mut value) = document else { return envelope };
        let mut path = String::new();
        for token in records_pointer.split('/').skip(1) {
            let name = token.replace("~1", "/").replace("~0", "~");
            let mut children = children(value);
            let next = children.remove(&name);
            envelope.add_fields(&path, children, MAX_METADATA_DEPTH);
            let Some(next) = next else { return envelope };
            value = next;
            path = format!("{path}/{name}");
        }
        envelope.records = match value.get().strip_prefix('[').map(str::trim_ascii_start) {
            None => Records::NoArray,
            Some("]") => Records::EmptyArray,
            Some(_) => Records::Present,
        };
        envelope
    }

    fn add_fields(&mut self, parent: &str, fields: BTreeMap<String, &RawValue>, depth: usize) {
        for (name, json) in fields {
            let path = format!("{parent}/{name}");
            let role = Role::of(&name);
            let is_container = json.get().starts_with(['{', '[']);
            if !is_container || matches!(role, Role::Error | Role::ErrorMessage | Role::More) {
                let value = serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().into());
                self.fields.push(Field { path, role, value });
            } else if depth > 0 && is_metadata(&name) {
                self.add_fields(&path, object_fields(json).unwrap_or_default(), depth - 1);
            }
        }
    }

    /// Returns the API's own words if this page has failed. They may repeat a secret.
    pub(super) fn failure(&self, good_pages: &GoodPages) -> Option<String> {
        let cause = self.fields.iter().find(|field| self.shows_failure(field, good_pages))?;
        let is_explanation = |field: &&Field| {
            let explains = matches!(
                field.role,
                Role::Error | Role::ErrorMessage | Role::Status | Role::Message
            );
            explains && field.path != cause.path && !field.is_harmless()
        };
        let quoted: Vec<_> = std::iter::once(cause)
            .chain(self.fields.iter().filter(is_explanation))
            .map(|field| format!("{:?}: {}", &field.path[1..], field.value))
            .collect();
        Some(format!("the API reports a failure in the body: {}", quoted.join(", ")))
    }

    fn shows_failure(&self, field: &Field, good_pages: &GoodPages) -> bool {
        let has_no_records = self.records != Records::Present;
        if field.reports_error() {
            return true;
        }
        if has_no_records && good_pages.disagree_with(field) {
            return field.role != Role::UnclearStatus || self.is_verdict(field, good_pages);
        }
        match field.role {
            // Next to records, a lone code such as 404 may be data, for example that of a country.
            Role::Status if has_no_records => field.is_http_error() && good_pages.count == 0,
            Role::Status => field.is_http_error() && self.has_message(),
            Role::ErrorMessage => !field.is_harmless() && !self.has_status(),
            // With no status to go by, a new message in the place of the records is the verdict.
            Role::Message => {
                let is_new = good_pages.count > 0 && !good_pages.messages.contains(&field.path);
                let lacks_records = self.records == Records::NoArray;
                is_new && lacks_records && !field.is_harmless() && !self.has_status()
            }
            _ => false,
        }
    }

    /// Returns whether a change in an unclear `field` is a verdict. One good page cannot show that
    /// the field is constant, so then it must have meant success, or a message must explain it.
    fn is_verdict(&self, field: &Field, good_pages: &GoodPages) -> bool {
        let earlier_values = good_pages.verdicts.get(&field.path).into_iter().flatten();
        let meant_success = earlier_values.cloned().any(|text| is_harmless(&text.into()));
        !field.value.is_null() && (good_pages.count > 1 || meant_success || self.has_message())
    }

    /// Returns whether a field other than a message says how the request went.
    fn has_status(&self) -> bool {
        self.fields.iter().any(|field| {
            let is_status = match field.role {
                Role::Status | Role::Success | Role::Error => true,
                Role::UnclearStatus => field.is_harmless(),
                _ => false,
            };
            is_status && !field.value.is_null()
        })
    }

    fn has_message(&self) -> bool {
        self.fields.iter().any(|field| {
            matches!(field.role, Role::Message | Role::ErrorMessage) && !field.is_harmless()
        })
    }

    /// Returns the path of a field which says that there are more than `record_count` records.
    pub(super) fn field_announcing_more(&self, record_count: usize) -> Option<&str> {
        let announcing = self.fields.iter().filter(|field| field.announces_more(record_count));
        // A field that says so outright is better evidence than a count.
        let clearest = announcing.min_by_key(|field| field.role != Role::More)?;
        Some(&clearest.path)
    }
}

/// Returns the fields of an object, or the items of an array by their index.
fn children(value: &RawValue) -> BTreeMap<String, &RawValue> {
    object_fields(value).unwrap_or_else(|| {
        let items: Vec<&RawValue> = serde_json::from_str(value.get()).unwrap_or_default();
        items.into_iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
    })
}
