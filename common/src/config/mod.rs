//! Readers for the kinds of value that several sections of the config file have.

pub mod duration;
mod list;

pub use self::list::one_or_many;
