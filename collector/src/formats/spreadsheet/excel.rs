//! Converts the cells that calamine reads from the two formats of Excel.

use calamine::{Data, ExcelDateTime};
use jiff::{SignedDuration, civil::DateTime};

use super::{
    cell::{Content, Row},
    damaged,
    records::SheetParser,
};
use crate::formats::error::ParseError;

const SECONDS_PER_DAY: f64 = 86_400.0;
/// The number that Excel gives to the day after the year 9999.
const END_OF_DATES: f64 = 2_958_466.0;

/// Gathers cells into rows, and passes each finished row on.
pub(super) struct RowAssembler<'a, 'p> {
    parser: &'a mut SheetParser<'p>,
    row: Row,
}

impl<'a, 'p> RowAssembler<'a, 'p> {
    pub(super) fn new(parser: &'a mut SheetParser<'p>) -> Self {
        Self { parser, row: Row::at(0) }
    }

    pub(super) fn add_cell(
        &mut self,
        (row_index, column): (u32, u32),
        content: Option<Content>,
    ) -> Result<(), ParseError> {
        let Some(content) = content else { return Ok(()) };
        let row = Row::at(row_index);
        if row.number < self.row.number {
            return Err(damaged("its rows are out of order"));
        }
        if row.number > self.row.number {
            self.parser.add_row(std::mem::replace(&mut self.row, row))?;
        }
        self.row.push(column, content, self.parser.limits())
    }

    pub(super) fn finish(self) -> Result<(), ParseError> {
        self.parser.add_row(self.row)
    }
}

/// Returns `None` for an empty cell.
pub(super) fn content_of(data: &Data) -> Option<Content> {
    Some(match data {
        Data::Empty => return None,
        Data::String(text) => Content::text(text),
        Data::Int(number) => Content::number(*number as f64),
        Data::Float(number) => Content::number(*number),
        Data::Bool(value) => Content::boolean(*value),
        Data::DateTimeIso(text) | Data::DurationIso(text) => Content::from_iso(text),
        Data::Error(error) => Content::error(&error.to_string()),
        Data::DateTime(serial) => date_or_time(serial).unwrap_or_else(|| {
            let number = serial.as_f64();
            Content::Fault(format!("is shown as a date, but {number} is no date in Excel"))
        }),
    })
}

/// Converts a number of days that has the format of a date or a time.
fn date_or_time(serial: &ExcelDateTime) -> Option<Content> {
    let days = serial.as_f64();
    if serial.is_duration() || (0.0..1.0).contains(&days) {
        return SignedDuration::try_from_secs_f64(days * SECONDS_PER_DAY).ok().map(Content::time);
    }
    // calamine would turn any other number into the first or the last day of the calendar.
    if !(1.0..END_OF_DATES).contains(&days) {
        return None;
    }
    let (year, month, day, hour, minute, second, millisecond) = serial.to_ymd_hms_milli();
    let nanosecond = i32::from(millisecond) * 1_000_000;
    let [month, day, hour, minute, second] =
        [month, day, hour, minute, second].map(u8::cast_signed);
    let date_time = DateTime::new(year as i16, month, day, hour, minute, second, nanosecond);
    date_time.ok().map(Content::date_time)
}
