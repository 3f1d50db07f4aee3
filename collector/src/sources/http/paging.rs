//! Finds the URL of the next page. This file does no I/O.

use reqwest::header::LINK;
use serde::Deserialize;
use serde_json::value::RawValue;
use url::Url;

use super::{link::next_link, response::ResponseHead};
use crate::{formats::resolve_pointer, quoting::Quoted};

/// How an API leads from one page to the next.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::sources) enum Paging {
    /// A `Link` header with `rel="next"`. This is the default, because otherwise such an API would
    /// seem to have only one page.
    LinkHeader,
    /// The page contains the next page's URL, at this JSON Pointer.
    NextUrl(String),
    Cursor(CursorPaging),
    Number(NumberPaging),
}

/// Paging by a value in each page, which the next request sends back as a query parameter.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { at = \"/next\", param = \"cursor\" }")]
pub(in crate::sources) struct CursorPaging {
    /// The JSON Pointer to the value.
    at: String,
    param: String,
}

/// Paging by a query parameter that counts up until a page is empty.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { param = \"page\", start = 1 }")]
pub(in crate::sources) struct NumberPaging {
    param: String,
    start: Option<u32>,
    step: Option<u32>,
}

impl Paging {
    /// Returns `self`, or an error if it has an invalid JSON Pointer.
    pub(in crate::sources) fn validated(self) -> Result<Self, &'static str> {
        if self.pointer().is_some_and(|pointer| !pointer.starts_with('/')) {
            return Err("a JSON Pointer starts with /");
        }
        Ok(self)
    }

    /// Returns the JSON Pointer at which a page names the next one, if the body does that.
    pub(super) fn pointer(&self) -> Option<&str> {
        match self {
            Self::NextUrl(pointer) | Self::Cursor(CursorPaging { at: pointer, .. }) => {
                Some(pointer)
            }
            Self::LinkHeader | Self::Number(_) => None,
        }
    }

    /// Returns whether only a page without records shows that the pages have ended.
    pub(super) fn ends_with_empty_page(&self) -> bool {
        matches!(self, Self::Number(_))
    }

    pub(super) fn first_url(&self, source_url: &Url) -> Url {
        match self {
            Self::Number(paging) => paging.url(source_url, 0),
            _ => source_url.clone(),
        }
    }

    /// Returns the URL of the page after the one with `head`, or `None` if that was the last.
    ///
    /// `document` is the page's body, if that is one JSON value. `page_number` counts from 1, and
    /// `record_count` is the number of records in the page.
    pub(super) fn next_url(
        &self,
        source_url: &Url,
        head: &ResponseHead,
        document: Option<&RawValue>,
        page_number: usize,
        record_count: usize,
    ) -> Result<Option<Url>, String> {
        let to_absolute = |link: &str| {
            head.url.join(link).map_err(|_| String::from("the next page has no valid URL"))
        };
        match self {
            Self::LinkHeader => {
                for header in head.headers.get_all(LINK) {
                    let header = String::from_utf8_lossy(header.as_bytes());
                    if let Some(link) = next_link(&header, &head.url)? {
                        return to_absolute(link).map(Some);
                    }
                }
                Ok(None)
            }
            Self::NextUrl(pointer) => match paging_value(document, pointer)? {
                Some(link) => to_absolute(&link).map(Some),
                None => Ok(None),
            },
            Self::Cursor(paging) => {
                let cursor = paging_value(document, &paging.at)?;
                Ok(cursor.map(|cursor| with_param(source_url, &paging.param, &cursor)))
            }
            Self::Number(_) if record_count == 0 => Ok(None),
            Self::Number(paging) => Ok(Some(paging.url(source_url, page_number))),
        }
    }
}

impl NumberPaging {
    /// Returns the URL of the page that has `earlier_pages` pages before it.
    fn url(&self, source_url: &Url, earlier_pages: usize) -> Url {
        let start = self.start.unwrap_or(1) as usize;
        let step = self.step.unwrap_or(1) as usize;
        let value = start + earlier_pages * step;
        with_param(source_url, &self.param, &value.to_string())
    }
}

/// Returns the string or number at `pointer` in the page.
///
/// Returns `None` if the value is absent, `null`, `false` or empty. All of these mark a last page.
fn paging_value(document: Option<&RawValue>, pointer: &str) -> Result<Option<String>, String> {
    let document = document.ok_or_else(|| {
        format!("the page is not one JSON document, so it has no {}", Quoted(pointer))
    })?;
    match resolve_pointer(document, pointer).map(RawValue::get) {
        Err(_) | Ok("null" | "false" | "\"\"") => Ok(None),
        Ok(json) if json.starts_with(|first: char| first.is_ascii_digit()) => Ok(Some(json.into())),
        Ok(json) => serde_json::from_str(json)
            .map_err(|_| format!("{} is neither a string nor a number", Quoted(pointer))),
    }
}

/// Returns `base` with the query parameter `name` set to `value`, in place of any earlier value.
fn with_param(base: &Url, name: &str, value: &str) -> Url {
    let mut url = base.clone();
    let other_params = base.query_pairs().filter(|(other_name, _)| other_name != name);
    url.query_pairs_mut().clear().extend_pairs(other_params).append_pair(name, value);
    url
}
