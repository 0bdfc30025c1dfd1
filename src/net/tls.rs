use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Stream;

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

fn crypto() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}

/// The PEM files of a certificate chain and its key.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Identity {
    fn load(&self) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        let key = PrivateKeyDer::from_pem_file(&self.key);
        Ok((
            certificates(&self.cert)?,
            key.with_context(|| format!("cannot read a key from {}", self.key.display()))?,
        ))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates =
        read.with_context(|| format!("cannot read certificates from {}", path.display()))?;
    ensure!(
        !certificates.is_empty(),
        "{} holds no PEM certificate",
        path.display()
    );
    Ok(certificates)
}

fn roots(path: &Path) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots
            .add(certificate)
            .with_context(|| format!("bad CA certificate in {}", path.display()))?;
    }
    Ok(Arc::new(roots))
}

/// A client's TLS settings. The files are read for each new connection, so they may be rotated.
#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    /// With none, the system's.
    pub ca: Option<PathBuf>,
    pub identity: Option<Identity>,
}

impl TlsFiles {
    pub fn load(&self) -> Result<ClientConfig> {
        let roots = self
            .ca
            .as_deref()
            .map_or_else(|| Ok(SYSTEM_ROOTS.clone()), roots)?;
        let builder = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        match self.identity.as_ref().map(Identity::load).transpose()? {
            Some((chain, key)) => Ok(builder.with_client_auth_cert(chain, key)?),
            None => Ok(builder.with_no_client_auth()),
        }
    }

    pub async fn secure(&self, stream: Stream, host: &str, alpn: &[&[u8]]) -> Result<Stream> {
        let mut config = self.load()?;
        config.alpn_protocols = alpn.iter().map(|protocol| protocol.to_vec()).collect();
        let name = ServerName::try_from(host)?.to_owned();
        Ok(Box::new(
            TlsConnector::from(Arc::new(config))
                .connect(name, stream)
                .await?,
        ))
    }
}

/// An HTTP/2 server's TLS settings, which follow their files.
pub struct ServerTls {
    identity: Identity,
    /// With one, clients must show a certificate from it.
    client_ca: Option<PathBuf>,
    /// With one, that certificate must have this name.
    client_name: Option<ServerName<'static>>,
    config: ArcSwap<ServerConfig>,
}

impl ServerTls {
    pub fn new(
        identity: Identity,
        client_ca: Option<PathBuf>,
        client_name: Option<String>,
    ) -> Result<Self> {
        let client_name = client_name.map(ServerName::try_from).transpose()?;
        let config = ArcSwap::from_pointee(server_config(&identity, client_ca.as_deref())?);
        Ok(Self {
            identity,
            client_ca,
            client_name,
            config,
        })
    }

    pub async fn accept(&self, stream: Stream) -> Result<Stream> {
        let stream = TlsAcceptor::from(self.config.load_full())
            .accept(stream)
            .await?;
        if let Some(name) = &self.client_name {
            let certificate = stream
                .get_ref()
                .1
                .peer_certificates()
                .and_then(<[_]>::first)
                .context("no client certificate")?;
            rustls::client::verify_server_name(&certificate.try_into()?, name)?;
        }
        Ok(Box::new(stream))
    }

    /// Never returns. Files that do not load, as a certificate ahead of its key, change nothing.
    pub fn follow_files(self: Arc<Self>) -> impl Future<Output = ()> {
        let mut seen = self.contents();
        async move {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let contents = self.contents();
                if contents == seen {
                    continue;
                }
                seen = contents;
                match server_config(&self.identity, self.client_ca.as_deref()) {
                    Ok(config) => {
                        self.config.store(Arc::new(config));
                        tracing::info!("TLS certificates reloaded");
                    }
                    Err(error) => {
                        tracing::error!(
                            error = format!("{error:#}"),
                            "keeping the last good TLS certificates"
                        )
                    }
                }
            }
        }
    }

    fn contents(&self) -> Vec<Option<Vec<u8>>> {
        let paths = [&self.identity.cert, &self.identity.key]
            .into_iter()
            .chain(&self.client_ca);
        paths.map(|path| std::fs::read(path).ok()).collect()
    }
}

fn server_config(identity: &Identity, client_ca: Option<&Path>) -> Result<ServerConfig> {
    let verifier = match client_ca {
        Some(path) => {
            WebPkiClientVerifier::builder_with_provider(roots(path)?, crypto()).build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let (chain, key) = identity.load()?;
    let builder =
        ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    let config = builder
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key);
    let mut config =
        config.with_context(|| format!("{} does not fit its key", identity.cert.display()))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}
