//! The samples, and the table that is made of them.

use std::{cell::RefCell, time::Duration};

use indicatif::ProgressBar;
use serde::Serialize;

/// A measured amount.
#[derive(Clone, Copy, Debug)]
pub(super) enum Amount {
    Time(Duration),
    Bytes(u64),
    /// With its unit.
    Count(f64, &'static str),
}

/// Whose sample it is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Side {
    Baseline,
    Snapsync,
}

pub(super) struct Report {
    rows: RefCell<Vec<Row>>,
    progress: ProgressBar,
}

#[derive(Default, Serialize)]
struct Row {
    measure: String,
    unit: &'static str,
    baseline: Vec<f64>,
    snapsync: Vec<f64>,
}

impl Report {
    pub(super) fn new() -> Self {
        let progress = ProgressBar::new_spinner();
        progress.enable_steady_tick(Duration::from_millis(500));
        Self { rows: RefCell::default(), progress }
    }

    pub(super) fn pair(&self, measure: &str, baseline: Amount, snapsync: Amount) {
        self.add(measure, Side::Baseline, baseline);
        self.add(measure, Side::Snapsync, snapsync);
    }

    pub(super) fn add(&self, measure: &str, side: Side, amount: Amount) {
        self.progress.set_message(format!("{measure} ({side:?})"));
        let mut rows = self.rows.borrow_mut();
        let index = rows.iter().position(|row| row.measure == measure).unwrap_or_else(|| {
            rows.push(Row { measure: measure.into(), ..Row::default() });
            rows.len() - 1
        });
        let (row, value);
        row = &mut rows[index];
        (row.unit, value) = match amount {
            Amount::Time(time) => ("ms", time.as_secs_f64() * 1e3),
            Amount::Bytes(bytes) => ("MB", bytes as f64 / 1e6),
            Amount::Count(count, unit) => (unit, count),
        };
        match side {
            Side::Baseline => row.baseline.push(value),
            Side::Snapsync => row.snapsync.push(value),
        }
    }

    pub(super) fn print(self, json: bool) {
        self.progress.finish_and_clear();
        if json {
            return println!("{}", serde_json::to_string(&self.rows).unwrap());
        }
        println!("A measure that names two things has the first under Baseline.\n");
        println!("| Measure | Baseline | snapsync | Against the baseline |\n|---|---|---|---|");
        for Row { measure, unit, baseline, snapsync } in self.rows.take() {
            let ((theirs, baseline), (ours, snapsync)) = (summary(baseline), summary(snapsync));
            let ratio = match ours / theirs {
                ratio if ratio < 0.5 => format!("{}× less", short(1.0 / ratio)),
                ratio if ratio.is_finite() => format!("{}× as much", short(ratio)),
                _ => String::new(),
            };
            println!("| {measure}, {unit} | {baseline} | {snapsync} | {ratio} |");
        }
    }
}

/// The median, and a text that has the spread too.
fn summary(mut samples: Vec<f64>) -> (f64, String) {
    samples.sort_by(f64::total_cmp);
    let Some(&median) = samples.get(samples.len() / 2) else { return (f64::NAN, String::new()) };
    let [lowest, highest] = [samples[0], samples[samples.len() - 1]].map(short);
    let spread = if lowest == highest { String::new() } else { format!(" ({lowest}–{highest})") };
    (median, short(median) + &spread)
}

/// About three significant digits.
fn short(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize)
}
