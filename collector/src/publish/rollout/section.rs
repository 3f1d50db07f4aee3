//! `rollout` as the config file has it.

use std::time::Duration;

use serde::Deserialize;
use snapsync_common::{DatasetName, config::duration, format::RolloutPlan};

use crate::Program;

const MAX_STAGES: usize = 16;

/// The `rollout` setting of a dataset.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RolloutSection {
    stages: Vec<String>,
    #[serde(deserialize_with = "duration::read_allowing_zero")]
    bake: Duration,
    check: Option<Vec<String>>,
}

impl RolloutSection {
    /// Returns the plan to store, and the check, which stays in this process.
    pub(crate) fn validate(self) -> Result<(RolloutPlan, Option<Program>), String> {
        let Self { stages, bake, check } = self;
        if !(1..=MAX_STAGES).contains(&stages.len()) {
            return Err(format!("a rollout has 1 to {MAX_STAGES} `stages`"));
        }
        for (position, stage) in stages.iter().enumerate() {
            stage.parse::<DatasetName>().map_err(|error| format!("in `stages`, {error}"))?;
            if stages[..position].contains(stage) {
                return Err(format!("`stages` has {stage:?} twice"));
            }
        }
        let check =
            check.map(|line| Program::new(line).ok_or("`check` names no program")).transpose()?;
        let bake_millis = bake.as_millis().try_into().unwrap_or(u64::MAX);
        Ok((
            RolloutPlan { stages, bake_millis, has_check: check.is_some(), config_file: None },
            check,
        ))
    }
}
