//! A `[datasets.NAME]` section of the config file.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use snapsync_common::{
    Field,
    config::duration,
    format::{Indexes, Mirror, Retention, Settings},
};

use crate::{CellType, Guard, KeyFields, Limits, Policy, RecordRules, Schedule, Source};

/// Where a dataset comes from, how often, and what it must pass.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Section")]
#[non_exhaustive]
pub struct DatasetConfig {
    /// Where the records come from.
    pub source: Source,
    /// What makes a record.
    pub rules: RecordRules,
    /// When to collect.
    pub schedule: Schedule,
    /// What to publish, and how.
    pub policy: Policy,
}

impl DatasetConfig {
    /// A dataset with the default guard, which keeps the settings of its head.
    pub fn new(source: Source, key: KeyFields) -> Self {
        let rules = RecordRules { key, types: BTreeMap::new(), limits: Limits::default() };
        Self { source, rules, schedule: Schedule::default(), policy: Policy::default() }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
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
    indexes: Vec<Field>,
    #[serde(default)]
    unique: Vec<Field>,
}

/// `keep`, as the config file spells it.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KeepSection {
    versions: Option<u32>,
    #[serde(deserialize_with = "duration::read")]
    time: Duration,
}

impl TryFrom<KeepSection> for Retention {
    type Error = String;

    fn try_from(KeepSection { versions, time }: KeepSection) -> Result<Self, String> {
        let versions = versions.unwrap_or(Self::default().versions);
        if !(1..=Self::MAX_VERSIONS).contains(&versions) {
            return Err(format!("`keep.versions` must be from 1 to {}", Self::MAX_VERSIONS));
        }
        Ok(Self { versions, seconds: time.as_secs() })
    }
}

impl TryFrom<Section> for DatasetConfig {
    type Error = String;

    fn try_from(section: Section) -> Result<Self, String> {
        let Section {
            source,
            key,
            every,
            cron,
            timezone,
            types,
            limits,
            guard,
            keep,
            mirror,
            indexes,
            unique,
        } = section;
        let timetable = match (every, cron, timezone) {
            (None, None, None) => Schedule::default(),
            (Some(every), None, None) => Schedule::every(every),
            (None, Some(cron), timezone) => {
                Schedule::cron(&cron, timezone.as_deref().unwrap_or("UTC"))?
            }
            (_, None, Some(_)) => return Err("`timezone` needs `cron`".into()),
            (Some(_), Some(_), _) => return Err("set `every` or `cron`, not both".into()),
        };
        if !types.is_empty() && source.is_typed() {
            return Err(
                "`types` has no effect on JSON or PostgreSQL, whose values have types".into()
            );
        }
        if guard.max_shrink.is_some_and(|share| share.0 > 100.0) {
            return Err("`max_shrink` can be 100% at most".into());
        }
        let keep = keep.try_into()?;
        let settings = Some(Settings { keep, mirror, indexes: Indexes::new(indexes, unique)? });
        let policy = Policy { guard, settings, ..Policy::default() };
        Ok(Self { source, rules: RecordRules { key, types, limits }, schedule: timetable, policy })
    }
}
