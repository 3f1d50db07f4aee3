//! Runs the README and the tutorial as they are written, and follows the links of every page.
//!
//! A `sh` block must succeed. In a `console` block, each command must come to print the lines below
//! it, in which `…` stands for any text. Only the ports are changed, to free ones.

use std::{collections::BTreeSet, fs, path::Path};

use snapsync_tests::harness::{Language, Shell, free_port};
use tempfile::TempDir;
use tokio::time::{Duration, Instant, sleep};

use crate::support::LAB;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
const PORTS: [&str; 5] = ["6400", "8080", "8081", "8082", "8090"];
/// How long a command is repeated until it prints what the page shows.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_DELAY: Duration = Duration::from_millis(200);

/// A folder like a fresh clone, with a shell in which `snapsync` is installed.
struct Checkout {
    shell: Shell,
    folder: TempDir,
    free_ports: [String; PORTS.len()],
}

impl Checkout {
    async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let mut shell = Shell::start(folder.path());
        let free_ports = PORTS.map(|_| free_port().to_string());
        let setup = format!(
            "cp -r '{ROOT}/example' . && ln -s '{ROOT}/clients' . && mkdir bin
             printf '#!/bin/bash\\nexec -a snapsync {LAB} \"$@\"' > bin/snapsync && chmod +x bin/*
             unset \"${{!SNAPSYNC_@}}\"
             export PATH=$PWD/bin:$PATH no_proxy=127.0.0.1 PYTHONDONTWRITEBYTECODE=1"
        );
        assert_eq!(shell.run(&setup).await, (0, String::new()));
        Self { shell, folder, free_ports }
    }

    /// Returns the language and the text of each code block of a page, with free ports.
    fn code_blocks(&self, page: &str) -> Vec<(String, String)> {
        let mut text = fs::read_to_string(Path::new(ROOT).join(page)).unwrap();
        // A free port may contain the digits of another port, so all are replaced in two steps.
        for (index, port) in PORTS.iter().enumerate() {
            text = text.replace(port, &format!("<port {index}>"));
        }
        for (index, free_port) in self.free_ports.iter().enumerate() {
            text = text.replace(&format!("<port {index}>"), free_port);
        }
        let blocks = text.split("```").skip(1).step_by(2);
        let split =
            |block: &str| block.split_once('\n').map(|(kind, code)| (kind.into(), code.into()));
        blocks.filter_map(split).collect()
    }

    async fn run_successfully(&mut self, commands: &str) -> String {
        let (status, output) =
            self.shell.run(&format!("trap 'exit' ERR\n{commands}\ntrap - ERR")).await;
        assert_eq!(status, 0, "{commands}\n{output}");
        output
    }

    async fn run_console_block(&mut self, block: &str) {
        for step in format!("\n{block}").split("\n$ ").skip(1) {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            let deadline = Instant::now() + OUTPUT_TIMEOUT;
            loop {
                let (_, output) = self.shell.run(command).await;
                if fits_pattern(expected.trim(), &output) {
                    break;
                }
                assert!(Instant::now() < deadline, "$ {command}\n{output}\n--- is not\n{expected}");
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

fn fits_pattern(pattern: &str, output: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('…') else { return pattern == output };
    let Some(output) = output.strip_prefix(start) else { return false };
    let mut ends = (0..=output.len()).filter_map(|skipped| output.get(skipped..));
    ends.any(|end| fits_pattern(rest, end))
}

#[tokio::test]
async fn the_tutorial_runs_as_it_is_written() {
    let mut checkout = Checkout::new().await;
    let blocks = checkout.code_blocks("docs/tutorial.md");
    assert!(blocks.len() > 10);
    for (kind, code) in blocks {
        match kind.as_str() {
            "sh" => drop(checkout.run_successfully(&code).await),
            "console" => checkout.run_console_block(&code).await,
            // The page shows a part of one of the example's files.
            _ => {
                let file = if kind == "toml" { "snapsync.toml" } else { "shop.py" };
                let whole = fs::read_to_string(checkout.folder.path().join("tutorial").join(file));
                assert!(whole.unwrap().contains(&code), "{file} lacks {code}");
            }
        }
    }
    assert_eq!(checkout.run_successfully("wait; jobs -r").await, "");
}

#[tokio::test]
async fn the_readme_runs_as_it_is_written() {
    let mut checkout = Checkout::new().await;
    Language::Java.build().await;
    let mut server_port = checkout.free_ports[1].clone();
    for (kind, code) in checkout.code_blocks("README.md") {
        match kind.as_str() {
            "sh" => {
                // `scripts/test` is what runs this test.
                for line in code.lines().filter(|line| !line.starts_with("scripts/test")) {
                    start_server(&mut checkout, line, &server_port).await;
                    server_port = free_port().to_string();
                }
            }
            "console" => checkout.run_console_block(&code).await,
            "python" => {
                fs::write(checkout.folder.path().join("read.py"), code).unwrap();
                assert_eq!(
                    checkout.run_successfully("PYTHONPATH=clients/python python3 read.py").await,
                    "10"
                );
            }
            "java" => assert_eq!(run_java(&mut checkout, &code).await, "10"),
            "text" => {}
            _ => panic!("nothing runs a block of {kind}"),
        }
    }
}

/// Runs a `cargo run` line of the README in the background, and tries the request that it prints.
async fn start_server(checkout: &mut Checkout, line: &str, port: &str) {
    let arguments = line.strip_prefix("cargo run -- ").unwrap().split('#').next().unwrap();
    checkout
        .run_successfully(&format!(
            "snapsync {arguments} --listen 127.0.0.1:{port} &> {port}.log &"
        ))
        .await;
    checkout
        .run_console_block(&format!("$ grep curl {port}.log | sed 's/curl/curl -s/' | sh\n{{…}}"))
        .await;
}

/// Runs statements as the body of `main`, and returns what they print.
async fn run_java(checkout: &mut Checkout, statements: &str) -> String {
    let program = format!(
        "import snapsync.client.*;\n\
         class Read {{ public static void main(String[] args) throws Exception {{ {statements} }} }}"
    );
    fs::write(checkout.folder.path().join("Read.java"), program).unwrap();
    let jackson = ["core", "databind", "annotations"]
        .map(|part| format!("/usr/share/java/jackson-{part}.jar"));
    let client = format!("{ROOT}/target/clients/java/maven/snapsync-client.jar");
    checkout.run_successfully(&format!("java -cp '{client}:{}' Read.java", jackson.join(":"))).await
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_lists_every_page() {
    let root = Path::new(ROOT);
    let in_folder =
        |folder| fs::read_dir(root.join(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut pages: Vec<_> =
        in_folder("").chain(in_folder("docs")).chain(in_folder("clients")).collect();
    pages.extend(in_folder("clients").map(|client| client.join("README.md")));
    pages.retain(|path| {
        path.is_file() && path.extension().is_some_and(|extension| extension == "md")
    });

    let mut broken = Vec::new();
    let readme = fs::read_to_string(root.join("README.md")).unwrap();
    for page in &pages {
        for link in links(page).iter().filter(|link| !link.starts_with("http")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || anchors(&target).contains(anchor)) {
                broken.push(format!("{}: {link}", page.strip_prefix(root).unwrap().display()));
            }
        }
        let name = page.strip_prefix(root).unwrap().to_str().unwrap();
        assert!(!name.starts_with("docs/") || readme.contains(name), "the README lacks {name}");
    }
    assert_eq!(broken, Vec::<String>::new());
}

/// Returns a page's text without its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

fn links(page: &Path) -> Vec<String> {
    prose(page).split("](").skip(1).map(|rest| rest.split(')').next().unwrap().into()).collect()
}

/// Returns the anchors of a page's headings, as GitHub makes them.
fn anchors(page: &Path) -> BTreeSet<String> {
    let anchor = |heading: &str| {
        let mut anchor = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        anchor.retain(|character| character.is_alphanumeric() || "-_".contains(character));
        anchor
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}
