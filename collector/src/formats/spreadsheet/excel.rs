//! Reads the two formats of Excel with calamine.

use std::io::Cursor;

use calamine::{Data, ExcelDateTime, Reader, Sheet, Xls, XlsError, XlsOptions, Xlsx, XlsxError};
use jiff::{SignedDuration, civil::DateTime};

use super::{
    PASSWORD_MESSAGE, Workbook,
    cell::{Content, Row},
    damaged,
    records::SheetParser,
};
use crate::formats::error::ParseError;

const SECONDS_PER_DAY: f64 = 86_400.0;
/// The number that Excel gives to the day after the year 9999.
const END_OF_DATES: f64 = 2_958_466.0;
/// How many cells an xls file may span, if it has fewer bytes than that.
const MIN_XLS_CELL_LIMIT: usize = 2_000_000;

/// An xlsx file. Its cells are read one after the other.
pub(super) struct XlsxWorkbook<'a>(Xlsx<Cursor<&'a [u8]>>);

impl<'a> XlsxWorkbook<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self, ParseError> {
        Xlsx::new(Cursor::new(bytes)).map(Self).map_err(damaged)
    }
}

impl Workbook for XlsxWorkbook<'_> {
    fn sheets(&self) -> &[Sheet] {
        self.0.sheets_metadata()
    }

    fn read_sheet(&mut self, name: &str, parser: &mut SheetParser<'_>) -> Result<(), ParseError> {
        let mut cells = self.0.worksheet_cells_reader(name).map_err(damaged)?;
        let mut rows = RowAssembler::new(parser);
        while let Some(cell) = cells.next_cell_with_formula_metadata().map_err(damaged)? {
            let stored = content_of(&cell.value.into());
            let content = stored.or_else(|| cell.formula.map(|_| Content::uncalculated_formula()));
            rows.add_cell(cell.pos, content)?;
        }
        rows.finish()
    }
}

/// An xls file. calamine loads all its sheets, with every empty cell between the filled ones.
pub(super) struct XlsWorkbook<'a>(Xls<Cursor<&'a [u8]>>);

impl<'a> XlsWorkbook<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self, ParseError> {
        let mut options = XlsOptions::default();
        options.max_cells = bytes.len().max(MIN_XLS_CELL_LIMIT);
        // An xlsx file with a password is stored in the container of the older format.
        let is_locked_xlsx = || matches!(Xlsx::new(Cursor::new(bytes)), Err(XlsxError::Password));
        match Xls::new_with_options(Cursor::new(bytes), options) {
            Ok(workbook) => Ok(Self(workbook)),
            Err(XlsError::CellLimitExceeded { .. }) => {
                let cause = "a cell is far away from the others: remove it, or save as xlsx";
                Err(ParseError::WholeInput(cause.into()))
            }
            Err(error) if matches!(error, XlsError::Password) || is_locked_xlsx() => {
                Err(ParseError::WholeInput(PASSWORD_MESSAGE.into()))
            }
            Err(error) => Err(damaged(error)),
        }
    }
}

impl Workbook for XlsWorkbook<'_> {
    fn sheets(&self) -> &[Sheet] {
        self.0.sheets_metadata()
    }

    fn read_sheet(&mut self, name: &str, parser: &mut SheetParser<'_>) -> Result<(), ParseError> {
        let range = self.0.worksheet_range(name).map_err(damaged)?;
        let (top, left) = range.start().unwrap_or_default();
        let mut rows = RowAssembler::new(parser);
        for (row, column, data) in range.used_cells() {
            rows.add_cell((top + row as u32, left + column as u32), content_of(data))?;
        }
        rows.finish()
    }
}

/// Gathers cells into rows, and passes each finished row on.
struct RowAssembler<'a, 'p> {
    parser: &'a mut SheetParser<'p>,
    row: Row,
}

impl<'a, 'p> RowAssembler<'a, 'p> {
    fn new(parser: &'a mut SheetParser<'p>) -> Self {
        Self { parser, row: Row::at(0) }
    }

    fn add_cell(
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

    fn finish(self) -> Result<(), ParseError> {
        self.parser.add_row(self.row)
    }
}

/// Returns `None` for an empty cell.
fn content_of(data: &Data) -> Option<Content> {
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
