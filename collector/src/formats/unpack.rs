//! Unpacks an input that is compressed or in a zip archive, and finds the format of its content.
//!
//! The first bytes decide how an input is packed, and not its name. A file called `rates.csv.gz` is
//! therefore read correctly even if the HTTP client has already unpacked it.

use std::io::{self, ErrorKind, Read};

use flate2::read::MultiGzDecoder;

use super::{
    Format, FormatOptions, Sample,
    archive::Archive,
    binary::{Signature, read_whole},
    error::ParseError,
    options::is_packed_name,
};
use crate::{CollectError, Limits};

/// How many layers may be around the data. A gzip file in a zip archive has two.
const MAX_LAYERS: usize = 2;
/// No packed file is shorter than its signature, even if its content is empty.
const MIN_PACKED_SIZE: usize = 4;

/// An input of any type.
pub(crate) type AnyInput<'a> = &'a mut (dyn Read + Send);

/// Opens one input.
#[derive(Clone, Copy)]
pub(crate) struct Unpacker<'a> {
    input_name: &'a str,
    options: &'a FormatOptions,
    limits: Limits,
    /// How many layers have been removed so far.
    layers: usize,
}

impl<'a> Unpacker<'a> {
    /// Returns an unpacker whose messages refer to the input as `input_name`.
    pub(crate) fn new(input_name: &'a str, options: &'a FormatOptions, limits: Limits) -> Self {
        Self { input_name, options, limits, layers: 0 }
    }

    /// Passes the content of `input` to `read`. It also passes the format, if the settings, the
    /// `file_name` or the first bytes tell it.
    pub(crate) fn open<T>(
        self,
        input: AnyInput<'_>,
        file_name: &str,
        read: impl FnOnce(AnyInput<'_>, Option<Format>) -> Result<T, CollectError>,
    ) -> Result<T, CollectError> {
        let unreadable = |error| self.error(ParseError::Unreadable(error));
        let sample = Sample::read(&mut *input).map_err(unreadable)?;
        if self.layers == 0 && sample.bytes.len() < MIN_PACKED_SIZE && is_packed_name(file_name) {
            return Err(self.error(ParseError::WholeInput("the file is cut short".into())));
        }
        let mut input = sample.followed_by(input);
        let named_format = self.options.format_of(file_name);
        match sample.signature() {
            Some(Signature::Gzip) => {
                self.open_layer("gzip", &mut MultiGzDecoder::new(input), file_name, read)
            }
            Some(Signature::Zstd) => {
                let mut decoder = zstd::Decoder::new(input).map_err(unreadable)?;
                self.open_layer("zstd", &mut decoder, file_name, read)
            }
            Some(Signature::Zip) => self.open_zip(&mut input, file_name, read),
            Some(Signature::OldOffice) => {
                read(&mut input, named_format.or(Some(Format::Spreadsheet)))
            }
            Some(Signature::Parquet) => read(&mut input, named_format.or(Some(Format::Parquet))),
            None => read(&mut input, named_format),
        }
    }

    /// Opens the data file in a zip archive. A spreadsheet is a zip archive too, but stays whole.
    fn open_zip<T>(
        self,
        input: AnyInput<'_>,
        file_name: &str,
        read: impl FnOnce(AnyInput<'_>, Option<Format>) -> Result<T, CollectError>,
    ) -> Result<T, CollectError> {
        let refuse = |error| self.error(error);
        let bytes = read_whole(input, self.limits).map_err(refuse)?;
        let mut archive = Archive::open(&bytes).map_err(refuse)?;
        if archive.is_office_document() {
            let format = self.options.format_of(file_name).unwrap_or(Format::Spreadsheet);
            return read(&mut bytes.as_slice(), Some(format));
        }

        let member_name = archive.choose_member(self.options.member.as_deref()).map_err(refuse)?;
        let mut member = archive.member(&member_name).map_err(refuse)?;
        if member.size() > self.limits.dataset.0 {
            return Err(refuse(ParseError::WholeInput(unpacks_past_limit(self.limits))));
        }
        let has_extension = Format::from_file_name(&member_name).is_some();
        let inner_file_name = if has_extension { &member_name } else { file_name };
        self.open_layer("zip", &mut member, inner_file_name, read)
    }

    /// Opens what `decoder` unpacks, which may be packed again.
    fn open_layer<T>(
        self,
        method: &'static str,
        decoder: AnyInput<'_>,
        file_name: &str,
        read: impl FnOnce(AnyInput<'_>, Option<Format>) -> Result<T, CollectError>,
    ) -> Result<T, CollectError> {
        if self.layers == MAX_LAYERS {
            let cause = format!("this is packed in more than {MAX_LAYERS} layers: unpack it first");
            return Err(self.error(ParseError::WholeInput(cause)));
        }
        let mut content = UnpackedContent { decoder, method, size: 0, limits: self.limits };
        Self { layers: self.layers + 1, ..self }.open(&mut content, file_name, read)
    }

    fn error(self, error: ParseError) -> CollectError {
        error.with_input_name(self.input_name, "line")
    }
}

/// Limits the size of what a decoder unpacks, and explains the decoder's errors.
struct UnpackedContent<'a> {
    decoder: AnyInput<'a>,
    method: &'static str,
    size: u64,
    limits: Limits,
}

impl Read for UnpackedContent<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.decoder.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::Interrupted | ErrorKind::FileTooLarge => error,
            _ => {
                let cause = format!(
                    "the {} data cannot be unpacked, and may be damaged or cut short: {error}",
                    self.method
                );
                io::Error::new(ErrorKind::InvalidData, cause)
            }
        })?;
        self.size += size as u64;
        if self.size > self.limits.dataset.0 {
            return Err(io::Error::new(ErrorKind::FileTooLarge, unpacks_past_limit(self.limits)));
        }
        Ok(size)
    }
}

/// Returns the error message for a file whose unpacked size exceeds `limits.dataset`.
pub(super) fn unpacks_past_limit(limits: Limits) -> String {
    format!("it unpacks to more than the limit of {} (`limits.dataset`)", limits.dataset)
}
