//! What the HTTP clients and servers of all crates share.

pub mod http;
pub mod metrics;
mod token;

pub use self::token::{InvalidToken, Token};
