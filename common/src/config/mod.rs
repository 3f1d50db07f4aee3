//! Parsers for the kinds of value that several sections of the config file have.
//!
//! - [`duration`]: a length of time, such as `30s`.
//! - `list`: one string, or a list of strings.

pub mod duration;
mod list;

pub use self::list::one_or_many;
