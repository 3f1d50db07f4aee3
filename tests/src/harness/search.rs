use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::Path,
    process::Command,
};

use reqwest::Method;
use serde_json::Value;
use tempfile::TempDir;

use super::{NOBODY, Process, free_port, is_root, open_folder, until};

/// An OpenSearch server, from where `scripts/install` puts it.
#[derive(Debug)]
pub struct Search {
    /// The running server.
    pub process: Process,
    /// Its port on 127.0.0.1.
    pub port: u16,
    client: reqwest::Client,
    _folder: TempDir,
}

impl Search {
    /// Starts one.
    pub async fn start() -> Self {
        let prefix = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/servers/opensearch");
        let (home, folder, port) = (prefix.join("libexec/opensearch"), open_folder(), free_port());
        let own = folder.path().display();
        let settings = format!(
            "discovery.type: single-node\nnetwork.host: 127.0.0.1\nhttp.port: {port}\ntransport.port: {}\n\
             path.data: {own}/data\npath.logs: {own}/logs\ncluster.routing.allocation.disk.threshold_enabled: false\n",
            free_port()
        );
        fs::write(folder.path().join("opensearch.yml"), settings).unwrap();
        fs::write(
            folder.path().join("jvm.options"),
            "-Xms512m\n-Xmx512m\n-XX:+UseSerialGC\n-javaagent:agent/opensearch-agent.jar\n",
        )
        .unwrap();
        fs::copy(home.join("config/log4j2.properties"), folder.path().join("log4j2.properties"))
            .unwrap();
        let mut command = Command::new(home.join("bin/opensearch"));
        command.env("OPENSEARCH_JAVA_HOME", prefix.join("lib/jvm")).current_dir(&folder);
        command.envs(
            ["OPENSEARCH_PATH_CONF", "OPENSEARCH_TMPDIR", "HOME"].map(|name| (name, folder.path())),
        );
        if is_root() {
            chown(&folder, Some(NOBODY), None).unwrap();
            command.uid(NOBODY).gid(NOBODY);
        }
        snapsync_common::net::http::init_tls();
        let search = Self {
            process: Process::spawn(command),
            port,
            client: reqwest::Client::new(),
            _folder: folder,
        };
        let health = format!("{}/_cluster/health?wait_for_status=yellow", search.url());
        until("OpenSearch answers", async || {
            search.client.get(&health).send().await.is_ok_and(|answer| answer.status() == 200)
        })
        .await;
        search
    }

    /// Its address.
    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Sends a request such as `GET /goods/_count`, with `body` unless that is null.
    pub async fn ask(&self, request: &str, body: Value) -> Value {
        let (method, path) = request.split_once(' ').unwrap();
        let request =
            self.client.request(Method::from_bytes(method.as_bytes()).unwrap(), self.url() + path);
        let request = if body.is_null() { request } else { request.json(&body) };
        request.send().await.unwrap().json().await.unwrap()
    }
}
