//! The error of the parsers.

use std::io::ErrorKind;

use crate::CollectError;

/// A problem with an input. It does not include the input's name, which the caller adds later.
#[derive(Debug)]
pub(crate) enum ParseError {
    /// A problem on one line. Lines are counted from 1.
    AtLine(u32, String),
    /// A problem with the input as a whole.
    WholeInput(String),
    /// The input could not be read to its end.
    Unreadable(std::io::Error),
}

impl ParseError {
    /// Appends `advice`, if there is any, to the cause.
    pub(super) fn with_advice(mut self, advice: Option<&str>) -> Self {
        if let (Self::AtLine(_, cause) | Self::WholeInput(cause), Some(advice)) =
            (&mut self, advice)
        {
            *cause = format!("{cause}; {advice}");
        }
        self
    }

    /// Returns an error whose message starts with `input_name`. `unit` is the word for a position
    /// in the input, such as "line" or "row".
    pub(crate) fn with_input_name(self, input_name: &str, unit: &str) -> CollectError {
        match self {
            Self::AtLine(line, cause) => {
                CollectError::Input(format!("{input_name}, {unit} {line}: {cause}"))
            }
            Self::WholeInput(cause) => CollectError::Input(format!("{input_name}: {cause}")),
            Self::Unreadable(error) => match error.kind() {
                // These come from unpacking, so the input itself is at fault.
                ErrorKind::InvalidData | ErrorKind::FileTooLarge => {
                    CollectError::Input(format!("{input_name}: {error}"))
                }
                _ => CollectError::Source(format!("{input_name}: {error}")),
            },
        }
    }
}
