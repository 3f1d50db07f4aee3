//! Spells the times of spreadsheets and Parquet files as the SQL sources do.

use jiff::SignedDuration;

/// Formats a time of day or a duration, such as `09:30:00` or `-255:10:10.5`.
pub(super) fn format_time(time: SignedDuration) -> String {
    let sign = if time.is_negative() { "-" } else { "" };
    let total_seconds = time.as_secs().unsigned_abs();
    let hours = total_seconds / 3600;
    let minutes = total_seconds / 60 % 60;
    let seconds = total_seconds % 60;
    let nine_digits = format!(".{:09}", time.subsec_nanos().unsigned_abs());
    let fraction = nine_digits.trim_end_matches('0').trim_end_matches('.');
    format!("{sign}{hours:02}:{minutes:02}:{seconds:02}{fraction}")
}
