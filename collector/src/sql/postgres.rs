//! Connection settings for PostgreSQL.

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use snapsync_common::net::http::init_tls;
use tokio_postgres::{Config, config::SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

pub use super::postgres_syntax::without_terminator;
use super::{Server, root_cause};

/// Starts a read-only transaction, in which values do not depend on the server's configuration.
///
/// A pooler such as PgBouncer gives the connection to another client afterwards. Therefore, no
/// setting outlasts the transaction, and no statement is prepared under a name.
pub const BEGIN_SQL: &str = "BEGIN READ ONLY; SET LOCAL TimeZone = 'UTC'; \
                             SET LOCAL extra_float_digits = 1; SET LOCAL bytea_output = 'hex'";

/// Returns the driver's settings and the TLS connector for `server`.
///
/// TLS is used only if `ca` or the URL asks for it. The certificate is then always verified.
pub fn connection_settings(server: &Server) -> Result<(Config, MakeRustlsConnect), String> {
    // The driver does not know the `verify-*` modes. Here, `require` verifies the certificate too.
    let url = server
        .url
        .as_str()
        .replace("sslmode=verify-full", "sslmode=require")
        .replace("sslmode=verify-ca", "sslmode=require");
    let mut config = url.parse::<Config>().map_err(|error| root_cause(&error))?;

    let mut roots = RootCertStore::empty();
    if let Some(ca) = &server.ca {
        let certificates = CertificateDer::pem_file_iter(ca)
            .map_err(|error| format!("{}: {error}", ca.display()))?;
        roots.add_parsable_certificates(certificates.flatten());
        config.ssl_mode(SslMode::Require);
    } else if config.get_ssl_mode() == SslMode::Require {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    } else {
        config.ssl_mode(SslMode::Disable);
    }

    let tls = ClientConfig::builder_with_provider(init_tls())
        .with_safe_default_protocol_versions()
        .map_err(|error| root_cause(&error))?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok((config, MakeRustlsConnect::new(tls)))
}
