//! Reads a dataset from objects in an S3 bucket, or in a store that is compatible with S3.
//!
//! - `bucket`: connects to the bucket, and lists and downloads its objects.

mod bucket;

use std::{collections::HashMap, fmt, path::PathBuf};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectMeta, path::Path as ObjectPath};
use snapsync_common::net::http::parse_url;
use url::Url;

use self::bucket::Bucket;
use super::{CollectResult, context::ReadContext, pattern};
use crate::{CollectError, FormatOptions, publish::collection::dataset_too_large};

const MAX_CONCURRENT_DOWNLOADS: usize = 8;
const CHANGED_MESSAGE: &str = "the objects changed while they were read";

/// Where a bucket is, if the AWS variables do not say it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BucketOptions {
    /// The URL of a store other than Amazon's.
    pub endpoint: Option<String>,
    /// The bucket's region.
    pub region: Option<String>,
}

/// The objects that together contain a dataset.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct S3Source {
    bucket: String,
    /// The key of one object, or a pattern for several.
    pub(super) key: String,
    endpoint: Option<Url>,
    region: Option<String>,
    /// A file of certificates to trust instead of the system's.
    pub(super) ca: Option<PathBuf>,
    pub(super) options: FormatOptions,
}

/// The objects of the last read, as they are stored. They are downloaded again only if they change.
#[derive(Default)]
pub(super) struct S3State {
    objects: HashMap<ObjectPath, (ObjectMeta, Bytes)>,
}

impl S3Source {
    /// Parses an address such as `s3://bucket/prices/*.csv`. Its key is not percent-encoded.
    pub(super) fn new(
        address: &str,
        bucket_options: BucketOptions,
        ca: Option<PathBuf>,
        options: FormatOptions,
    ) -> Result<Self, String> {
        let is_bucket_name = |name: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
            !name.is_empty() && name.bytes().all(is_allowed)
        };
        let parts = address.strip_prefix("s3://").and_then(|rest| rest.split_once('/'));
        let Some((bucket, key)) = parts.filter(|(bucket, key)| {
            is_bucket_name(bucket) && !key.is_empty() && !key.ends_with('/')
        }) else {
            return Err(
                "an S3 address names a bucket and objects, like s3://shop/rates/*.csv".into()
            );
        };
        pattern::check(key)?;

        let BucketOptions { endpoint, region } = bucket_options;
        let endpoint = endpoint.as_deref().map(parse_endpoint).transpose()?;
        Ok(Self { bucket: bucket.into(), key: key.into(), endpoint, region, ca, options })
    }

    pub(super) async fn collect(
        &self,
        context: &ReadContext,
        state: &mut S3State,
    ) -> CollectResult {
        let source_error = |cause: String| CollectError::Source(format!("{self}: {cause}"));
        let input_error = |cause: String| CollectError::Input(format!("{self}: {cause}"));
        let bucket = Bucket::connect(self).map_err(input_error)?;
        let listing = bucket.find(&self.key).await.map_err(source_error)?;
        if listing.is_empty() {
            return Err(input_error("no object matches this address".into()));
        }
        let total_size = listing.iter().map(|object| object.size).sum();
        if total_size > context.rules.limits.dataset.0 {
            return Err(input_error(dataset_too_large(context.rules.limits)));
        }
        context.progress.set_length(total_size);

        let download_count = state.update(&bucket, &listing).await.map_err(source_error)?;
        if download_count > 0 && bucket.find(&self.key).await.map_err(source_error)? != listing {
            return Err(source_error(CHANGED_MESSAGE.into()));
        }

        let content_of = |object: &ObjectMeta| state.objects[&object.location].1.clone();
        let files: Vec<_> = listing
            .iter()
            .map(|object| (format!("s3://{}/{}", self.bucket, object.location), content_of(object)))
            .collect();
        let mut builder = context.collection_builder().for_files(files.len());
        let monitor = context.monitor();
        let options = self.options.clone();
        let parse = move || {
            for (name, content) in files {
                builder.add_file(&name, &name, &mut monitor.wrap(&content[..]), &options)?;
            }
            builder.finish()
        };
        context.run_blocking(parse).await
    }
}

impl S3State {
    /// Makes the copies match `listing`, and returns how many objects it has downloaded for that.
    async fn update(&mut self, bucket: &Bucket, listing: &[ObjectMeta]) -> Result<usize, String> {
        let mut previous = std::mem::take(&mut self.objects);
        let mut missing = Vec::new();
        for object in listing {
            match previous.remove(&object.location) {
                Some(copy) if copy.0 == *object && object.e_tag.is_some() => {
                    self.objects.insert(object.location.clone(), copy);
                }
                _ => missing.push(object.clone()),
            }
        }
        drop(previous);

        let download_count = missing.len();
        let download = |object: ObjectMeta| async move {
            bucket.download(&object).await.map(|content| (object, content))
        };
        let mut downloads =
            stream::iter(missing).map(download).buffer_unordered(MAX_CONCURRENT_DOWNLOADS);
        while let Some((object, content)) = downloads.try_next().await? {
            self.objects.insert(object.location.clone(), (object, content));
        }
        Ok(download_count)
    }
}

/// Parses the URL of a store. The error never repeats it, because it may contain a secret.
fn parse_endpoint(text: &str) -> Result<Url, String> {
    let url = parse_url(text).map_err(|cause| format!("`endpoint`: {cause}"))?;
    if !url.username().is_empty() || url.password().is_some() {
        let advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
        return Err(format!("`endpoint` takes no credentials: {advice}"));
    }
    Ok(url)
}

impl fmt::Display for S3Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s3://{}/{}", self.bucket, self.key)
    }
}

impl fmt::Debug for S3State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("S3State").field(&self.objects.len()).finish()
    }
}
