//! The flags that say how to read a file, which `publish` and `up` share.

use clap::Args;
use snapsync_collector::{BucketOptions, Delimiter, Encoding, Format, FormatOptions, KeyFields};

#[derive(Args)]
#[group(requires = "file", multiple = true)]
#[command(next_help_heading = "Reading a file")]
pub(crate) struct SourceArgs {
    /// The field that identifies a record; the values of several are joined with ":". A nested
    /// field is written as properties.code [default: the dataset's key]
    #[arg(long, value_name = "FIELD[,FIELD]")]
    pub(crate) key: Option<KeyFields>,

    /// The file's format [default: from its extension]
    #[arg(long, value_name = "csv|json|jsonl|xlsx|xls|ods|parquet", value_hint = clap::ValueHint::Other)]
    pub(crate) format: Option<Format>,

    /// The file's encoding, such as gbk [default: from its byte-order mark, or UTF-8]
    #[arg(long, value_name = "NAME")]
    pub(crate) encoding: Option<Encoding>,

    /// The character between CSV cells [default: the comma, semicolon, tab or vertical bar that the
    /// header uses]
    #[arg(long, value_name = "CHARACTER")]
    pub(crate) delimiter: Option<Delimiter>,

    /// Double quotes enclose CSV cells, even where the lines of a cell look like rows
    #[arg(long, conflicts_with = "no_quote")]
    pub(crate) quote: bool,

    /// Double quotes are ordinary text, as they are in many TSV files
    #[arg(long)]
    pub(crate) no_quote: bool,

    /// Drop this many lines from the top of a CSV file or a sheet
    #[arg(long, value_name = "N")]
    pub(crate) skip: Option<u32>,

    /// Where the array of records is in a JSON document, such as /data
    #[arg(long, value_name = "POINTER")]
    pub(crate) at: Option<String>,

    /// The names of the columns, if a CSV file or a sheet has no header
    #[arg(long, value_name = "NAME[,NAME]", value_delimiter = ',')]
    pub(crate) columns: Option<Vec<String>>,

    /// Drop the lines of a CSV file that start with this, such as '#'
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) comment: Option<String>,

    /// The JSON is one object, and each of its names becomes the --key field of a record
    #[arg(long)]
    pub(crate) keyed: bool,

    /// The sheet of a spreadsheet [default: the first visible one]
    #[arg(long, value_name = "NAME")]
    pub(crate) sheet: Option<String>,

    /// The file in a zip archive [default: its only data file]
    #[arg(long, value_name = "NAME")]
    pub(crate) member: Option<String>,

    /// The URL of a store that is compatible with S3 [default: AWS_ENDPOINT_URL, or Amazon's]
    #[arg(long, value_name = "URL")]
    pub(crate) endpoint: Option<String>,

    /// The region of an S3 bucket [default: AWS_REGION, or us-east-1]
    #[arg(long, value_name = "NAME")]
    pub(crate) region: Option<String>,
}

impl SourceArgs {
    pub(crate) fn format_options(&self) -> FormatOptions {
        FormatOptions {
            format: self.format,
            encoding: self.encoding,
            delimiter: self.delimiter,
            quote: (self.quote || self.no_quote).then_some(self.quote),
            skip: self.skip,
            at: self.at.clone(),
            columns: self.columns.clone(),
            comment: self.comment.clone(),
            keyed: self.keyed.then_some(true),
            sheet: self.sheet.clone(),
            member: self.member.clone(),
        }
    }

    pub(crate) fn bucket_options(&self) -> BucketOptions {
        BucketOptions { endpoint: self.endpoint.clone(), region: self.region.clone() }
    }
}
