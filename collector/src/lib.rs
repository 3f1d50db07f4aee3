//! Collects datasets and publishes them. This crate does not know how nodes hold or serve data.
//!
//! A record's way through it:
//!
//! 1. `sources` open what the [`DatasetConfig`] names.
//! 2. `formats` turn the text into records, on all cores.
//! 3. A [`Collection`] holds them, checked and in hash order.
//! 4. `draft` compares them with the head.
//! 5. The [`Publisher`] writes the difference, commits it and sends notices.
//!
//! [`run`] does this on a schedule, and [`publish_once`] one time.

mod collection;
mod config;
mod draft;
mod error;
mod formats;
mod publisher;
mod schedule;
mod sources;

pub use collection::Collection;
pub use config::{CellType, DatasetConfig, KeyFields, Limits, Rules};
pub use error::{CollectError, PublishError};
pub use formats::{Delimiter, Encoding, Format, Syntax};
pub use publisher::{Context, Outcome, Published, Publisher, Tenure};
pub use schedule::{publish_once, run};
pub use sources::{FileSource, Source};
