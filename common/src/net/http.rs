//! What every HTTP client needs: TLS, parsed settings, and error messages that contain no secret.

use std::{collections::BTreeMap, error::Error as _, iter::successors, path::Path, sync::Arc};

use reqwest::{
    Certificate, Client, ClientBuilder,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect::Policy,
};
use rustls::crypto::CryptoProvider;
use serde::{Deserializer, de::Error as _};
use url::Url;

use crate::config::one_or_many;

/// Selects the TLS implementation, unless the embedding program has chosen one.
#[allow(deprecated, reason = "`ring` lacks post-quantum ciphers, but builds far quicker")]
pub fn init_tls() -> Arc<CryptoProvider> {
    // This fails if a provider is already installed, and then that one is used.
    let _ = rustls::crypto::ring::default_provider().install_default();
    CryptoProvider::get_default().expect("one is installed by now").clone()
}

/// Starts building an HTTP client. With `ca`, it trusts only the certificates in that PEM file.
///
/// The client follows no redirect, because that could carry secret headers to another host.
/// The caller adds its own timeouts and proxy rules.
pub fn client_builder(ca: Option<&Path>) -> Result<ClientBuilder, String> {
    init_tls();
    let builder = Client::builder().redirect(Policy::none()).http1_only();
    let Some(path) = ca else { return Ok(builder) };
    let certificates = Certificate::from_pem_bundle(&read_pem(path)?).map_err(describe_error)?;
    if certificates.is_empty() {
        return Err(format!("{} has no certificate in PEM form", path.display()));
    }
    Ok(builder.tls_certs_only(certificates))
}

/// Reads a PEM file, without the byte-order mark that some editors add.
pub fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

/// Reads the `headers` of a config file. An error never repeats a value, which may be a secret.
pub fn parse_headers(headers: BTreeMap<String, String>) -> Result<HeaderMap, String> {
    let mut parsed = HeaderMap::new();
    for (name, value) in headers {
        let invalid = || format!("the header {name:?} has a character that HTTP does not allow");
        let mut value = HeaderValue::try_from(value.trim()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        parsed.append(HeaderName::try_from(&name).map_err(|_| invalid())?, value);
    }
    Ok(parsed)
}

/// Parses the URL of an HTTP server. The error never repeats it, because it may contain a password.
pub fn parse_url(text: &str) -> Result<Url, &'static str> {
    match Url::parse(text) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err("this must be a URL that starts with http:// or https://"),
    }
}

/// Deserializes one HTTP URL, or a list of them, from a config file.
pub fn read_urls<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Url>, D::Error> {
    let texts: Vec<String> = one_or_many(deserializer)?;
    texts.iter().map(|text| parse_url(text).map_err(D::Error::custom)).collect()
}

/// Returns `url` without the parts that can contain secrets: credentials, query and fragment.
pub fn redacted(url: &Url) -> String {
    use url::Position::{AfterPath, BeforeHost};
    format!("{}://{}", url.scheme(), &url[BeforeHost..AfterPath])
}

/// Describes a failed request and its root cause. It leaves out the URL, which may contain secrets.
pub fn describe_error(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = successors(error.source(), |&cause| cause.source());
    match causes.last() {
        Some(root_cause) => format!("{error}: {root_cause}"),
        None => error.to_string(),
    }
}
