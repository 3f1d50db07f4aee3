//! Creates TLS certificates with `openssl`, and serves TLS with them.

use std::{path::Path, process::Command, sync::Arc};

use snapsync_common::net::http::init_tls;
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

use super::{CommandOutput, world_readable_folder};

/// A certificate authority, and a certificate from it for 127.0.0.1 and localhost.
#[derive(Debug)]
pub struct Certificates {
    /// The path of the authority's certificate.
    pub ca: String,
    /// The path of the server's certificate.
    pub cert: String,
    /// The path of the server's key.
    pub key: String,
    _folder: TempDir,
}

impl Certificates {
    /// Creates a new authority and a server certificate.
    pub async fn new() -> Self {
        let folder = world_readable_folder();
        let authority =
            "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign";
        create_certificate(folder.path(), authority).await;
        let server = "-subj /CN=localhost -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
                      -addext basicConstraints=CA:FALSE \
                      -addext subjectAltName=IP:127.0.0.1,DNS:localhost";
        create_certificate(folder.path(), server).await;

        let path = |name| folder.path().join(name).display().to_string();
        Self { ca: path("ca.pem"), cert: path("cert.pem"), key: path("key.pem"), _folder: folder }
    }

    /// Starts a TLS proxy in front of `plain_port`. Returns the proxy's port and its task.
    pub async fn start_tls_proxy(&self, plain_port: u16) -> (u16, AbortOnDropHandle<()>) {
        let acceptor = TlsAcceptor::from(Arc::new(self.server_config()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let handshake = acceptor.accept(client);
                connections.spawn(async move {
                    let mut client = handshake.await?;
                    let mut server = TcpStream::connect(("127.0.0.1", plain_port)).await?;
                    copy_bidirectional(&mut client, &mut server).await
                });
            }
        });
        (port, AbortOnDropHandle::new(task))
    }

    /// Returns the config lines that make Redis serve TLS on `port`.
    pub fn redis_config(&self, port: u16) -> String {
        let Self { ca, cert, key, .. } = self;
        format!(
            "tls-port {port}\n\
             tls-cert-file {cert}\n\
             tls-key-file {key}\n\
             tls-ca-cert-file {ca}\n\
             tls-auth-clients no\n"
        )
    }

    fn server_config(&self) -> ServerConfig {
        let cert = PemObject::from_pem_file(&self.cert).unwrap();
        let key = PemObject::from_pem_file(&self.key).unwrap();
        ServerConfig::builder_with_provider(init_tls())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![cert], key)
            .unwrap()
    }
}

async fn create_certificate(folder: &Path, args: &str) {
    let mut openssl = Command::new("openssl");
    // An RSA key would take far longer to make, and most tests start a server that needs two.
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    openssl.args(request.split_whitespace());
    openssl.args(args.split_whitespace()).current_dir(folder);
    CommandOutput::capture(openssl).await.succeeds();
}
