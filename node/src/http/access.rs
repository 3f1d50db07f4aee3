//! What a request's token opens.

use axum::http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use snapsync_common::Token;

use super::ApiError;
use crate::{NodeConfig, Reader};

/// The rights of one request.
#[derive(Clone, Copy, Debug)]
pub(super) enum Access<'a> {
    Full,
    /// Only the reader's datasets, and nothing about the fleet.
    Reader {
        name: &'a str,
        reader: &'a Reader,
    },
}

impl<'a> Access<'a> {
    /// Returns the rights of the request with these `headers`, or `None` if it has no valid token.
    #[inline]
    pub(super) fn of(config: &'a NodeConfig, headers: &HeaderMap) -> Option<Self> {
        if !config.requires_token() {
            return Some(Self::Full);
        }
        let header = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let has_one_of = |tokens: &[Token]| !tokens.is_empty() && Token::authorize(tokens, header);
        if has_one_of(&config.tokens) {
            return Some(Self::Full);
        }
        let mut readers = config.readers.iter();
        let (name, reader) =
            readers.find(|(_, reader)| has_one_of(std::slice::from_ref(&reader.token)))?;
        Some(Self::Reader { name, reader })
    }

    pub(super) fn is_full(self) -> bool {
        matches!(self, Self::Full)
    }

    #[inline]
    pub(super) fn may_read(self, dataset: &str) -> bool {
        match self {
            Self::Full => true,
            Self::Reader { reader, .. } => reader.may_read(dataset),
        }
    }

    /// Fails unless the token opens `dataset`. The error does not tell whether that exists.
    pub(super) fn require_dataset(self, dataset: &str) -> Result<(), ApiError> {
        if self.may_read(dataset) {
            return Ok(());
        }
        Err(ApiError::forbidden("this token does not open that dataset"))
    }

    pub(super) fn require_full(self) -> Result<(), ApiError> {
        if self.is_full() {
            return Ok(());
        }
        Err(ApiError::forbidden("this is a reader's token, which opens only its own datasets"))
    }
}
