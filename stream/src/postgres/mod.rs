//! Streams changes from PostgreSQL, and queries it as an origin.
//!
//! - `source` reads the write-ahead log (WAL) through logical replication, and `origin` reads rows.
//! - `publication` and `slot` manage the two objects that a stream needs in the database.
//! - `server_checks` and `table_checks` find problems, each with the statement that fixes it.
//! - `catalog` describes tables, and `types` turns their values into JSON.
//! - `log` reads positions in the WAL, and `visibility` waits until queries see a commit.
//! - `early_writers` waits for the transactions that began before a table was published.
//! - `database` runs statements.

mod catalog;
mod database;
mod early_writers;
mod log;
mod origin;
mod publication;
mod server_checks;
mod slot;
mod source;
mod table_checks;
mod types;
mod visibility;

pub(crate) use self::{origin::PostgresOrigin, source::build};
