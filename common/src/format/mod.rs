//! Every byte that is stored or sent. `docs/format.md` describes it for other languages.
//!
//! Bulk data travels in [`Segment`]s: the [`Page`]s of a [`snapshot`], or the changes of a
//! [`delta`]. What must be able to gain a field is JSON: [`Manifest`], [`Check`] and [`Report`].
//! Outside the store, a version travels as a [`archive`].

pub mod archive;
pub mod delta;
#[cfg(any(test, feature = "testing"))]
pub mod fuzz;
mod json;
mod manifest;
mod page;
mod report;
mod segment;
mod settings;
pub mod snapshot;
mod symbols;
mod training;

pub use json::Document;
pub use manifest::{CatalogEntry, ChangeCounts, Manifest, Reason, SegmentStats};
pub use page::{Entry, Page};
pub use report::{DatasetReport, Failure, Loading, Report};
pub use segment::{Segment, SegmentKind};
pub use settings::{Controls, Indexes, Mirror, Retention, Settings};
pub use symbols::{Coder, Symbols};
