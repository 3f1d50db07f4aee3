//! Reads one sheet of a spreadsheet file. Each row under the header becomes a JSON object.
//!
//! - `xlsx`, `xls`, `ods`: the file formats.
//! - `excel`: converts the cells of the first two, which calamine reads.
//! - `cell`: cells and rows, in the form that all formats give them.
//! - `records`: finds the header, and turns the rows into records.

mod cell;
mod excel;
mod ods;
mod records;
mod xls;
mod xlsx;

use std::fmt::Display;

use calamine::{Sheet, SheetType, SheetVisible};

use self::{ods::OdsWorkbook, records::SheetParser, xls::XlsWorkbook, xlsx::XlsxWorkbook};
use super::{
    FormatOptions, archive::Archive, binary::Signature, error::ParseError, parser::InputParser,
};
use crate::{
    Limits,
    publish::collection::RecordBatch,
    quoting::{Quoted, quoted_list},
};

const PASSWORD_MESSAGE: &str = "the spreadsheet has a password: save a copy without one";

/// An open file in one of the formats.
trait Workbook {
    /// Returns all sheets, in the order of their tabs.
    fn sheets(&self) -> &[Sheet];

    /// Passes the rows of a sheet to `parser`, from the top.
    fn read_sheet(&mut self, name: &str, parser: &mut SheetParser<'_>) -> Result<(), ParseError>;
}

/// Parses the sheet that the settings name, or else the first visible one.
pub(super) fn read(
    parser: &InputParser<'_>,
    bytes: &[u8],
    options: &FormatOptions,
) -> Result<Vec<RecordBatch>, ParseError> {
    let mut workbook = open(bytes, parser.rules.limits)?;
    let worksheets: Vec<_> =
        workbook.sheets().iter().filter(|sheet| sheet.typ == SheetType::WorkSheet).collect();
    let name = choose_sheet(&worksheets, options.sheet.as_deref())?.name.clone();
    let advice = (options.sheet.is_none() && worksheets.len() > 1).then(|| {
        let names = quoted_list(worksheets.iter().map(|sheet| &sheet.name));
        format!("this is the sheet {}, and `sheet` can be any of [{names}]", Quoted(&name))
    });

    let mut sheet_parser = SheetParser::new(parser, options, advice);
    workbook.read_sheet(&name, &mut sheet_parser)?;
    sheet_parser.finish()
}

/// Opens a workbook. Its content decides the format, because people rename these files.
fn open(bytes: &[u8], limits: Limits) -> Result<Box<dyn Workbook + '_>, ParseError> {
    match Signature::of(bytes) {
        Some(Signature::OldOffice) => Ok(Box::new(XlsWorkbook::open(bytes)?)),
        Some(Signature::Zip) => {
            let mut archive = Archive::open(bytes)?;
            archive.check_xml_sizes(limits)?;
            if archive.is_open_document() {
                Ok(Box::new(OdsWorkbook::open(archive)?))
            } else if archive.has_member("xl/workbook.bin") {
                Err(ParseError::WholeInput("an xlsb file cannot be read: save it as xlsx".into()))
            } else {
                Ok(Box::new(XlsxWorkbook::open(bytes, archive)?))
            }
        }
        _ => {
            let cause = "this is not an xlsx, xls or ods file. If it is text, set `format` to csv. \
                         If it is HTML or XML, open it and save it as xlsx";
            Err(ParseError::WholeInput(cause.into()))
        }
    }
}

fn choose_sheet<'a>(sheets: &[&'a Sheet], wanted: Option<&str>) -> Result<&'a Sheet, ParseError> {
    let simplify = |name: &str| name.trim().to_lowercase();
    let find = |is_match: &dyn Fn(&Sheet) -> bool| sheets.iter().find(|sheet| is_match(sheet));
    let found = match wanted {
        Some(wanted) => find(&|sheet| sheet.name == wanted)
            .or_else(|| find(&|sheet| simplify(&sheet.name) == simplify(wanted))),
        None => find(&|sheet| sheet.visible == SheetVisible::Visible),
    };
    found.copied().ok_or_else(|| {
        let missing = wanted.map_or("that is visible".into(), |name| Quoted(name).to_string());
        let names = quoted_list(sheets.iter().map(|sheet| &sheet.name));
        ParseError::WholeInput(format!(
            "there is no sheet {missing}: set `sheet` to one of [{names}]"
        ))
    })
}

fn damaged(cause: impl Display) -> ParseError {
    ParseError::WholeInput(format!("this is no spreadsheet, or a damaged one: {cause}"))
}
