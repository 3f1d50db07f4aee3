//! Bearer tokens, and the check of an `Authorization` header against them.

use std::{fmt, str::FromStr};

use serde::Deserialize;
use subtle::ConstantTimeEq;

const BEARER_PREFIX: &[u8] = b"Bearer ";

/// A bearer token. Its `Debug` output does not show the secret.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Token(String);

impl Token {
    /// Returns whether an `Authorization` header has one of `tokens`. If `tokens` is empty, every
    /// request is allowed.
    ///
    /// The time that the check takes reveals nothing about a token except its length.
    #[doc(hidden)]
    pub fn authorize(tokens: &[Self], authorization: Option<&[u8]>) -> bool {
        if tokens.is_empty() {
            return true;
        }
        let header = authorization.unwrap_or_default();
        let Some((scheme, credentials)) = header.split_at_checked(BEARER_PREFIX.len()) else {
            return false;
        };
        if !scheme.eq_ignore_ascii_case(BEARER_PREFIX) {
            return false;
        }
        // The loop does not stop at a match, so that timing does not show which token matched.
        let mut matched = false;
        for token in tokens {
            matched |= bool::from(token.0.as_bytes().ct_eq(credentials.trim_ascii()));
        }
        matched
    }

    /// Returns the secret itself, for sending it in a request.
    pub(crate) fn reveal(&self) -> &str {
        &self.0
    }
}

/// The error for a text that is not a valid token. It never repeats the text.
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
