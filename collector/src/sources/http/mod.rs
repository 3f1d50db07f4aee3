//! A dataset behind an HTTP API, on one page or many.

mod fetch;
mod paging;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    path::{Path, PathBuf},
};

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use snapsync_common::KeyHash;
use url::Url;

use self::fetch::{Fetcher, Page};
pub(super) use self::paging::{CursorPaging, NumberPaging, Paging};
use super::{Collected, reading::Reading};
use crate::{CollectError, Format, FormatOptions, error::Quoted};

const MAX_PAGES: usize = 100_000;

#[derive(Clone, PartialEq)]
pub(super) struct HttpSource {
    pub(super) url: Url,
    /// Sent to the origin of `url`, and nowhere else.
    pub(super) headers: HeaderMap,
    pub(super) paging: Paging,
    /// Certificates to trust instead of the system's.
    pub(super) ca: Option<PathBuf>,
    pub(super) syntax: FormatOptions,
}

/// The pages of the last read that the server can answer for with 304.
#[derive(Default)]
pub(super) struct PageCache(HashMap<Url, Page>);

impl HttpSource {
    /// The origin alone, because some APIs take their key in the path.
    pub(super) fn name(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    pub(super) async fn collect(&self, reading: &Reading, cache: &mut PageCache) -> Collected {
        let failed = |origin: &str, cause| CollectError::Source(format!("{origin}: {cause}"));
        let name = self.name();
        let fetcher = Fetcher::new(self, reading).map_err(|c| failed(&name, c))?;
        let (mut intake, mut kept) = (reading.intake(), HashMap::new());
        let (mut urls, mut bodies) = (HashSet::new(), HashSet::new());
        let mut next = Some(self.paging.first(&self.url));

        while let Some(url) = next {
            let number = urls.len() + 1;
            let origin = if number == 1 { name.clone() } else { format!("{name}, page {number}") };
            if !urls.insert(url.clone()) || number > MAX_PAGES {
                let cause = format!("the pages run in a loop, or past the limit of {MAX_PAGES}");
                return Err(failed(&origin, cause));
            }
            let page =
                fetcher.get(&url, cache.0.get(&url)).await.map_err(|c| failed(&origin, c))?;
            let (body, format) = (reading.watcher().watch(page.reader()), self.format(&page));
            let (syntax, shown) = (self.syntax.clone(), origin.clone());
            let read = move || intake.read(&shown, body, format, &syntax).map(|n| (intake, n));
            let records;
            (intake, records) = reading.blocking(read).await?;
            if records > 0 && !bodies.insert(KeyHash::of(&page.body)) {
                return Err(failed(
                    &origin,
                    "the pages run in a loop: this one came before".into(),
                ));
            }
            next = self
                .paging
                .next(&self.url, &page, number, records)
                .map_err(|c| failed(&origin, c))?;
            // Some APIs end with an empty page that points at itself.
            next.take_if(|next| records == 0 && *next == url);
            if page.validator().is_some() {
                kept.insert(url, page);
            }
        }
        cache.0 = kept;
        reading.blocking(move || intake.finish()).await
    }

    /// By the settings, the path's extension or the media type; or else JSON.
    fn format(&self, page: &Page) -> Format {
        let media = page.header(&CONTENT_TYPE).unwrap_or_default().to_ascii_lowercase();
        let by_media = match media.split([';', '/']).nth(1).unwrap_or_default().trim() {
            "csv" | "tab-separated-values" => Format::Csv,
            "x-ndjson" | "ndjson" | "jsonl" | "x-jsonlines" => Format::Jsonl,
            _ => Format::Json,
        };
        self.syntax.format.or_else(|| Format::of(Path::new(self.url.path()))).unwrap_or(by_media)
    }
}

/// Checks headers without repeating a value, which may be a secret.
pub(super) fn header_map(headers: BTreeMap<String, String>) -> Result<HeaderMap, String> {
    let header = |(name, value): (String, String)| {
        let invalid = || format!("the header {} has a character that no header may", Quoted(&name));
        let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        Ok((HeaderName::try_from(&name).map_err(|_| invalid())?, value))
    };
    headers.into_iter().map(header).collect()
}

impl fmt::Debug for HttpSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Http").field(&self.name()).finish_non_exhaustive()
    }
}

impl fmt::Debug for PageCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PageCache").field(&self.0.len()).finish()
    }
}
