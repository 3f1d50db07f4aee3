//! Finding the next page. All of it is pure.

use reqwest::header::LINK;
use serde::Deserialize;
use serde_json::value::RawValue;
use url::Url;

use super::fetch::Page;
use crate::{error::Quoted, formats::follow};

#[derive(Clone, Debug, PartialEq)]
pub(in crate::sources) enum Paging {
    /// A `Link` header with `rel="next"`. It is the default, or such an API would seem to end early.
    Link,
    /// A JSON Pointer to the next page's URL.
    Next(String),
    Cursor(CursorPaging),
    Number(NumberPaging),
}

/// A value in each page that is sent back as a query parameter.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { at = \"/next\", param = \"cursor\" }")]
pub(in crate::sources) struct CursorPaging {
    at: String,
    param: String,
}

/// A query parameter that counts up until a page is empty.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { param = \"page\", start = 1 }")]
pub(in crate::sources) struct NumberPaging {
    param: String,
    start: Option<u32>,
    step: Option<u32>,
}

impl Paging {
    pub(in crate::sources) fn validated(self) -> Result<Self, &'static str> {
        match &self {
            Self::Next(at) | Self::Cursor(CursorPaging { at, .. }) if !at.starts_with('/') => {
                Err("a JSON Pointer starts with /")
            }
            _ => Ok(self),
        }
    }

    pub(super) fn first(&self, base: &Url) -> Url {
        match self {
            Self::Number(paging) => paging.url(base, 0),
            _ => base.clone(),
        }
    }

    /// What follows `page`, which was the `number`th and had `records` records.
    pub(super) fn next(
        &self,
        base: &Url,
        page: &Page,
        number: usize,
        records: usize,
    ) -> Result<Option<Url>, String> {
        let join = |target: &str| {
            page.url.join(target).map_err(|_| "the next page has no valid URL".into())
        };
        match self {
            Self::Link => {
                let mut headers = page
                    .headers
                    .get_all(LINK)
                    .iter()
                    .map(|h| String::from_utf8_lossy(h.as_bytes()));
                headers.find_map(|header| next_link(&header).map(join)).transpose()
            }
            Self::Next(at) => marker(page, at)?.as_deref().map(join).transpose(),
            Self::Cursor(CursorPaging { at, param }) => {
                Ok(marker(page, at)?.map(|cursor| with_param(base, param, &cursor)))
            }
            Self::Number(paging) => Ok((records > 0).then(|| paging.url(base, number))),
        }
    }
}

impl NumberPaging {
    fn url(&self, base: &Url, index: usize) -> Url {
        let (start, step) = (self.start.unwrap_or(1) as usize, self.step.unwrap_or(1) as usize);
        with_param(base, &self.param, &(start + index * step).to_string())
    }
}

/// The string or number at `pointer`. Absent, null, false and empty all mean the last page.
fn marker(page: &Page, pointer: &str) -> Result<Option<String>, String> {
    let body = page.body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&page.body);
    let document: &RawValue = serde_json::from_slice(body).map_err(|_| {
        format!("the page is not one JSON document, so it has no {}", Quoted(pointer))
    })?;
    match follow(document, pointer).map(RawValue::get) {
        Err(_) | Ok("null" | "false" | "\"\"") => Ok(None),
        Ok(json) if json.starts_with(|first: char| first.is_ascii_digit()) => Ok(Some(json.into())),
        Ok(json) => serde_json::from_str(json)
            .map_err(|_| format!("{} is neither a string nor a number", Quoted(pointer))),
    }
}

fn with_param(base: &Url, name: &str, value: &str) -> Url {
    let mut url = base.clone();
    let others = base.query_pairs().filter(|(other, _)| other != name);
    url.query_pairs_mut().clear().extend_pairs(others).append_pair(name, value);
    url
}

/// The target of the link whose `rel` includes `next`, in `<a>; rel="prev", <b>; rel="next last"`.
fn next_link(header: &str) -> Option<&str> {
    let is_next = |parameter: &str| {
        let (name, value) = parameter.split_once('=').unwrap_or_default();
        name.trim().eq_ignore_ascii_case("rel")
            && value.split([' ', '"', ',']).any(|relation| relation.eq_ignore_ascii_case("next"))
    };
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split(';').any(is_next)).map(|(target, _)| target)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_next_link_among_others() {
        assert_eq!(
            next_link(r#"</a?x=1,2>; rel="prev", </b;c>; title=x; REL="last Next""#),
            Some("/b;c")
        );
        assert_eq!(next_link("</a>; rel=next, </b>; rel=last"), Some("/a"));
        assert_eq!(next_link(r#"</a>; rel="next-archive"; title="next""#), None);
    }
}
