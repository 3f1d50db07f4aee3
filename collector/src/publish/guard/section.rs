//! `guard` as the config file has it. Unlike the stored form, it refuses unknown keys.

use serde::Deserialize;
use snapsync_common::{
    Field,
    format::{Guard, Percent, Schema},
};

/// The `guard` setting. Setting one rule leaves the defaults of the others in place.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GuardSection {
    min_records: Option<u64>,
    max_shrink: Option<Percent>,
    max_growth: Option<Percent>,
    max_changed: Option<Percent>,
    required: Vec<Field>,
    stable_fields: bool,
    schema: Option<String>,
    approve: Option<Approval>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Approval {
    Always,
}

/// The result still needs [`load_schema`](super::load_schema).
impl TryFrom<GuardSection> for Guard {
    type Error = String;

    fn try_from(section: GuardSection) -> Result<Self, String> {
        for (name, limit) in
            [("max_shrink", section.max_shrink), ("max_changed", section.max_changed)]
        {
            if limit.is_some_and(|percent| percent.0 > 100.0) {
                return Err(format!("`{name}` can be 100% at most"));
            }
        }
        Ok(Self {
            min_records: section.min_records.unwrap_or(Self::default().min_records),
            max_shrink: section.max_shrink,
            max_growth: section.max_growth,
            max_changed: section.max_changed,
            required: section.required,
            stable_fields: section.stable_fields,
            schema: section.schema.map(|file| Schema { file, json: String::new() }),
            always_approve: section.approve.is_some(),
        })
    }
}
