//! Reads a dataset from an HTTP API, which may split it into pages.
//!
//! - `fetch`: downloads one page.
//! - `paging`: finds the URL of the next page.

mod fetch;
mod paging;

use std::{
    collections::{HashMap, HashSet},
    fmt,
    path::{Path, PathBuf},
};

use reqwest::header::{CONTENT_TYPE, HeaderMap};
use snapsync_common::KeyHash;
use url::Url;

use self::fetch::{PageRequester, ResponsePage};
pub(super) use self::paging::{CursorPaging, NumberPaging, Paging};
use super::{CollectResult, context::ReadContext};
use crate::{CollectError, Format, FormatOptions, formats::CollectionBuilder};

const MAX_PAGES: usize = 100_000;

/// An HTTP API that returns a dataset.
#[derive(Clone, PartialEq)]
pub(super) struct HttpSource {
    pub(super) url: Url,
    /// Extra request headers. They are sent only to the origin of `url`.
    pub(super) headers: HeaderMap,
    pub(super) paging: Paging,
    /// A file of certificates to trust instead of the system's.
    pub(super) ca: Option<PathBuf>,
    pub(super) options: FormatOptions,
}

/// The pages of the last read for which the server can answer 304 Not Modified.
#[derive(Default)]
pub(super) struct ResponseCache {
    pages: HashMap<Url, ResponsePage>,
}

impl HttpSource {
    /// Returns the name for messages. It is only the URL's origin, because some APIs take a secret
    /// key in the path.
    pub(super) fn name(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    pub(super) async fn collect(
        &self,
        context: &ReadContext,
        cache: &mut ResponseCache,
    ) -> CollectResult {
        let fetcher = PageRequester::new(self, context)
            .map_err(|cause| CollectError::Source(format!("{}: {cause}", self.name())))?;
        let mut builder = context.collection_builder();
        let mut cacheable_pages = HashMap::new();
        let mut seen_urls = HashSet::new();
        let mut seen_bodies = HashSet::new();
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

            let page = fetcher.fetch(&url, cache.pages.get(&url)).await.map_err(page_error)?;
            let record_count;
            (builder, record_count) = self.parse_page(context, builder, &page, &page_name).await?;
            if record_count > 0 && !seen_bodies.insert(KeyHash::of(&page.body)) {
                return Err(page_error("the pages run in a loop: this one came before".into()));
            }

            let found = self.paging.next_url(&self.url, &page, page_number, record_count);
            next_url = found.map_err(page_error)?;
            // Some APIs end with an empty page that names itself as the next page.
            if record_count == 0 && next_url.as_ref() == Some(&url) {
                next_url = None;
            }
            if page.conditional_header().is_some() {
                cacheable_pages.insert(url, page);
            }
        }
        cache.pages = cacheable_pages;
        context.run_blocking(move || builder.finish()).await
    }

    /// Returns the name that messages use for a page.
    fn page_name(&self, page_number: usize) -> String {
        if page_number == 1 { self.name() } else { format!("{}, page {page_number}", self.name()) }
    }

    /// Adds the records of `page` to `builder`, which moves to another thread for this.
    ///
    /// Returns the builder, and the number of records in the page.
    async fn parse_page(
        &self,
        context: &ReadContext,
        mut builder: CollectionBuilder,
        page: &ResponsePage,
        page_name: &str,
    ) -> Result<(CollectionBuilder, usize), CollectError> {
        let body = context.monitor().wrap(page.body_reader());
        let format = self.format_of(page);
        let options = self.options.clone();
        let page_name = page_name.to_owned();
        let parse = move || {
            let record_count = builder.add_input(&page_name, body, format, &options)?;
            Ok((builder, record_count))
        };
        context.run_blocking(parse).await
    }

    /// Returns the format of a page.
    ///
    /// The settings decide first, then the URL's extension, then the media type. The default is
    /// JSON.
    fn format_of(&self, page: &ResponsePage) -> Format {
        let url_path = Path::new(self.url.path());
        if let Some(format) = self.options.format.or_else(|| Format::from_extension(url_path)) {
            return format;
        }
        let content_type = page.header(&CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
        let subtype = content_type.split([';', '/']).nth(1).unwrap_or_default();
        match subtype.trim() {
            "csv" | "tab-separated-values" => Format::Csv,
            "x-ndjson" | "ndjson" | "jsonl" | "x-jsonlines" => Format::Jsonl,
            _ => Format::Json,
        }
    }
}

impl fmt::Debug for HttpSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Http").field(&self.name()).finish_non_exhaustive()
    }
}

impl fmt::Debug for ResponseCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ResponseCache").field(&self.pages.len()).finish()
    }
}
