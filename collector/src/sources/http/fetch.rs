//! Downloads one whole page, with redirects, conditional requests and retries.

use std::{
    io::Cursor,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use reqwest::{
    Client, Response, StatusCode,
    header::{
        DATE, ETAG, HeaderMap, HeaderName, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED,
        LOCATION, RETRY_AFTER,
    },
};
use snapsync_common::{
    Clock,
    net::http::{client_builder, describe_error},
    runtime::Backoff,
};
use tokio::time::sleep;
use url::Url;

use super::{HttpSource, ReadContext};

const MAX_ATTEMPTS: usize = 5;
const MAX_REDIRECTS: usize = 10;
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("snapsync/", env!("CARGO_PKG_VERSION"));

/// A successful response, with its whole body.
#[derive(Clone)]
pub(super) struct ResponsePage {
    /// The URL that it came from, after any redirects.
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

impl ResponsePage {
    pub(super) fn header(&self, name: &HeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn body_reader(&self) -> Cursor<Bytes> {
        Cursor::new(self.body.clone())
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
}

/// Why an attempt to download a page failed.
enum AttemptError {
    /// A later attempt may work. `retry_after` is how long the server asked us to wait.
    Temporary { cause: String, retry_after: Option<Duration> },
    /// Another attempt would fail in the same way.
    Permanent(String),
}

impl From<reqwest::Error> for AttemptError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() {
            Self::Permanent(describe_error(error))
        } else {
            Self::Temporary { cause: describe_error(error), retry_after: None }
        }
    }
}

/// Downloads the pages of one read of a source.
///
/// It follows redirects itself. reqwest would send all headers, except a few well-known ones, to
/// any host that a redirect names.
pub(super) struct PageRequester<'a> {
    source: &'a HttpSource,
    client: Client,
    context: &'a ReadContext,
}

impl<'a> PageRequester<'a> {
    pub(super) fn new(source: &'a HttpSource, context: &'a ReadContext) -> Result<Self, String> {
        let client = client_builder(source.ca.as_deref())?
            .connect_timeout(CONNECT_TIMEOUT)
            .user_agent(USER_AGENT)
            .build()
            .map_err(describe_error)?;
        Ok(Self { source, client, context })
    }

    /// Returns the page at `url`. It reuses the `cached` page if the server says it is unchanged.
    pub(super) async fn fetch(
        &self,
        url: &Url,
        cached: Option<&ResponsePage>,
    ) -> Result<ResponsePage, String> {
        let mut backoff = Backoff::up_to(MAX_BACKOFF);
        let mut attempts = 0;
        loop {
            attempts += 1;
            let (cause, retry_after) = match self.attempt(url.clone(), cached).await {
                Ok(page) => return Ok(page),
                Err(AttemptError::Permanent(cause)) => return Err(cause),
                Err(AttemptError::Temporary { cause, retry_after }) => (cause, retry_after),
            };
            if let Some(wait) = retry_after
                && wait >= self.context.timeout
            {
                let seconds = wait.as_secs();
                return Err(format!(
                    "{cause}, and asks to wait {seconds} s, which is past `timeout`"
                ));
            }
            if attempts == MAX_ATTEMPTS {
                return Err(cause);
            }
            sleep(backoff.next_wait().max(retry_after.unwrap_or_default())).await;
        }
    }

    /// Tries once to download the page, and follows its redirects.
    async fn attempt(
        &self,
        mut url: Url,
        cached: Option<&ResponsePage>,
    ) -> Result<ResponsePage, AttemptError> {
        for _ in 0..=MAX_REDIRECTS {
            let cached = cached.filter(|page| page.url == url);
            let response = self.send(&url, cached).await?;
            let status = response.status();
            let headers = response.headers().clone();

            if matches!(status, StatusCode::OK | StatusCode::NO_CONTENT) {
                let body = self.read_body(response).await?;
                return Ok(ResponsePage { url, headers, body });
            }
            if status == StatusCode::NOT_MODIFIED
                && let Some(cached) = cached
            {
                // The new headers matter: an unchanged last page may now link to a next page.
                let mut page = cached.clone();
                page.headers.extend(headers);
                return Ok(page);
            }
            match location(&url, &headers) {
                Some(target) if status.is_redirection() => url = target,
                _ => return Err(status_error(status, &headers)),
            }
        }
        Err(AttemptError::Permanent(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    /// Sends one request. Only the origin of the source's URL gets its credentials and headers.
    async fn send(&self, url: &Url, cached: Option<&ResponsePage>) -> reqwest::Result<Response> {
        let source_url = &self.source.url;
        let is_same_origin = url.origin() == source_url.origin();
        let username = if is_same_origin { source_url.username() } else { "" };
        let password = if is_same_origin { source_url.password() } else { None };

        // reqwest turns the credentials in a URL into an Authorization header. The setters fail
        // only for a URL that cannot have credentials.
        let mut url = url.clone();
        let _ = url.set_username(username);
        let _ = url.set_password(password);

        let mut request = self.client.get(url);
        if is_same_origin {
            request = request.headers(self.source.headers.clone());
        }
        if let Some((name, value)) = cached.and_then(ResponsePage::conditional_header) {
            request = request.header(name, value);
        }
        request.send().await
    }

    async fn read_body(&self, mut response: Response) -> Result<Bytes, AttemptError> {
        let limit = self.context.rules.limits.dataset;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            if (body.len() + chunk.len()) as u64 > limit.0 {
                let cause =
                    format!("the answer is larger than the limit of {limit} (`limits.dataset`)");
                return Err(AttemptError::Permanent(cause));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into_boxed_slice().into())
    }
}

/// Returns the URL in the `Location` header, which may be relative to `request_url`.
fn location(request_url: &Url, headers: &HeaderMap) -> Option<Url> {
    let text = String::from_utf8_lossy(headers.get(LOCATION)?.as_bytes());
    request_url.join(&text).ok()
}

/// Returns the error for a response that gives neither a page nor a redirect.
fn status_error(status: StatusCode, headers: &HeaderMap) -> AttemptError {
    let cause = format!("the server answered {status}");
    let is_temporary = status.is_server_error()
        || matches!(status, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS);
    if is_temporary {
        AttemptError::Temporary { cause, retry_after: retry_after(headers) }
    } else {
        AttemptError::Permanent(cause)
    }
}

/// Returns the wait that the `Retry-After` header asks for, in seconds or as a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(text).ok()?;
    let now = UNIX_EPOCH + Duration::from_millis(Clock::system().now().0);
    date.duration_since(now).ok()
}
