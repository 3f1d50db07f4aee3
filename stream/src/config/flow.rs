//! The settings of a route that can change while it runs.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Deserializer, Serialize};
use snapsync_common::config::duration;

use crate::row::Row;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Flow {
    pub(crate) window: Option<Window>,
    pub(crate) priority: Priority,
    /// The backlog, in keys, past which routes of a lower priority wait.
    pub(crate) mark: usize,
    pub(crate) concurrency: usize,
    /// The most keys in one delivery.
    pub(crate) batch: usize,
    pub(crate) rate: Option<Rate>,
    /// A tenant whose changes come faster than this is hot.
    pub(crate) tenant_rate: Option<Rate>,
    /// Tenants that are always treated as hot.
    pub(crate) slow: BTreeSet<String>,
    pub(crate) gate: Gate,
}

/// Changes gather and merge until either limit is reached.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Window {
    #[serde(deserialize_with = "duration::read")]
    pub(crate) time: Duration,
    pub(crate) keys: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { time: Duration::from_secs(1), keys: 10_000 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Priority {
    Low,
    #[default]
    Normal,
    High,
}

/// So many in a second.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Rate(pub(crate) f64);

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let rate = text.split_once('/').and_then(|(count, unit)| {
            let period =
                duration::parse(unit.trim()).or(duration::parse(&format!("1{}", unit.trim())));
            Some(f64::from(count.trim().parse::<u32>().ok()?) / period.ok()?.as_secs_f64())
        });
        let rate = rate.filter(|rate| *rate >= 1e-4).map(Self);
        rate.ok_or(format!("{text:?} is no rate above zero, like \"5000/s\" or \"600/m\""))
    }
}

/// Which tenants are let through.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gate {
    /// If there are any, only these.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) allow: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) deny: BTreeSet<String>,
}

impl Gate {
    pub(crate) fn is_open(&self) -> bool {
        self.allow.is_empty() && self.deny.is_empty()
    }

    pub(crate) fn admits(&self, tenant: &str) -> bool {
        (self.allow.is_empty() || self.allow.contains(tenant)) && !self.deny.contains(tenant)
    }

    /// Whether `row` has the tenants' `column`, with a tenant that is not admitted.
    pub(crate) fn shuts_out(&self, row: &Row, column: Option<&str>) -> bool {
        column
            .and_then(|column| row.text(column).ok())
            .is_some_and(|tenant| !self.admits(&tenant.unwrap_or_default()))
    }

    /// The same for a document. A change to a table without that column has passed the gate unseen.
    pub(crate) fn shuts_out_document(&self, json: &str, column: Option<&str>) -> bool {
        !self.is_open() && Row::parse(json).is_ok_and(|row| self.shuts_out(&row, column))
    }

    /// The tenants that it admits and `before` did not; `None` if they cannot be listed.
    pub(crate) fn let_in_since(&self, before: &Self) -> Option<Vec<String>> {
        let named = self.allow.union(&before.deny);
        let new = named.filter(|tenant| self.admits(tenant) && !before.admits(tenant));
        (before.allow.is_empty() || !self.allow.is_empty()).then(|| new.cloned().collect())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantSection {
    pub(super) column: String,
    pub(super) rate: Option<Rate>,
    #[serde(default, deserialize_with = "tenants")]
    pub(super) allow: BTreeSet<String>,
    #[serde(default, deserialize_with = "tenants")]
    pub(super) deny: BTreeSet<String>,
    #[serde(default, deserialize_with = "tenants")]
    pub(super) slow: BTreeSet<String>,
}

fn tenants<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeSet<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "a tenant is a string or an integer")]
    enum Tenant {
        Text(String),
        Number(i64),
    }
    let text = |tenant| match tenant {
        Tenant::Text(text) => text,
        Tenant::Number(number) => number.to_string(),
    };
    Ok(Vec::deserialize(deserializer)?.into_iter().map(text).collect())
}
