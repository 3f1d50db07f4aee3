//! Runs PgBouncer in front of a PostgreSQL server.

use std::{fs, process::Command};

use tempfile::TempDir;

use super::{Database, Process, free_port, is_root, world_readable_folder};

/// A pooler in transaction mode. All of its clients share one connection to the server.
#[derive(Debug)]
pub struct PgBouncer {
    /// The pooler's port on 127.0.0.1.
    pub port: u16,
    _process: Process,
    _folder: TempDir,
}

impl PgBouncer {
    /// Starts a pooler for the database `shop` of `database`.
    pub async fn start(database: &Database) -> Self {
        let folder = world_readable_folder();
        let port = free_port();
        let server_port = database.port;
        let config = format!(
            "[databases]\nshop = host=127.0.0.1 port={server_port} user=root\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        );
        let config_path = folder.path().join("pgbouncer.ini");
        fs::write(&config_path, config).unwrap();

        let mut command = Command::new("/usr/sbin/pgbouncer");
        if is_root() {
            command.arg("--user=nobody");
        }
        command.arg(config_path);
        let process = Process::spawn(command);
        process.wait_for_log("process up").await;
        Self { port, _process: process, _folder: folder }
    }
}
