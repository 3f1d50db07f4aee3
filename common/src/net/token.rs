use std::{fmt, str::FromStr};

use serde::Deserialize;
use subtle::ConstantTimeEq;

/// A bearer token. It prints as a placeholder.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Token(String);

impl Token {
    /// Whether an `Authorization` header passes. With no tokens at all, anything does.
    ///
    /// The time that it takes tells nothing of a token but its length.
    #[doc(hidden)]
    pub fn authorize(tokens: &[Self], authorization: Option<&[u8]>) -> bool {
        let (scheme, offered) =
            authorization.and_then(|header| header.split_at_checked(7)).unwrap_or_default();
        let is_offered = |found, token: &Self| {
            found | bool::from(token.0.as_bytes().ct_eq(offered.trim_ascii()))
        };
        tokens.is_empty()
            || scheme.eq_ignore_ascii_case(b"Bearer ") && tokens.iter().fold(false, is_offered)
    }

    pub(crate) fn reveal(&self) -> &str {
        &self.0
    }
}

/// Why a text is no token. It never repeats the text.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a token is one or more printable ASCII characters, with no space or comma")]
#[non_exhaustive]
pub struct InvalidToken;

impl TryFrom<String> for Token {
    type Error = InvalidToken;

    fn try_from(text: String) -> Result<Self, InvalidToken> {
        text.parse()
    }
}

impl FromStr for Token {
    type Err = InvalidToken;

    fn from_str(text: &str) -> Result<Self, InvalidToken> {
        // A secret that is read from a file often ends in a line break.
        let text = text.trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',') {
            return Err(InvalidToken);
        }
        Ok(Self(text.into()))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(…)")
    }
}
