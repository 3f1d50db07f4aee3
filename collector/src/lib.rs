//! Collects datasets and publishes them. This crate does not know how nodes hold or serve data.
//!
//! A record's way through it:
//!
//! 1. `sources` open what the [`DatasetConfig`] names.
//! 2. `formats` turn the text into records, on all cores, by the dataset's [`Rules`].
//! 3. A [`Collection`] holds them, checked and in hash order.
//! 4. The [`Guard`] may object, and `draft` compares them with the head.
//! 5. The [`Publisher`] writes the difference, commits it and sends notices.
//!
//! [`run`] does this on a schedule, and a [`Job`] one time.
//!
//! It is internal to snapsync, and may change in any release. The library to build on is `snapsync-node`.

mod collection;
mod config;
mod draft;
mod error;
mod formats;
mod guard;
mod indexes;
mod publisher;
mod rules;
mod schedule;
mod sources;

pub use collection::Collection;
pub use config::{DatasetConfig, KeepSection};
pub use error::{CollectError, PublishError};
pub use formats::{Delimiter, Encoding, Format, Syntax};
pub use guard::{Guard, Percent};
pub use publisher::{Context, Feed, Operation, Outcome, Policy, Published, Publisher, Tenure};
pub use rules::{CellType, KeyFields, Limits, Rules};
pub use schedule::{Board, Datasets, Job, Probed, Timetable, run, serve_probes};
pub use sources::{Reader, Source, sql};
