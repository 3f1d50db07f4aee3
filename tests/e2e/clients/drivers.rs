//! Sends each command to the drivers of all languages, and checks each answer.

use std::{env, time::Duration};

use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use snapsync_tests::harness::{ClientDriver, Language, Signal};
use tokio::time::{Instant, sleep};

use super::records::{Records, Version};

/// How long a client may take to reach a state. It is long, because the machine may be busy.
const STATE_TIMEOUT: Duration = Duration::from_secs(90);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns the languages that `SNAPSYNC_CLIENTS` lists, or else all of them.
pub(super) fn languages() -> Vec<Language> {
    let Ok(names) = env::var("SNAPSYNC_CLIENTS") else { return Language::ALL.into() };
    let find = |name| Language::ALL.into_iter().find(|language| language.name() == name);
    names.split(',').map(|name| find(name).expect("SNAPSYNC_CLIENTS lists languages")).collect()
}

/// A driver's answer to the command `state`.
#[derive(Debug, Deserialize)]
pub(super) struct State {
    pub(super) version: u64,
    pub(super) deleted: bool,
    pub(super) age_seconds: f64,
    pub(super) error: Option<String>,
    pub(super) size: usize,
    pub(super) records: Records,
    /// How often the decoder has been called.
    pub(super) decoded: usize,
    /// What the listener has been told so far.
    pub(super) changes: Vec<Change>,
}

/// One call of a listener.
#[derive(Debug, Deserialize, PartialEq)]
pub(super) struct Change {
    old: u64,
    new: u64,
    keys: Vec<String>,
}

impl Change {
    /// Returns the change that must be reported for a switch from `old` to `new`.
    pub(super) fn between(old: &Version, new: &Version) -> Self {
        let mut all_records = old.records.0.clone();
        all_records.extend(new.records.0.clone());
        let differs = |key: &String| old.records.0.get(key) != new.records.0.get(key);
        let keys = all_records.into_keys().filter(differs).collect();
        Self { old: old.number, new: new.number, keys }
    }
}

/// One running driver for each language. Each client has the name of its language.
pub(super) struct Drivers(pub(super) Vec<ClientDriver>);

impl Drivers {
    pub(super) async fn spawn() -> Self {
        Self(join_all(languages().into_iter().map(ClientDriver::spawn)).await)
    }

    /// Starts the drivers, and opens the dataset `items` with the given options.
    pub(super) async fn start(options: Value) -> Self {
        let mut drivers = Self::spawn().await;
        drivers.open(|_| options.clone()).await;
        drivers
    }

    /// Opens the dataset with each language's options, which must succeed.
    pub(super) async fn open(&mut self, options: impl Fn(Language) -> Value) {
        for (language, answer) in
            self.ask(|language| open_command(language, options(language))).await
        {
            assert_eq!(answer, json!({ "ok": true }), "{language}");
        }
    }

    /// Asserts that opening the dataset fails with a message that has all of `texts`.
    pub(super) async fn assert_open_fails(
        &mut self,
        options: Value,
        texts: &[&str],
    ) -> Vec<String> {
        let mut messages = Vec::new();
        for (language, answer) in self.ask(|language| open_command(language, options.clone())).await
        {
            let message = answer["error"].as_str();
            let is_expected = |message: &&str| texts.iter().all(|text| message.contains(text));
            let Some(message) = message.filter(is_expected) else {
                panic!("{language}: {options} must fail with {texts:?}, but got {answer}")
            };
            messages.push(format!("{language}: {message}"));
        }
        messages
    }

    /// Sends `command` to every driver, and asserts that each gives the `expected` answer.
    pub(super) async fn assert_answer(&mut self, command: Value, expected: Value) {
        for (language, answer) in self.ask(|_| command.clone()).await {
            assert_eq!(answer, expected, "{language}: {command}");
        }
    }

    /// Closes the clients, which must leave no thread, timer or socket behind.
    pub(super) async fn close(&mut self) {
        self.assert_answer(json!({ "op": "close" }), json!({ "leftovers": [] })).await;
    }

    pub(super) fn signal(&self, signal: Signal) {
        self.0.iter().for_each(|driver| driver.signal(signal));
    }

    /// Returns the present state of each client.
    pub(super) async fn states(&mut self) -> Vec<(Language, State)> {
        self.wait_until("it answers", |_| true).await
    }

    /// Waits until each client's state meets `condition`, and returns those states.
    pub(super) async fn wait_until(
        &mut self,
        what: &str,
        condition: impl Fn(&State) -> bool,
    ) -> Vec<(Language, State)> {
        let deadline = Instant::now() + STATE_TIMEOUT;
        let wait = async |driver: &mut ClientDriver| loop {
            let language = driver.language;
            let state = read_state(driver).await;
            if condition(&state) {
                return (language, state);
            }
            assert!(
                Instant::now() < deadline,
                "{language}: gave up waiting until {what}: {state:?}"
            );
            sleep(POLL_INTERVAL).await;
        };
        join_all(self.0.iter_mut().map(wait)).await
    }

    /// Asserts that each client serves exactly `version` now.
    pub(super) async fn assert_serve(&mut self, version: &Version) -> Vec<(Language, State)> {
        let states = self.states().await;
        for (language, state) in &states {
            assert_eq!(state.version, version.number, "{language}");
            assert_eq!(state.records, version.records, "{language}");
        }
        states
    }

    /// Waits until each client has switched from `old` straight to `new`, and has reported that.
    pub(super) async fn wait_for_switch(
        &mut self,
        old: &Version,
        new: &Version,
    ) -> Vec<(Language, State)> {
        let is_reported =
            |state: &State| state.changes.last().is_some_and(|it| it.new == new.number);
        self.wait_until(&format!("it reports version {}", new.number), is_reported).await;
        let states = self.assert_serve(new).await;
        for (language, state) in &states {
            assert_eq!(state.changes.last(), Some(&Change::between(old, new)), "{language}");
        }
        states
    }

    /// Sends each driver its command, all at the same time, and returns the answers.
    async fn ask(&mut self, command: impl Fn(Language) -> Value) -> Vec<(Language, Value)> {
        let ask = async |driver: &mut ClientDriver| {
            (driver.language, driver.request(&command(driver.language)).await)
        };
        join_all(self.0.iter_mut().map(ask)).await
    }
}

/// Returns the command `open`, with defaults for the options that `options` lacks.
fn open_command(language: Language, options: Value) -> Value {
    let mut command = json!({
        "op": "open",
        "name": language.name(),
        "token": null,
        "cache_dir": null,
        "wait_seconds": 25,
        "dataset": "items",
        // This is longer than the harness waits, so a refusal that is not reported at once fails.
        "timeout_seconds": 600,
    });
    for (name, value) in options.as_object().unwrap() {
        command[name] = value.clone();
    }
    command
}

async fn read_state(driver: &mut ClientDriver) -> State {
    let language = driver.language;
    let answer = driver.request(&json!({ "op": "state" })).await;
    let mut state = State::deserialize(&answer)
        .unwrap_or_else(|error| panic!("{language}: {error} in the state {answer}"));
    assert_eq!(state.size, state.records.0.len(), "{language}");
    for change in &mut state.changes {
        change.keys.sort();
    }
    state
}
