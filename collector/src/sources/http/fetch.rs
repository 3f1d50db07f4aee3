//! Requests one page, with redirects and conditional requests, and decides when to try again.

use std::time::{Duration, UNIX_EPOCH};

use reqwest::{
    Client, Response, StatusCode,
    header::{ACCEPT_ENCODING, HeaderMap, HeaderValue, LOCATION, RETRY_AFTER},
};
use snapsync_common::{
    Clock,
    net::http::{client_builder, describe_error},
    runtime::Backoff,
};
use tokio::time::sleep;
use url::Url;

use super::{
    HttpSource, ReadContext,
    response::{Body, CachedPage, ResponseHead},
};
use crate::CollectError;

const MAX_ATTEMPTS: usize = 5;
const MAX_REDIRECTS: usize = 10;
const MAX_BACKOFF: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const USER_AGENT: &str = concat!("snapsync/", env!("CARGO_PKG_VERSION"));

/// Why an attempt to read a page failed.
pub(super) enum AttemptError {
    /// A later attempt may work. `retry_after` is how long the server asked us to wait.
    Temporary { cause: String, retry_after: Option<Duration> },
    /// Another attempt would fail in the same way.
    Permanent(String),
    /// The page arrived, but its records were refused. The error already names the page.
    Refused(CollectError),
}

impl AttemptError {
    pub(super) fn temporary(cause: String) -> Self {
        Self::Temporary { cause, retry_after: None }
    }
}

impl From<reqwest::Error> for AttemptError {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() {
            Self::Permanent(describe_error(error))
        } else {
            Self::temporary(describe_error(error))
        }
    }
}

/// Counts the attempts to read one page, and waits between them.
pub(super) struct Retries<'a> {
    page_name: &'a str,
    timeout: Duration,
    backoff: Backoff,
    failed_attempts: usize,
}

impl<'a> Retries<'a> {
    pub(super) fn new(page_name: &'a str, timeout: Duration) -> Self {
        Self { page_name, timeout, backoff: Backoff::up_to(MAX_BACKOFF), failed_attempts: 0 }
    }

    /// Waits until the next attempt is due, or fails if `error` ends the attempts.
    pub(super) async fn wait_after(&mut self, error: AttemptError) -> Result<(), CollectError> {
        let page_name = self.page_name;
        let give_up = |cause| Err(CollectError::Source(format!("{page_name}: {cause}")));
        let (cause, retry_after) = match error {
            AttemptError::Temporary { cause, retry_after } => (cause, retry_after),
            AttemptError::Permanent(cause) => return give_up(cause),
            AttemptError::Refused(error) => return Err(error),
        };
        if let Some(wait) = retry_after
            && wait >= self.timeout
        {
            let seconds = wait.as_secs();
            return give_up(format!(
                "{cause}, and asks to wait {seconds} s, which is past `timeout`"
            ));
        }
        self.failed_attempts += 1;
        if self.failed_attempts == MAX_ATTEMPTS {
            return give_up(cause);
        }
        sleep(self.backoff.next_wait().max(retry_after.unwrap_or_default())).await;
        Ok(())
    }
}

/// Requests the pages of one read of a source.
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
        // reqwest would stop after the first member of a gzip stream, so `Body` unpacks it instead.
        let accept_gzip =
            HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("gzip"))]);
        let client = client_builder(source.ca.as_deref())?
            .no_gzip()
            .default_headers(accept_gzip)
            .connect_timeout(CONNECT_TIMEOUT)
            .user_agent(USER_AGENT)
            .build()
            .map_err(describe_error)?;
        Ok(Self { source, client, context })
    }

    /// Asks once for the page at `url`, and follows its redirects. It reuses the `cached` page if
    /// the server says that it is unchanged.
    pub(super) async fn request(
        &self,
        mut url: Url,
        cached: Option<&CachedPage>,
    ) -> Result<(ResponseHead, Body), AttemptError> {
        for _ in 0..=MAX_REDIRECTS {
            let cached = cached.filter(|page| page.head.url == url);
            let response = self.send(&url, cached).await?;
            let status = response.status();
            let headers = response.headers().clone();

            if matches!(status, StatusCode::OK | StatusCode::NO_CONTENT) {
                let head = ResponseHead { url, headers };
                let body = Body::download(&head, response, self.context);
                return Ok((head, body));
            }
            if status == StatusCode::NOT_MODIFIED
                && let Some(cached) = cached
            {
                return Ok(cached.reuse(headers, self.context));
            }
            match location(&url, &headers) {
                Some(target) if status.is_redirection() => url = target,
                _ => return Err(status_error(status, &headers)),
            }
        }
        Err(AttemptError::Permanent(format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    /// Sends one request. Only the origin of the source's URL gets its credentials and headers.
    async fn send(&self, url: &Url, cached: Option<&CachedPage>) -> reqwest::Result<Response> {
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
        if let Some((name, value)) = cached.and_then(|page| page.head.conditional_header()) {
            request = request.header(name, value);
        }
        request.send().await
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
