//! Nodes that serve HTTPS, and the CA file with which a client trusts them.

use std::fs;

use serde_json::json;
use snapsync_tests::harness::{Certificates, Process, TestEnv, wait_until};

use super::{
    drivers::{Drivers, languages},
    records::start_env,
    status::{client_status, wait_for_status},
};

/// Starts a node that serves HTTPS, and returns its process and its URL.
async fn start_https_node(env: &TestEnv, certificates: &Certificates) -> (Process, String) {
    let Certificates { cert, key, .. } = certificates;
    let node = env.spawn(&format!("node --listen 127.0.0.1:0 --tls-cert {cert} --tls-key {key}"));
    let url = node.wait_for_url("listening on ").await;
    assert!(url.starts_with("https://"), "{url}");
    (node, url)
}

#[tokio::test]
async fn a_client_with_the_ca_file_follows_a_node_over_https_and_closes_cleanly() {
    let (env, first) = start_env().await;
    let certificates = Certificates::new().await;
    let (_node, url) = start_https_node(&env, &certificates).await;

    let mut drivers = Drivers::start(json!({ "nodes": [url], "ca": certificates.ca })).await;
    drivers.assert_serve(&first).await;
    let second = first.edit().with("a", "second").publish(&env).await;
    drivers.wait_for_switch(&first, &second).await;
    wait_for_status(&env, "current", &second, &[]).await;

    // A client says that it is leaving on a new connection, which needs the CA file too.
    drivers.close().await;
    for language in languages() {
        wait_until(&format!("status no longer lists {language}"), async || {
            client_status(&env, language.name()).await.is_none()
        })
        .await;
    }
}

#[tokio::test]
async fn a_client_trusts_a_node_only_if_its_ca_file_includes_the_nodes_authority() {
    let (env, first) = start_env().await;
    let certificates = Certificates::new().await;
    let other_certificates = Certificates::new().await;
    let (_node, url) = start_https_node(&env, &certificates).await;

    // This comes first, because a process's first handshake may be too slow for a short timeout.
    let pems = [&other_certificates.ca, &certificates.ca].map(|ca| fs::read_to_string(ca).unwrap());
    env.write("both.pem", pems.concat());
    let mut drivers = Drivers::start(json!({ "nodes": [url], "ca": env.path("both.pem") })).await;
    drivers.assert_serve(&first).await;
    drivers.close().await;

    for ca in [None, Some(&other_certificates.ca)] {
        let options = json!({ "nodes": [url], "ca": ca, "timeout_seconds": 3 });
        // Each language has its own words for an untrusted certificate.
        drivers.assert_open_fails(options, &[url.as_str(), "cert"]).await;
        drivers.close().await;
    }
}

#[tokio::test]
async fn a_ca_file_that_is_missing_or_has_no_certificate_is_an_error_that_names_it() {
    let (env, _) = start_env().await;
    let certificates = Certificates::new().await;
    let (_node, url) = start_https_node(&env, &certificates).await;
    env.write("empty.pem", "");
    env.write("text.pem", "This is not a certificate.\n");
    env.write("key.pem", fs::read(&certificates.key).unwrap());

    let mut drivers = Drivers::spawn().await;
    for (name, text) in [
        ("missing.pem", "cannot read the CA file"),
        ("empty.pem", "is not a PEM file of certificates"),
        ("text.pem", "is not a PEM file of certificates"),
        ("key.pem", "is not a PEM file of certificates"),
    ] {
        let options = json!({ "nodes": [url], "ca": env.path(name) });
        drivers.assert_open_fails(options, &[name, text]).await;
    }
}
