//! Connects to a bucket, and lists and downloads its objects. No error contains a secret.

use std::{env, time::Duration};

use bytes::Bytes;
use object_store::{
    Certificate, ClientOptions, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt,
    RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey},
    path::Path as ObjectPath,
};
use snapsync_common::net::http::{init_tls, read_pem};

use super::{CHANGED_MESSAGE, S3Source, parse_endpoint};
use crate::{sources::pattern, sql::root_cause};

/// How often a failed request is repeated. An HTTP source tries as often.
const MAX_RETRIES: usize = 4;
/// How long the server may be silent. The source's `timeout` limits the whole read.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// A client for one bucket.
pub(super) struct Bucket(AmazonS3);

impl Bucket {
    /// Makes a client from the source's settings and the AWS variables. It sends no request yet.
    pub(super) fn connect(source: &S3Source) -> Result<Self, String> {
        init_tls();
        let mut builder = AmazonS3Builder::new()
            .with_client_options(client_options(source)?)
            .with_retry(RetryConfig { max_retries: MAX_RETRIES, ..RetryConfig::default() });
        for (key, value) in aws_variables() {
            if matches!(key, AmazonS3ConfigKey::Endpoint | AmazonS3ConfigKey::S3Endpoint) {
                parse_endpoint(&value)?;
            }
            builder = builder.with_config(key, value);
        }
        if let Some(endpoint) = &source.endpoint {
            builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint.as_str());
        }
        if let Some(region) = &source.region {
            builder = builder.with_region(region);
        }
        builder.with_bucket_name(&source.bucket).build().map(Self).map_err(describe)
    }

    /// Returns the objects that match `key`, sorted. Without a wildcard, it needs no right to list.
    pub(super) async fn find(&self, key: &str) -> Result<Vec<ObjectMeta>, String> {
        let parse = |key: &str| ObjectPath::parse(key).map_err(|error| error.to_string());
        let parts: Vec<_> = key.split('/').collect();
        let Some(first_wildcard) = parts.iter().position(|part| pattern::has_wildcard(part)) else {
            return Ok(vec![self.0.head(&parse(key)?).await.map_err(describe)?]);
        };

        let mut folders = vec![parse(&parts[..first_wildcard].join("/"))?];
        let mut objects = Vec::new();
        for part in &parts[first_wildcard..] {
            objects.clear();
            for folder in std::mem::take(&mut folders) {
                let listing = self.0.list_with_delimiter(Some(&folder)).await.map_err(describe)?;
                // Some tools store an empty object for the folder itself.
                let is_match = |path: &ObjectPath| {
                    *path != folder
                        && path.filename().is_some_and(|name| pattern::matches(part, name))
                };
                folders.extend(listing.common_prefixes.into_iter().filter(is_match));
                objects.extend(listing.objects.into_iter().filter(|each| is_match(&each.location)));
            }
        }
        if let Some(folder) = folders.first() {
            return Err(format!("{folder} matches, but is a folder: add /* to read its objects"));
        }
        objects.sort_by(|a, b| a.location.cmp(&b.location));
        Ok(objects)
    }

    /// Downloads `object`. Fails if it is no longer the one that was listed.
    pub(super) async fn download(&self, object: &ObjectMeta) -> Result<Bytes, String> {
        let options = GetOptions { if_match: object.e_tag.clone(), ..GetOptions::default() };
        match self.0.get_opts(&object.location, options).await {
            Ok(response) if response.meta.size == object.size => {
                response.bytes().await.map_err(describe)
            }
            Ok(_) | Err(Error::Precondition { .. } | Error::NotFound { .. }) => {
                Err(CHANGED_MESSAGE.into())
            }
            Err(error) => Err(format!("{}: {}", object.location, describe(error))),
        }
    }
}

fn client_options(source: &S3Source) -> Result<ClientOptions, String> {
    // Plain HTTP is used only if the endpoint's URL asks for it.
    let mut options = ClientOptions::new()
        .with_allow_http(true)
        .with_timeout_disabled()
        .with_read_timeout(READ_TIMEOUT);
    if let Some(path) = &source.ca {
        options = options.with_no_system_certificates(true);
        for certificate in Certificate::from_pem_bundle(&read_pem(path)?).map_err(describe)? {
            options = options.with_root_certificate(certificate);
        }
    }
    Ok(options)
}

/// Returns the AWS variables that are set. A secret from a file often ends with a line end, and a
/// template often leaves a variable empty.
fn aws_variables() -> impl Iterator<Item = (AmazonS3ConfigKey, String)> {
    env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str().filter(|name| name.starts_with("AWS_"))?;
        let value = value.to_str().map(str::trim).filter(|value| !value.is_empty())?;
        Some((name.to_ascii_lowercase().parse().ok()?, value.into()))
    })
}

/// Describes a failure, and the setting that may cure it.
///
/// Of the server's answer only the code is kept. The rest can repeat the request with its token.
fn describe(error: Error) -> String {
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    let code = code.map(|(code, _)| code);
    let cause = root_cause(&error);
    let cause = cause.split_once('<').map_or(cause.as_str(), |(before_body, _)| before_body);
    let cause = cause.trim_end_matches([' ', ':', '\n']);

    let advice = match (&error, code) {
        (_, Some("PermanentRedirect" | "AuthorizationHeaderMalformed")) => "; check `region`",
        _ if text.contains("incorrectly configured region") => "; check `region`",
        _ if text.contains("/latest/api/token") => {
            "; there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             or AWS_SKIP_SIGNATURE=true for a public bucket"
        }
        (Error::NotFound { .. }, _) => "; there is no such bucket or object",
        _ if text.contains("403 Forbidden") => {
            "; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, their rights, and `endpoint`"
        }
        _ => "",
    };
    match code {
        Some(code) => format!("{cause}: {code}{advice}"),
        None => format!("{cause}{advice}"),
    }
}
