//! The certificate for HTTPS, which is read again when its files change.

use std::{path::PathBuf, sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use snapsync_common::{
    net::http::{init_tls, read_pem},
    runtime::propagate_panic,
};
use tokio::{task::spawn_blocking, time::sleep};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        CertificateError, Error, RootCertStore, ServerConfig,
        client::verify_server_cert_signed_by_trust_anchor,
        pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
        server::{ClientHello, ParsedCertificate, ResolvesServerCert},
        sign::CertifiedKey,
    },
};

use crate::NodeConfig;

/// How often the files are read.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// The files of a certificate, and the last good certificate that they had.
#[derive(Debug)]
pub(super) struct Certificate {
    cert_path: Option<PathBuf>,
    key_path: Option<PathBuf>,
    /// While there is none, every handshake fails.
    current: ArcSwapOption<CertifiedKey>,
}

/// Fails if `config` asks for HTTPS, and its files do not have a certificate and the matching key.
#[doc(hidden)]
pub fn check_certificate(config: &NodeConfig) -> Result<(), String> {
    Certificate::of(config).map_or(Ok(()), |certificate| certificate.read().map(drop))
}

impl Certificate {
    /// Returns `None` if the node serves plain HTTP. It does not read the files yet.
    pub(super) fn of(config: &NodeConfig) -> Option<Arc<Self>> {
        let cert_path = config.tls_cert.clone();
        let key_path = config.tls_key.clone();
        let wants_https = cert_path.is_some() || key_path.is_some();
        wants_https.then(|| Arc::new(Self { cert_path, key_path, current: ArcSwapOption::empty() }))
    }

    pub(super) fn acceptor(self: &Arc<Self>) -> TlsAcceptor {
        // If this fails, `reload_regularly` logs the cause.
        self.current.store(self.read().ok().map(Arc::new));
        let config = ServerConfig::builder_with_provider(init_tls())
            .with_safe_default_protocol_versions()
            .expect("a TLS implementation supports the default versions")
            .with_no_client_auth()
            .with_cert_resolver(self.clone());
        TlsAcceptor::from(Arc::new(config))
    }

    /// Switches to a renewed certificate. While the files are unusable, as they are between the
    /// writes of the two, the last good one stays. This never returns.
    pub(super) async fn reload_regularly(self: Arc<Self>) {
        let mut last_error = None;
        loop {
            sleep(RELOAD_INTERVAL).await;
            let certificate = self.clone();
            let result = propagate_panic(spawn_blocking(move || certificate.read()).await);
            let error = result.as_ref().err().cloned();
            match result {
                Ok(new) if self.current.load().as_ref().is_none_or(|old| old.cert != new.cert) => {
                    self.current.store(Some(Arc::new(new)));
                    tracing::info!("serving the renewed certificate");
                }
                Err(cause) if error != last_error => {
                    tracing::warn!("the certificate is not renewed: {cause}")
                }
                _ => {}
            }
            last_error = error;
        }
    }

    fn read(&self) -> Result<CertifiedKey, String> {
        let (Some(cert_path), Some(key_path)) = (&self.cert_path, &self.key_path) else {
            return Err("HTTPS needs both --tls-cert and --tls-key".into());
        };
        let chain =
            CertificateDer::pem_slice_iter(&read_pem(cert_path)?).collect::<Result<Vec<_>, _>>();
        let chain = chain.ok().filter(|chain| !chain.is_empty());
        let chain = chain
            .ok_or_else(|| format!("{} has no certificate in PEM form", cert_path.display()))?;
        if has_expired(&chain[0]) {
            return Err(format!("the certificate in {} has expired", cert_path.display()));
        }
        // The parser's own error could repeat a line of the key.
        let key = PrivateKeyDer::from_pem_slice(&read_pem(key_path)?).map_err(|_| {
            format!("{} has no unencrypted private key in PEM form", key_path.display())
        })?;
        CertifiedKey::from_der(chain, key, &init_tls()).map_err(|error| {
            format!(
                "the first certificate in {} and the key in {} cannot be used together: {error}",
                cert_path.display(),
                key_path.display()
            )
        })
    }
}

/// Returns true if `certificate` has expired. rustls checks that before it looks for the issuer.
fn has_expired(certificate: &CertificateDer<'_>) -> bool {
    let algorithms = init_tls().signature_verification_algorithms.all;
    let result = ParsedCertificate::try_from(certificate).and_then(|parsed| {
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &RootCertStore::empty(),
            &[],
            UnixTime::now(),
            algorithms,
        )
    });
    matches!(
        result,
        Err(Error::InvalidCertificate(
            CertificateError::Expired | CertificateError::ExpiredContext { .. }
        ))
    )
}

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current.load_full()
    }
}
