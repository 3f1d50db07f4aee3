use std::{
    env, fs,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use mysql_async::prelude::Queryable;
use tempfile::TempDir;

use super::{Certificates, NOBODY, Process, Run, Signal, free_port, is_root, open_folder, until};

/// Which server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// MariaDB.
    Mariadb,
    /// MySQL 8.4. `MYSQLD` names the program, if it is not where `scripts/install` puts it.
    Mysql,
    /// PostgreSQL.
    Postgres,
}

/// A database server with an empty database, which also speaks TLS.
#[derive(Debug)]
pub struct Database {
    /// The running server.
    pub process: Process,
    /// Its port on 127.0.0.1.
    pub port: u16,
    /// What it proves itself with.
    pub certificates: Certificates,
    engine: Engine,
    settings: String,
    folder: TempDir,
}

impl Database {
    /// Starts a server, with `settings` as further arguments.
    pub async fn start(engine: Engine, settings: &str) -> Self {
        let (folder, port, certificates) = (open_folder(), free_port(), Certificates::new().await);
        let Certificates { ca, cert, key, .. } = &certificates;
        if is_root() {
            for path in [folder.path(), key.as_ref()] {
                chown(path, Some(NOBODY), None).unwrap();
            }
        }
        let data = folder.path().display();
        let common = format!(
            "--no-defaults --datadir={data}/data --tmpdir={data} --innodb-flush-log-at-trx-commit=0 --innodb-doublewrite=0"
        );
        let (setup, serve) = match engine {
            Engine::Postgres => (
                format!("-D {data}/data -U root -A trust -E UTF8 --no-locale --no-sync"),
                format!(
                    "-D {data}/data -h 127.0.0.1 -p {port} -k {data} -F -c ssl=on -c ssl_cert_file={cert} -c ssl_key_file={key}"
                ),
            ),
            _ => (
                format!(
                    "{common} {}",
                    if engine == Engine::Mysql {
                        "--initialize-insecure"
                    } else {
                        "--auth-root-authentication-method=normal --skip-test-db"
                    }
                ),
                format!(
                    "{common} --bind-address=127.0.0.1 --port={port} --socket={data}/socket --loose-mysqlx=0 \
                     --performance-schema=0 --ssl-ca={ca} --ssl-cert={cert} --ssl-key={key}"
                ),
            ),
        };
        Run::of(engine.command(engine.programs().0, &setup)).await.ok();
        let settings = format!("{serve} {settings}");
        let process = Process::spawn(engine.command(engine.programs().1, &settings));
        let database = Self { process, port, certificates, engine, settings, folder };
        database.answers("CREATE DATABASE shop").await;
        database
    }

    /// Starts MySQL or MariaDB with a binlog of rows, in which no commit is lost when it is killed.
    pub async fn with_binlog(engine: Engine, settings: &str) -> Self {
        let binlog = "--log-bin=binlog --binlog-format=ROW --sync-binlog=0 --innodb-flush-log-at-trx-commit=2";
        Self::start(engine, &format!("{binlog} --server-id={} {settings}", free_port())).await
    }

    /// Kills it and starts it again.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process =
            Process::spawn(self.engine.command(self.engine.programs().1, &self.settings));
        self.answers("SELECT 1").await;
    }

    /// The address of its database `shop`.
    pub fn url(&self) -> String {
        self.url_at(self.port)
    }

    /// The same by way of another port, such as a proxy's.
    pub fn url_at(&self, port: u16) -> String {
        let scheme = if self.engine == Engine::Postgres { "postgres" } else { "mysql" };
        format!("{scheme}://root@127.0.0.1:{port}/shop")
    }

    /// Runs statements, which must succeed.
    pub async fn run(&self, sql: &str) {
        self.run_at(&self.url(), sql).await.unwrap();
    }

    /// A connection to MySQL or MariaDB.
    pub async fn connect(&self) -> mysql_async::Result<mysql_async::Conn> {
        mysql_async::Conn::from_url(self.url() + "?prefer_socket=false").await
    }

    /// A folder that the server can write to.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    async fn answers(&self, sql: &str) {
        let other = if self.engine == Engine::Postgres { "/postgres" } else { "/mysql" };
        let url = self.url().replace("/shop", other);
        until("the database answers", async || self.run_at(&url, sql).await.is_ok()).await;
    }

    async fn run_at(&self, url: &str, sql: &str) -> Result<(), Box<dyn std::error::Error>> {
        if self.engine == Engine::Postgres {
            let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
            let (done, _) =
                tokio::join!(async move { client.batch_execute(sql).await }, connection);
            return Ok(done?);
        }
        let mut connection =
            mysql_async::Conn::from_url(format!("{url}?prefer_socket=false")).await?;
        connection.query_drop(sql).await?;
        Ok(connection.disconnect().await?)
    }
}

impl Drop for Database {
    /// A killed PostgreSQL would leave its shared memory behind.
    fn drop(&mut self) {
        if self.engine == Engine::Postgres {
            self.process.stop_with(Signal::QUIT);
        }
    }
}

impl Engine {
    /// The program that makes a data folder, and the server.
    fn programs(self) -> (PathBuf, PathBuf) {
        match self {
            Self::Mariadb => ("mariadb-install-db".into(), "/usr/sbin/mariadbd".into()),
            Self::Mysql => {
                let installed =
                    concat!(env!("CARGO_MANIFEST_DIR"), "/../target/servers/mysql/bin/mysqld");
                let program = PathBuf::from(env::var_os("MYSQLD").unwrap_or(installed.into()));
                (program.clone(), program)
            }
            Self::Postgres => {
                let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
                let bin =
                    versions.map(|version| version.path().join("bin")).max().unwrap_or_default();
                (bin.join("initdb"), bin.join("postgres"))
            }
        }
    }

    fn command(self, program: PathBuf, args: &str) -> Command {
        let mut command = Command::new(program);
        command.args(args.split_whitespace()).current_dir("/");
        match (is_root(), self) {
            (true, Self::Postgres) => command.uid(NOBODY).gid(NOBODY),
            (true, _) => command.arg("--user=root"),
            (false, _) => &mut command,
        };
        command
    }
}
