//! Runs an OpenSearch server, and sends requests to it.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::Path,
    process::Command,
};

use reqwest::{Client, Method};
use serde_json::Value;
use snapsync_common::net::http::init_tls;
use tempfile::TempDir;

use super::{
    NOBODY, Process, assert_listed_as_needing_conda, free_port, is_root, wait_until,
    world_readable_folder,
};

/// Where `scripts/install` puts OpenSearch and its JVM.
const INSTALL_DIR: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/servers/opensearch");
const JVM_OPTIONS: &str =
    "-Xms512m\n-Xmx512m\n-XX:+UseSerialGC\n-javaagent:agent/opensearch-agent.jar\n";

/// An OpenSearch server.
#[derive(Debug)]
pub struct OpenSearch {
    /// The running server.
    pub process: Process,
    /// The server's port on 127.0.0.1.
    pub port: u16,
    client: Client,
    _folder: TempDir,
}

impl OpenSearch {
    /// Starts a server, and waits until it is healthy.
    pub async fn start() -> Self {
        assert_listed_as_needing_conda();
        let folder = world_readable_folder();
        let port = free_port();
        let process = spawn_server(folder.path(), port);
        init_tls();
        let server = Self { process, port, client: Client::new(), _folder: folder };

        let health_url = format!("{}/_cluster/health?wait_for_status=yellow", server.url());
        wait_until("OpenSearch answers", async || {
            let response = server.client.get(&health_url).send().await;
            response.is_ok_and(|response| response.status() == 200)
        })
        .await;
        server
    }

    /// Returns the server's URL.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Sends a request such as `GET /goods/_count`, and returns the response's body.
    ///
    /// The request has no body if `body` is null.
    pub async fn request(&self, request_line: &str, body: Value) -> Value {
        let (method, path) = request_line.split_once(' ').unwrap();
        let method = Method::from_bytes(method.as_bytes()).unwrap();
        let mut request = self.client.request(method, self.url() + path);
        if !body.is_null() {
            request = request.json(&body);
        }
        request.send().await.unwrap().json().await.unwrap()
    }
}

fn spawn_server(folder: &Path, port: u16) -> Process {
    let install_dir = Path::new(INSTALL_DIR);
    let home = install_dir.join("libexec/opensearch");
    fs::write(folder.join("opensearch.yml"), server_config(folder, port)).unwrap();
    // A test ends before the JVM's optimising compiler pays off. The benchmark is a release build.
    let compiler = if cfg!(debug_assertions) { "-XX:TieredStopAtLevel=1\n" } else { "" };
    fs::write(folder.join("jvm.options"), format!("{JVM_OPTIONS}{compiler}")).unwrap();
    fs::copy(home.join("config/log4j2.properties"), folder.join("log4j2.properties")).unwrap();

    let mut command = Command::new(home.join("bin/opensearch"));
    command.env("OPENSEARCH_JAVA_HOME", install_dir.join("lib/jvm")).current_dir(folder);
    for name in ["OPENSEARCH_PATH_CONF", "OPENSEARCH_TMPDIR", "HOME"] {
        command.env(name, folder);
    }
    if is_root() {
        chown(folder, Some(NOBODY), None).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    Process::spawn(command)
}

fn server_config(folder: &Path, http_port: u16) -> String {
    let folder = folder.display();
    let transport_port = free_port();
    format!(
        "discovery.type: single-node\n\
         network.host: 127.0.0.1\n\
         http.port: {http_port}\n\
         transport.port: {transport_port}\n\
         path.data: {folder}/data\n\
         path.logs: {folder}/logs\n\
         cluster.routing.allocation.disk.threshold_enabled: false\n"
    )
}
