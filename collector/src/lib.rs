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

mod config;
mod error;
mod formats;
mod publish;
mod rules;
mod schedule;
mod sources;

pub use config::{DatasetConfig, KeepSection};
pub use error::{CollectError, PublishError};
pub use formats::{Delimiter, Encoding, Format, FormatOptions};
pub use publish::{
    IncrementalPublisher, LeaseGuard, Operation, Outcome, Policy, PublishContext, Published,
    Publisher,
    collection::Collection,
    guard::{Guard, Percent},
};
pub use rules::{CellType, KeyFields, Limits, RecordRules};
pub use schedule::{CollectorStatus, Datasets, Job, Schedule, run};
pub use sources::{Source, SourceReader, sql};
