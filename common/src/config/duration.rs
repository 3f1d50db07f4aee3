//! Lengths of time as people write them.

use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error as _};

/// Reads a time such as `30s`, which timers can use without overflow or spinning.
pub fn parse(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(366 * 24 * 3600);
    let duration =
        humantime::parse_duration(text).ok().filter(|duration| allowed.contains(duration));
    duration.ok_or_else(|| format!("{text:?} is not a time from 1ms to a year, such as 30s or 5m"))
}

/// [`parse`] for `#[serde(deserialize_with)]`, on a `Duration` or an `Option` of one.
pub fn read<'de, D: Deserializer<'de>, T: From<Duration>>(deserializer: D) -> Result<T, D::Error> {
    parse(&String::deserialize(deserializer)?).map(T::from).map_err(D::Error::custom)
}
