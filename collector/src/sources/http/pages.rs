//! Turns the pages of one read into a collection, and refuses a page that reports a failure.

use std::io::Read;

use serde_json::value::RawValue;
use snapsync_common::Digest;
use url::Url;

use super::{
    HttpSource,
    envelope::{Envelope, GoodPages},
    fetch::AttemptError,
    response::{Body, CachedPage, ResponseHead},
};
use crate::{
    CollectError, Format,
    formats::{CollectionBuilder, resolve_pointer},
    quoting::Quoted,
    sources::CollectResult,
};

/// The most characters of an API's own words that an error repeats.
const MAX_FAILURE_CHARS: usize = 400;

/// Parses the pages of one read in their order.
pub(super) struct PageParser {
    source: HttpSource,
    builder: CollectionBuilder,
    good_pages: GoodPages,
    /// The number of the next page, from 1.
    page_number: usize,
    previous_format: Option<Format>,
}

/// The body of a page after it has been read.
enum Content {
    /// JSON whose records have not been added yet.
    Document(Vec<u8>),
    Added {
        record_count: usize,
    },
}

/// What is known about a page after its records have been added.
pub(super) struct ParsedPage {
    pub(super) record_count: usize,
    /// The digest of the page's records.
    pub(super) digest: Digest,
    pub(super) next_url: Option<Url>,
    /// A reason to doubt that the API has only this one page.
    pub(super) warning: Option<String>,
    pub(super) copy_for_cache: Option<CachedPage>,
}

impl PageParser {
    pub(super) fn new(source: HttpSource, builder: CollectionBuilder) -> Self {
        Self {
            source,
            builder: builder.for_replies(),
            good_pages: GoodPages::default(),
            page_number: 1,
            previous_format: None,
        }
    }

    /// Reads `body` and adds its records. After a temporary error, none of them has been added.
    pub(super) fn add_page(
        &mut self,
        name: &str,
        head: ResponseHead,
        mut body: Body,
    ) -> Result<ParsedPage, AttemptError> {
        let (format, content) = body.read_with(&head, |input| {
            self.read_content(name, &head, input).map_err(AttemptError::Refused)
        })?;
        let page = match content {
            Content::Document(bytes) => self.add_document(name, &head, format, &bytes)?,
            Content::Added { record_count } => self.describe_page(&head, None, record_count)?,
        };
        self.page_number += 1;
        self.previous_format = Some(format);
        Ok(ParsedPage { copy_for_cache: body.into_cached_page(head), ..page })
    }

    /// Returns the records of all pages.
    pub(super) fn finish(self) -> CollectResult {
        self.builder.finish()
    }

    /// Unpacks a body, and adds its records unless it is a document that must be examined first.
    fn read_content(
        &mut self,
        name: &str,
        head: &ResponseHead,
        input: &mut (dyn Read + Send),
    ) -> Result<(Format, Content), CollectError> {
        let Self { source, builder, .. } = self;
        let options = &source.options;
        builder.unpacker(name, options).open(input, source.url.path(), |input, format| {
            let format = format.unwrap_or_else(|| source.fallback_format(head));
            let content = if format == Format::Json || source.paging.pointer().is_some() {
                Content::Document(builder.read_document(name, input, options)?)
            } else {
                Content::Added { record_count: builder.add_input(name, input, format, options)? }
            };
            Ok((format, content))
        })
    }

    /// Adds the records of a JSON page, unless the page shows that the API has failed.
    fn add_document(
        &mut self,
        name: &str,
        head: &ResponseHead,
        format: Format,
        bytes: &[u8],
    ) -> Result<ParsedPage, AttemptError> {
        let text = self.source.options.decode_lossy(bytes);
        let was_promised = self.previous_format == Some(Format::Json)
            && !self.source.paging.ends_with_empty_page();
        if was_promised && text.trim_ascii().is_empty() {
            let cause = "the body is empty, although the page before named this one";
            return Err(AttemptError::temporary(cause.into()));
        }

        // A bare array has no envelope, so it is parsed here only if a setting points into it.
        let records_pointer = self.source.options.at.as_deref().unwrap_or_default();
        let has_pointer = !records_pointer.is_empty() || self.source.paging.pointer().is_some();
        let document = if has_pointer { serde_json::from_str(&text).ok() } else { None };
        let envelope = Envelope::read(document, records_pointer);
        if !self.source.ignore_body_errors
            && let Some(failure) = envelope.failure(&self.good_pages)
        {
            let failure = self.source.hide_secrets(failure);
            let mut cause: String = failure.chars().take(MAX_FAILURE_CHARS).collect();
            cause.push_str("; if its good pages look like this, set `ignore_body_errors = true`");
            return Err(AttemptError::temporary(cause));
        }

        let added = self.builder.add_input(name, bytes, format, &self.source.options);
        let record_count = added.map_err(AttemptError::Refused)?;
        let mut page = self.describe_page(head, document, record_count)?;
        if self.page_number == 1 && page.next_url.is_none() {
            page.warning = self.only_page_warning(document, &envelope, record_count);
        }
        self.good_pages.add(&envelope);
        Ok(page)
    }

    /// Describes the page whose records were added last.
    fn describe_page(
        &self,
        head: &ResponseHead,
        document: Option<&RawValue>,
        record_count: usize,
    ) -> Result<ParsedPage, AttemptError> {
        let HttpSource { paging, url, .. } = &self.source;
        let next_url = paging
            .next_url(url, head, document, self.page_number, record_count)
            .map_err(AttemptError::Permanent)?;
        let digest = self.builder.digest_of_last(record_count);
        Ok(ParsedPage { record_count, digest, next_url, warning: None, copy_for_cache: None })
    }

    /// Returns a warning if the first page, which leads to no other, may not be the only one.
    fn only_page_warning(
        &self,
        document: Option<&RawValue>,
        envelope: &Envelope,
        record_count: usize,
    ) -> Option<String> {
        if let Some(pointer) = self.source.paging.pointer()
            && resolve_pointer(document?, pointer).is_err()
        {
            return Some(format!(
                "the paging pointer {} matched nothing on the only page: check its spelling",
                Quoted(pointer)
            ));
        }
        let field = envelope.field_announcing_more(record_count)?;
        Some(format!(
            "only one page was read, but its field {} announces more: \
             set or check `next`, `cursor` or `page`",
            Quoted(field)
        ))
    }
}
