//! A successful response: its headers, its body as a stream, and the copy that the cache keeps.

use std::io::{self, BufRead, Cursor, Read};

use bytes::Bytes;
use bytesize::ByteSize;
use flate2::bufread::MultiGzDecoder;
use futures_util::{StreamExt, TryStreamExt};
use reqwest::{
    Response,
    header::{
        CONTENT_ENCODING, DATE, ETAG, HeaderMap, HeaderName, IF_MODIFIED_SINCE, IF_NONE_MATCH,
        LAST_MODIFIED,
    },
};
use snapsync_common::net::http::describe_error;
use tokio_util::io::{StreamReader, SyncIoBridge};
use url::Url;

use super::{ReadContext, fetch::AttemptError};
use crate::sources::context::ReadMonitor;

/// A successful response without its body.
#[derive(Clone)]
pub(super) struct ResponseHead {
    /// The URL that it came from, after any redirects.
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
}

impl ResponseHead {
    pub(super) fn header(&self, name: &HeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Returns the request header that asks the server whether this page has changed.
    pub(super) fn conditional_header(&self) -> Option<(HeaderName, &str)> {
        if let Some(etag) = self.header(&ETAG) {
            return Some((IF_NONE_MATCH, etag));
        }
        let modified_at = self.header(&LAST_MODIFIED)?;
        let sent_at = self.header(&DATE)?;
        // HTTP dates have whole seconds. If the page was sent in the second in which it changed, it
        // could change again in that second and keep its date.
        if modified_at == sent_at {
            return None;
        }
        Some((IF_MODIFIED_SINCE, modified_at))
    }

    fn is_gzip(&self) -> bool {
        let coding = self.header(&CONTENT_ENCODING).unwrap_or_default();
        coding.eq_ignore_ascii_case("gzip") || coding.eq_ignore_ascii_case("x-gzip")
    }
}

/// A page for which the server can answer 304 Not Modified.
pub(super) struct CachedPage {
    pub(super) head: ResponseHead,
    /// The body as it was sent, so it may be compressed.
    body: Bytes,
}

impl CachedPage {
    /// Returns this page again. `new_headers` are those of the 304 response.
    pub(super) fn reuse(
        &self,
        mut new_headers: HeaderMap,
        context: &ReadContext,
    ) -> (ResponseHead, Body) {
        // The new headers matter: an unchanged last page may now link to a next page. But only the
        // old ones say how the cached body is compressed.
        new_headers.remove(CONTENT_ENCODING);
        let mut head = self.head.clone();
        head.headers.extend(new_headers);
        let input = Box::new(Cursor::new(self.body.clone()));
        (head, Body::new(input, BodyCopy::Cached(self.body.clone()), context))
    }
}

/// A body as it is sent. Reading it blocks, so that a parser can refuse it before it ends.
pub(super) struct Body {
    input: Box<dyn Read + Send>,
    copy: BodyCopy,
    monitor: ReadMonitor,
    limit: ByteSize,
}

/// The copy of a body for the cache.
enum BodyCopy {
    NotNeeded,
    /// The bytes that have been read so far.
    Growing(Vec<u8>),
    Cached(Bytes),
}

impl Body {
    fn new(input: Box<dyn Read + Send>, copy: BodyCopy, context: &ReadContext) -> Self {
        Self { input, copy, monitor: context.monitor(), limit: context.rules.limits.dataset }
    }

    /// Returns the body of `response`, which is downloaded while it is read.
    pub(super) fn download(head: &ResponseHead, response: Response, context: &ReadContext) -> Self {
        let chunks = response
            .bytes_stream()
            .map_err(|error| io::Error::other(describe_error(error)))
            // This frees a thread that waits for a silent server. No one uses its result any more.
            .take_until(context.cancelled());
        let input = SyncIoBridge::new(StreamReader::new(Box::pin(chunks)));
        let copy = match head.conditional_header() {
            Some(_) => BodyCopy::Growing(Vec::new()),
            None => BodyCopy::NotNeeded,
        };
        Self::new(Box::new(input), copy, context)
    }

    /// Passes the unpacked body to `read`. If the download fails, that failure is the error.
    pub(super) fn read_with<T>(
        &mut self,
        head: &ResponseHead,
        read: impl FnOnce(&mut (dyn Read + Send)) -> Result<T, AttemptError>,
    ) -> Result<T, AttemptError> {
        let monitor = self.monitor.clone();
        let limit = self.limit;
        let mut sent = io::BufReader::new(self);
        let first_bytes =
            sent.fill_buf().map_err(|error| AttemptError::temporary(error.to_string()))?;
        // Some servers declare gzip even for an empty body, which is not valid gzip.
        let is_gzip = head.is_gzip() && !first_bytes.is_empty();
        let input: Box<dyn Read + Send> =
            if is_gzip { Box::new(MultiGzDecoder::new(sent)) } else { Box::new(sent) };

        let mut unpacked = UnpackedBody { input, is_gzip, size: 0, limit, failure: None };
        let result = read(&mut monitor.wrap(&mut unpacked));
        unpacked.failure.map_or(result, Err)
    }

    /// Returns the page to cache, if the server allows that. The body must have been read whole.
    pub(super) fn into_cached_page(self, head: ResponseHead) -> Option<CachedPage> {
        let body = match self.copy {
            BodyCopy::NotNeeded => return None,
            BodyCopy::Growing(bytes) => bytes.into_boxed_slice().into(),
            BodyCopy::Cached(bytes) => bytes,
        };
        Some(CachedPage { head, body })
    }
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.input.read(buffer)?;
        if let BodyCopy::Growing(bytes) = &mut self.copy {
            bytes.extend_from_slice(&buffer[..size]);
        }
        Ok(size)
    }
}

/// Limits the unpacked size of a body, and remembers why reading it failed.
struct UnpackedBody<'a> {
    input: Box<dyn Read + Send + 'a>,
    is_gzip: bool,
    size: u64,
    limit: ByteSize,
    failure: Option<AttemptError>,
}

impl Read for UnpackedBody<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let size = self.input.read(buffer).inspect_err(|error| {
            let prefix = if self.is_gzip { "the gzip body cannot be read: " } else { "" };
            self.failure = Some(AttemptError::temporary(format!("{prefix}{error}")));
        })?;
        self.size += size as u64;
        if self.size > self.limit.0 {
            let limit = self.limit;
            let cause =
                format!("the answer is larger than the limit of {limit} (`limits.dataset`)");
            self.failure = Some(AttemptError::Permanent(cause));
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(size)
    }
}
