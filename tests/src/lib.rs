//! What the end-to-end tests and the `lab` program are made of.
//!
//! - [`rig`]: real servers and processes on loopback, and ways to break them.
//! - [`bench`](mod@bench): snapsync beside the plain method.
#![expect(clippy::unwrap_used, reason = "here a panic is how a test or a measurement fails")]

pub mod bench;
pub mod rig;
