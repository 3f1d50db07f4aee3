//! What the program prints: results on standard output; logs, progress and errors on standard error.

use std::{
    io::{
        IsTerminal, Write, {self},
    },
    process::ExitCode,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::{args::LogFormat, exit::Failure};

pub(crate) struct Output {
    json: bool,
    log_format: LogFormat,
}

impl Output {
    pub(crate) fn new(json: bool, log_format: LogFormat) -> Self {
        Self { json, log_format }
    }

    pub(crate) fn is_json(&self) -> bool {
        self.json
    }

    pub(crate) fn start_logging(&self) -> Result<(), Failure> {
        let chosen = std::env::var("SNAPSYNC_LOG").ok().filter(|level| !level.is_empty());
        let level = chosen.map_or(Ok(LevelFilter::INFO), |level| level.parse());
        let level = level
            .map_err(|_| Failure::input("SNAPSYNC_LOG must be off, error, warn, info or debug"))?;
        let levels = Targets::new().with_target("snapsync", level);
        let lines = fmt::layer().with_writer(io::stderr).with_target(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(levels).init();
        Ok(())
    }

    /// Prints a result: `value` with `--json`, or else `text`.
    pub(crate) fn result(
        &self,
        value: &impl Serialize,
        text: impl FnOnce() -> String,
    ) -> Result<(), Failure> {
        let line = if self.json {
            serde_json::to_string(value).map_err(Failure::service)?
        } else {
            text()
        };
        written(writeln!(io::stdout(), "{line}"))
    }

    /// A bar that counts bytes.
    pub(crate) fn progress(&self) -> ProgressBar {
        bar(ProgressBar::no_length(), "{spinner} {msg:<10} {wide_bar} {binary_bytes} {elapsed}")
    }

    /// A spinner for work whose end is not known. `count` is a template for its position.
    pub(crate) fn counter(&self, doing: &str, count: &str) -> ProgressBar {
        bar(ProgressBar::no_length(), &format!("{{spinner}} {doing} {count} {{elapsed}}"))
    }

    /// A bar that counts datasets.
    pub(crate) fn progress_of(&self, datasets: usize) -> ProgressBar {
        bar(
            ProgressBar::new(datasets as u64),
            "{spinner} {wide_bar} {pos}/{len} datasets {elapsed}",
        )
    }

    pub(crate) fn fail(&self, failure: &Failure) -> ExitCode {
        let line = match self.log_format {
            LogFormat::Text => format!("error: {}", failure.message),
            LogFormat::Json => {
                serde_json::json!({ "level": "ERROR", "message": failure.message }).to_string()
            }
        };
        let _nowhere_left_to_say_it = writeln!(io::stderr(), "{line}");
        ExitCode::from(failure.status as u8)
    }
}

/// Bars draw only at a terminal, and leave nothing behind.
fn bar(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

/// A reader that stops early, as `head` does, is no failure.
pub(crate) fn written(result: io::Result<()>) -> Result<(), Failure> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::service(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Lines up `rows` under `header`.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [header.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A time span in its two largest units.
pub(crate) fn span(seconds: u64) -> String {
    let text = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Users' text on one line, with nothing in it that a terminal would obey.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub(crate) fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
