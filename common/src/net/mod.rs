//! What the HTTP clients and servers of all crates share.
//!
//! - [`http`]: builds clients, and keeps secrets out of error messages.
//! - [`metrics`]: Prometheus metrics.
//! - `token`: bearer tokens.

pub mod http;
pub mod metrics;
mod token;

pub use self::token::{InvalidToken, Token};
