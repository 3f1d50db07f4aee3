//! Collects the samples, and prints them as a Markdown table or as JSON.

use std::{cell::RefCell, time::Duration};

use indicatif::ProgressBar;
use serde::Serialize;

const SPINNER_INTERVAL: Duration = Duration::from_millis(500);

/// The value of one sample.
#[derive(Clone, Copy, Debug)]
pub(super) enum Amount {
    Time(Duration),
    Bytes(u64),
    /// Any other number, and its unit.
    Count(f64, &'static str),
}

impl Amount {
    /// Returns the number to print, and its unit.
    fn value_and_unit(self) -> (f64, &'static str) {
        match self {
            Self::Time(time) => (time.as_secs_f64() * 1e3, "ms"),
            Self::Bytes(bytes) => (bytes as f64 / 1e6, "MB"),
            Self::Count(count, unit) => (count, unit),
        }
    }
}

/// The column that a sample goes into. In some rows, the baseline is another setup of snapsync.
#[derive(Clone, Copy, Debug)]
pub(super) enum Side {
    Baseline,
    Snapsync,
}

/// The samples so far. Rows are in the order of their first samples.
pub(super) struct Report {
    rows: RefCell<Vec<Row>>,
    progress: ProgressBar,
}

/// All samples of one measurement.
#[derive(Default, Serialize)]
struct Row {
    #[serde(rename = "measure")]
    label: String,
    unit: &'static str,
    baseline: Vec<f64>,
    snapsync: Vec<f64>,
}

impl Report {
    pub(super) fn new() -> Self {
        let progress = ProgressBar::new_spinner();
        progress.enable_steady_tick(SPINNER_INTERVAL);
        Self { rows: RefCell::default(), progress }
    }

    /// Adds one sample to each side of a row.
    pub(super) fn add_pair(&self, label: &str, baseline: Amount, snapsync: Amount) {
        self.add(label, Side::Baseline, baseline);
        self.add(label, Side::Snapsync, snapsync);
    }

    /// Adds a sample to the row with this label, and creates that row if necessary.
    pub(super) fn add(&self, label: &str, side: Side, amount: Amount) {
        self.progress.set_message(format!("{label} ({side:?})"));
        let mut rows = self.rows.borrow_mut();
        let row = match rows.iter().position(|row| row.label == label) {
            Some(index) => &mut rows[index],
            None => rows.push_mut(Row { label: label.into(), ..Row::default() }),
        };
        let (value, unit) = amount.value_and_unit();
        row.unit = unit;
        match side {
            Side::Baseline => row.baseline.push(value),
            Side::Snapsync => row.snapsync.push(value),
        }
    }

    pub(super) fn print(self, as_json: bool) {
        self.progress.finish_and_clear();
        let rows = self.rows.into_inner();
        if as_json {
            println!("{}", serde_json::to_string(&rows).unwrap());
            return;
        }
        println!("A measure that names two things has the first under Baseline.\n");
        println!("| Measure | Baseline | snapsync | Against the baseline |\n|---|---|---|---|");
        for Row { label, unit, baseline, snapsync } in rows {
            let baseline = Summary::of(baseline);
            let snapsync = Summary::of(snapsync);
            let ratio = format_ratio(snapsync.median / baseline.median);
            println!("| {label}, {unit} | {} | {} | {ratio} |", baseline.text, snapsync.text);
        }
    }
}

/// One cell of the table.
struct Summary {
    /// NaN if there are no samples.
    median: f64,
    /// The median, followed by the lowest and the highest sample if they differ.
    text: String,
}

impl Summary {
    fn of(mut samples: Vec<f64>) -> Self {
        if samples.is_empty() {
            return Self { median: f64::NAN, text: String::new() };
        }
        samples.sort_by(f64::total_cmp);
        let median = samples[samples.len() / 2];
        let lowest = format_number(samples[0]);
        let highest = format_number(samples[samples.len() - 1]);
        let mut text = format_number(median);
        if lowest != highest {
            text += &format!(" ({lowest}–{highest})");
        }
        Self { median, text }
    }
}

/// Describes the ratio of snapsync to the baseline. The text is empty if there is no baseline.
fn format_ratio(ratio: f64) -> String {
    if ratio == 0.0 {
        "none".into()
    } else if ratio < 0.5 {
        format!("{}× less", format_number(1.0 / ratio))
    } else if ratio.is_finite() {
        format!("{}× as much", format_number(ratio))
    } else {
        String::new()
    }
}

/// Formats `value` with about three significant digits.
fn format_number(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{value:.decimals$}")
}
