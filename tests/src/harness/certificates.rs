use std::{path::PathBuf, process::Command, sync::Arc};

use tempfile::TempDir;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, pki_types::pem::PemObject},
};
use tokio_util::task::AbortOnDropHandle;

use super::Run;

/// A certificate authority, and a certificate from it for 127.0.0.1 and localhost.
#[derive(Debug)]
pub struct Certificates {
    /// The authority's certificate.
    pub ca: String,
    /// The server's certificate.
    pub cert: String,
    /// The server's key.
    pub key: String,
    _folder: TempDir,
}

impl Certificates {
    /// Makes new ones.
    pub async fn new() -> Self {
        let folder = super::open_folder();
        let new = "req -x509 -newkey rsa:2048 -nodes -days 2";
        for args in [
            format!("{new} -subj /CN=authority -keyout ca.key -out ca.pem"),
            format!(
                "{new} -subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
                 -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
            ),
        ] {
            let mut openssl = Command::new("openssl");
            openssl.args(args.split_whitespace()).current_dir(&folder);
            Run::of(openssl).await.ok();
        }
        let path = |name| PathBuf::from(folder.path()).join(name).display().to_string();
        Self { ca: path("ca.pem"), cert: path("cert.pem"), key: path("key.pem"), _folder: folder }
    }

    /// Serves TLS on a port of its own, and passes each connection on to the port `plain`.
    pub async fn terminate(&self, plain: u16) -> (u16, AbortOnDropHandle<()>) {
        let builder = ServerConfig::builder_with_provider(snapsync_common::net::http::init_tls());
        let (cert, key) = (
            PemObject::from_pem_file(&self.cert).unwrap(),
            PemObject::from_pem_file(&self.key).unwrap(),
        );
        let config = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![cert], key)
            .unwrap();
        let (acceptor, listener) =
            (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let port = listener.local_addr().unwrap().port();
        let serve = async move {
            let mut relays = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let handshake = acceptor.accept(client);
                relays.spawn(async move {
                    copy_bidirectional(
                        &mut handshake.await?,
                        &mut TcpStream::connect(("127.0.0.1", plain)).await?,
                    )
                    .await
                });
            }
        };
        (port, AbortOnDropHandle::new(tokio::spawn(serve)))
    }

    /// The lines that make Redis serve TLS on `port`.
    pub fn for_redis(&self, port: u16) -> String {
        let Self { ca, cert, key, .. } = self;
        format!(
            "tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {ca}\ntls-auth-clients no\n"
        )
    }
}
