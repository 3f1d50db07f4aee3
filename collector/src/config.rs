//! Reads and validates a `[datasets.NAME]` section of the config file.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use snapsync_common::{
    FieldList,
    config::duration,
    format::{Indexes, Mirror, Settings},
};

use crate::{
    CellType, Guard, KeepSection, KeyFields, Limits, PublishPolicy, RecordRules, Schedule, Source,
};

/// The validated settings of one collected dataset.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "DatasetSection")]
#[non_exhaustive]
pub struct DatasetConfig {
    /// Where the records come from.
    pub source: Source,
    /// How the source's rows become records.
    pub rules: RecordRules,
    /// When to collect.
    pub schedule: Schedule,
    /// Which collections to publish, and with which settings.
    pub policy: PublishPolicy,
}

impl DatasetConfig {
    /// Creates the config of a dataset that has the default guard and keeps its head's settings.
    pub fn new(source: Source, key: KeyFields) -> Self {
        let rules = RecordRules { key, types: BTreeMap::new(), limits: Limits::default() };
        Self { source, rules, schedule: Schedule::default(), policy: PublishPolicy::default() }
    }
}

/// The section as it is written in the config file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DatasetSection {
    source: Source,
    key: KeyFields,
    #[serde(default, deserialize_with = "duration::read")]
    every: Option<Duration>,
    cron: Option<String>,
    timezone: Option<String>,
    #[serde(default)]
    types: BTreeMap<String, CellType>,
    #[serde(default)]
    limits: Limits,
    #[serde(default)]
    guard: Guard,
    #[serde(default)]
    keep: KeepSection,
    mirror: Option<Mirror>,
    #[serde(default)]
    indexes: Vec<FieldList>,
    #[serde(default)]
    unique: Vec<FieldList>,
    #[serde(default)]
    ordered: Vec<FieldList>,
}

impl DatasetSection {
    /// Returns the schedule that `every`, `cron` and `timezone` describe.
    fn schedule(&self) -> Result<Schedule, String> {
        match (self.every, self.cron.as_deref(), self.timezone.as_deref()) {
            (None, None, None) => Ok(Schedule::default()),
            (Some(interval), None, None) => Ok(Schedule::every(interval)),
            (None, Some(pattern), zone) => Schedule::cron(pattern, zone.unwrap_or("UTC")),
            (_, None, Some(_)) => Err("`timezone` needs `cron`".into()),
            (Some(_), Some(_), _) => Err("set `every` or `cron`, not both".into()),
        }
    }
}

impl TryFrom<DatasetSection> for DatasetConfig {
    type Error = String;

    fn try_from(section: DatasetSection) -> Result<Self, String> {
        let schedule = section.schedule()?;
        let DatasetSection {
            source,
            key,
            types,
            limits,
            guard,
            keep,
            mirror,
            indexes,
            unique,
            ordered,
            ..
        } = section;
        if !types.is_empty() && source.has_typed_values() {
            return Err(
                "`types` has no effect on JSON or PostgreSQL, whose values have types".into()
            );
        }
        if guard.max_shrink.is_some_and(|percent| percent.0 > 100.0) {
            return Err("`max_shrink` can be 100% at most".into());
        }
        let keep = keep.try_into()?;
        let indexes = Indexes::new(&indexes, &unique, &ordered)?;
        let settings = Settings { keep, mirror, indexes };
        let policy = PublishPolicy { guard, settings: Some(settings), ..PublishPolicy::default() };
        let rules = RecordRules { key, types, limits };
        Ok(Self { source, rules, schedule, policy })
    }
}
