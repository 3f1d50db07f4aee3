//! What the end-to-end tests and the `lab` program are made of.
//!
//! - [`harness`]: real servers and processes on loopback, and ways to break them.
//! - [`simulation`]: the real publisher and follower under random faults, in simulated time.
//! - [`soak`]: real processes under random faults, for a long time.
//! - [`writer`]: an application that writes to a table while that is migrated.
//! - [`bench`](mod@bench): snapsync beside the plain method.
#![expect(clippy::unwrap_used, reason = "here a panic is how a test or a measurement fails")]

pub mod bench;
pub mod harness;
pub mod simulation;
pub mod soak;
pub mod writer;
