//! Reads a dataset from an HTTP API, which may split it into pages.
//!
//! - `fetch`: requests one page, and decides when to try again.
//! - `response`: a response's headers, and its body as a stream.
//! - `pages`: turns each page into records.
//! - `envelope`: what a JSON page says besides its records, such as an error.
//! - `paging`: finds the URL of the next page.
//! - `link`: parses the `Link` header.

mod envelope;
mod fetch;
mod link;
mod pages;
mod paging;
mod response;

use std::{
    collections::{HashMap, HashSet},
    fmt,
    path::PathBuf,
};

use reqwest::header::{CONTENT_TYPE, HeaderMap};
use url::Url;

pub(super) use self::paging::{CursorPaging, NumberPaging, Paging};
use self::{
    fetch::{PageRequester, Retries},
    pages::{PageParser, ParsedPage},
    response::{CachedPage, ResponseHead},
};
use super::{CollectResult, context::ReadContext};
use crate::{CollectError, Format, FormatOptions};

/// Shorter values of headers and parameters are not treated as secrets. Hiding a value such as
/// `1` would make a message unreadable.
const MIN_SECRET_LENGTH: usize = 6;
const MAX_PAGES: usize = 100_000;

/// An HTTP API that returns a dataset.
#[derive(Clone, PartialEq)]
pub(super) struct HttpSource {
    pub(super) url: Url,
    /// Extra request headers. They are sent only to the origin of `url`.
    pub(super) headers: HeaderMap,
    pub(super) paging: Paging,
    /// Whether a page is accepted although its envelope seems to report a failure.
    pub(super) ignore_body_errors: bool,
    /// A file of certificates to trust instead of the system's.
    pub(super) ca: Option<PathBuf>,
    pub(super) options: FormatOptions,
}

/// What is kept from one read of the source to the next.
#[derive(Default)]
pub(super) struct HttpState {
    /// The pages of the last read for which the server can answer 304 Not Modified.
    cached_pages: HashMap<Url, CachedPage>,
    logged_warnings: HashSet<String>,
}

impl HttpSource {
    /// Returns a source that sends no headers of its own, and follows only `Link` headers.
    pub(super) fn new(url: Url, options: FormatOptions) -> Self {
        Self {
            url,
            headers: HeaderMap::new(),
            paging: Paging::LinkHeader,
            ignore_body_errors: false,
            ca: None,
            options,
        }
    }

    /// Returns the name for messages. It is only the URL's origin, because some APIs take a secret
    /// key in the path.
    pub(super) fn name(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    pub(super) async fn collect(
        &self,
        context: &ReadContext,
        state: &mut HttpState,
    ) -> CollectResult {
        let requester = PageRequester::new(self, context)
            .map_err(|cause| CollectError::Source(format!("{}: {cause}", self.name())))?;
        let mut parser = PageParser::new(self.clone(), context.collection_builder());
        let mut cacheable_pages = HashMap::new();
        let mut seen_urls = HashSet::new();
        let mut seen_digests = HashSet::new();
        let mut next_url = Some(self.paging.first_url(&self.url));

        while let Some(url) = next_url {
            let page_number = seen_urls.len() + 1;
            let page_name = self.page_name(page_number);
            let page_error = |cause: String| CollectError::Source(format!("{page_name}: {cause}"));
            let is_new_url = seen_urls.insert(url.clone());
            if !is_new_url || page_number > MAX_PAGES {
                let cause = format!("the pages run in a loop, or past the limit of {MAX_PAGES}");
                return Err(page_error(cause));
            }

            let cached = state.cached_pages.get(&url);
            let page;
            (parser, page) =
                read_page(context, &requester, parser, &url, cached, &page_name).await?;
            if page.record_count > 0 && !seen_digests.insert(page.digest) {
                return Err(page_error("the pages run in a loop: this one came before".into()));
            }
            if let Some(warning) = page.warning
                && state.logged_warnings.insert(warning.clone())
            {
                tracing::warn!("{page_name}: {warning}");
            }

            next_url = page.next_url;
            // Some APIs end with an empty page that names itself as the next page.
            if page.record_count == 0 && next_url.as_ref() == Some(&url) {
                next_url = None;
            }
            if let Some(copy) = page.copy_for_cache {
                cacheable_pages.insert(url, copy);
            }
        }
        state.cached_pages = cacheable_pages;
        context.run_blocking(move || parser.finish()).await
    }

    /// Returns the name that messages use for a page.
    fn page_name(&self, page_number: usize) -> String {
        if page_number == 1 { self.name() } else { format!("{}, page {page_number}", self.name()) }
    }

    /// Removes what may be a secret of this source from `text`, in which the API may repeat it.
    fn hide_secrets(&self, mut text: String) -> String {
        let header_values = self.headers.values().filter_map(|value| value.to_str().ok());
        let mut secrets: Vec<String> =
            header_values.flat_map(str::split_whitespace).map(String::from).collect();
        secrets.extend(self.url.query_pairs().map(|(_, value)| value.into_owned()));
        secrets.extend(self.url.password().map(String::from));
        // Some APIs take a key in the path. Unlike the other parts of a path, it has digits.
        let segments = self.url.path_segments().into_iter().flatten();
        let has_digit = |segment: &&str| segment.bytes().any(|byte| byte.is_ascii_digit());
        secrets.extend(segments.filter(has_digit).map(String::from));

        for secret in secrets.iter().filter(|secret| secret.len() >= MIN_SECRET_LENGTH) {
            text = text.replace(secret, "…");
        }
        text
    }

    /// Returns the format of a page for which neither `format`, nor the URL's extension, nor the
    /// first bytes tell one. The default is JSON.
    fn fallback_format(&self, head: &ResponseHead) -> Format {
        if let Some(format) = self.options.implied_format() {
            return format;
        }
        let content_type = head.header(&CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
        let subtype = content_type.split([';', '/']).nth(1).unwrap_or_default();
        match subtype.trim() {
            "csv" | "tab-separated-values" => Format::Csv,
            "x-ndjson" | "ndjson" | "jsonl" | "x-jsonlines" => Format::Jsonl,
            _ => Format::Json,
        }
    }
}

/// Adds the page at `url` to `parser`, and tries again after a temporary failure.
///
/// The parser moves to another thread for this, so it is returned together with the page.
async fn read_page(
    context: &ReadContext,
    requester: &PageRequester<'_>,
    mut parser: PageParser,
    url: &Url,
    cached: Option<&CachedPage>,
    page_name: &str,
) -> Result<(PageParser, ParsedPage), CollectError> {
    let mut retries = Retries::new(page_name, context.timeout);
    loop {
        let (head, body) = match requester.request(url.clone(), cached).await {
            Ok(response) => response,
            Err(error) => {
                retries.wait_after(error).await?;
                continue;
            }
        };
        let page_name = page_name.to_owned();
        let parse = move || {
            let result = parser.add_page(&page_name, head, body);
            (parser, result)
        };
        let result;
        (parser, result) = context.run_blocking(parse).await;
        match result {
            Ok(page) => return Ok((parser, page)),
            Err(error) => retries.wait_after(error).await?,
        }
    }
}

impl fmt::Debug for HttpSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Http").field(&self.name()).finish_non_exhaustive()
    }
}

impl fmt::Debug for HttpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HttpState").field(&self.cached_pages.len()).finish()
    }
}
