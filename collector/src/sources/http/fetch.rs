//! Getting one page whole: redirects, conditions and retries.

use std::{
    io::Cursor,
    time::{Duration, UNIX_EPOCH},
};

use bytes::Bytes;
use reqwest::{
    Certificate, Client, Response, StatusCode,
    header::{
        DATE, ETAG, HeaderMap, HeaderName, IF_MODIFIED_SINCE, IF_NONE_MATCH, LAST_MODIFIED,
        LOCATION, RETRY_AFTER,
    },
    redirect::Policy,
};
use snapsync_common::{
    Clock,
    net::http::{describe, init_tls},
    runtime::Backoff,
};
use tokio::time::sleep;
use url::Url;

use super::{HttpSource, Reading};

const ATTEMPTS: usize = 5;
const REDIRECTS: usize = 10;
const CONNECT: Duration = Duration::from_secs(10);

/// A whole answer.
#[derive(Clone)]
pub(super) struct Page {
    /// Where it came from, after any redirects.
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

impl Page {
    pub(super) fn header(&self, name: &HeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn reader(&self) -> Cursor<Bytes> {
        Cursor::new(self.body.clone())
    }

    /// The header that asks whether the page is still the same.
    pub(super) fn validator(&self) -> Option<(HeaderName, &str)> {
        // A date has whole seconds, so it would hide a second change within the one of the answer.
        let is_settled = |modified: &&str| self.header(&DATE).is_some_and(|date| date != *modified);
        let by_date =
            self.header(&LAST_MODIFIED).filter(is_settled).map(|at| (IF_MODIFIED_SINCE, at));
        self.header(&ETAG).map(|tag| (IF_NONE_MATCH, tag)).or(by_date)
    }
}

/// Why an attempt failed.
enum Setback {
    /// It may work later, perhaps after the time that the server asks for.
    Passing(String, Option<Duration>),
    Final(String),
}

impl From<reqwest::Error> for Setback {
    fn from(error: reqwest::Error) -> Self {
        if error.is_builder() {
            Self::Final(describe(error))
        } else {
            Self::Passing(describe(error), None)
        }
    }
}

pub(super) struct Fetcher<'a> {
    source: &'a HttpSource,
    client: Client,
    reading: &'a Reading,
}

impl<'a> Fetcher<'a> {
    pub(super) fn new(source: &'a HttpSource, reading: &'a Reading) -> Result<Self, String> {
        init_tls();
        // reqwest's own redirects would carry every header but a few well-known ones anywhere.
        let mut builder = Client::builder().redirect(Policy::none()).connect_timeout(CONNECT);
        builder = builder.user_agent(concat!("snapsync/", env!("CARGO_PKG_VERSION")));
        if let Some(path) = &source.ca {
            let pem =
                std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(&pem).map_err(describe)?);
        }
        Ok(Self { source, client: builder.build().map_err(describe)?, reading })
    }

    /// The page at `url`, which may turn out to be the `known` one.
    pub(super) async fn get(&self, url: &Url, known: Option<&Page>) -> Result<Page, String> {
        let (mut backoff, mut attempts) = (Backoff::up_to(Duration::from_secs(5)), 1..ATTEMPTS);
        loop {
            match self.attempt(url.clone(), known).await {
                Ok(page) => return Ok(page),
                Err(Setback::Passing(cause, Some(asked))) if asked >= self.reading.timeout => {
                    return Err(format!(
                        "{cause}, and asks to wait {} s, which is past `timeout`",
                        asked.as_secs()
                    ));
                }
                Err(Setback::Passing(_, asked)) if attempts.next().is_some() => {
                    sleep(backoff.next_wait().max(asked.unwrap_or_default())).await;
                }
                Err(Setback::Passing(cause, _) | Setback::Final(cause)) => return Err(cause),
            }
        }
    }

    async fn attempt(&self, mut url: Url, known: Option<&Page>) -> Result<Page, Setback> {
        for _ in 0..=REDIRECTS {
            let known = known.filter(|page| page.url == url);
            let response = self.send(&url, known).await?;
            let (status, headers) = (response.status(), response.headers().clone());
            let target = headers
                .get(LOCATION)
                .and_then(|to| url.join(&String::from_utf8_lossy(to.as_bytes())).ok());
            let cause = format!("the server answered {status}");
            match (status, known, target) {
                (StatusCode::OK | StatusCode::NO_CONTENT, ..) => {
                    return Ok(Page { url, headers, body: self.body(response).await? });
                }
                (StatusCode::NOT_MODIFIED, Some(known), _) => {
                    // An unchanged last page may have gained a link to a next one.
                    let mut page = known.clone();
                    page.headers.extend(headers);
                    return Ok(page);
                }
                (_, _, Some(target)) if status.is_redirection() => url = target,
                _ if status.is_server_error() || matches!(status.as_u16(), 408 | 429) => {
                    return Err(Setback::Passing(cause, retry_after(&headers)));
                }
                _ => return Err(Setback::Final(cause)),
            }
        }
        Err(Setback::Final(format!("it redirects more than {REDIRECTS} times")))
    }

    async fn send(&self, url: &Url, known: Option<&Page>) -> reqwest::Result<Response> {
        let (mut url, home) = (url.clone(), &self.source.url);
        let is_home = url.origin() == home.origin();
        // reqwest turns these two into an Authorization header.
        let _ = url.set_username(if is_home { home.username() } else { "" });
        let _ = url.set_password(home.password().filter(|_| is_home));
        let mut request = self.client.get(url);
        if is_home {
            request = request.headers(self.source.headers.clone());
        }
        if let Some((name, value)) = known.and_then(Page::validator) {
            request = request.header(name, value);
        }
        request.send().await
    }

    async fn body(&self, mut response: Response) -> Result<Bytes, Setback> {
        let (mut body, limit) = (Vec::new(), self.reading.rules.limits.dataset);
        while let Some(chunk) = response.chunk().await? {
            if (body.len() + chunk.len()) as u64 > limit.0 {
                let cause =
                    format!("the answer is larger than the limit of {limit} (`limits.dataset`)");
                return Err(Setback::Final(cause));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into_boxed_slice().into())
    }
}

/// `Retry-After` is a number of seconds, or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || {
        let now = UNIX_EPOCH + Duration::from_millis(Clock::system().now().0);
        httpdate::parse_http_date(text).ok()?.duration_since(now).ok()
    };
    text.parse().map(Duration::from_secs).ok().or_else(until_date)
}
