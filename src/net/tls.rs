use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwap;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, InconsistentKeys, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::Stream;
use super::trust::{ClientVerifier, Listed, ServerVerifier};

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
    /// It is for the peer to judge the certificate, so one of version 1, which rustls cannot read, is shown too.
    fn load(&self) -> Result<Arc<SingleCertAndKey>> {
        let key = PrivateKeyDer::from_pem_file(&self.key)
            .with_context(|| format!("cannot read a key from {}", self.key.display()))?;
        let key = crypto().key_provider.load_private_key(key)?;
        let certified = CertifiedKey::new(certificates(&self.cert)?, key);
        ensure!(
            certified.keys_match() != Err(InconsistentKeys::KeyMismatch.into()),
            "{} does not fit its key",
            self.cert.display()
        );
        Ok(Arc::new(certified.into()))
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

/// Adds a CA file to `roots`.
fn trust(path: &Path, mut roots: RootCertStore) -> Result<(Arc<RootCertStore>, Listed)> {
    let listed = certificates(path)?;
    for certificate in &listed {
        roots
            .add(certificate.clone())
            .with_context(|| format!("bad CA certificate in {}", path.display()))?;
    }
    Ok((Arc::new(roots), Listed(listed)))
}

/// A client's TLS settings. The files are read for each new connection, so they may be rotated.
#[derive(Clone, Debug, Default)]
pub struct TlsFiles {
    /// With none, the system's.
    pub ca: Option<PathBuf>,
    /// `ca` adds to the system's, where it would otherwise replace them.
    pub keeps_system_roots: bool,
    pub identity: Option<Identity>,
}

impl TlsFiles {
    /// The server's certificate may have one of `other_names` in place of the one that is dialled.
    pub fn load(&self, other_names: &[ServerName<'static>]) -> Result<ClientConfig> {
        let (roots, listed) = match &self.ca {
            None => (SYSTEM_ROOTS.clone(), Listed(Vec::new())),
            Some(ca) if self.keeps_system_roots => trust(ca, RootCertStore::clone(&SYSTEM_ROOTS))?,
            Some(ca) => trust(ca, RootCertStore::empty())?,
        };
        let verifier = ServerVerifier {
            roots,
            listed,
            other_names: other_names.to_vec(),
            algorithms: crypto().signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.load()?),
            None => builder.with_no_client_auth(),
        })
    }

    /// The server's certificate must have one of `hosts`. It is told the first that is no address.
    pub async fn secure(&self, stream: Stream, hosts: &[&str], alpn: &[&[u8]]) -> Result<Stream> {
        let names = hosts
            .iter()
            .filter_map(|host| ServerName::try_from(*host).ok());
        let mut names: Vec<_> = names.map(|name| name.to_owned()).collect();
        names.sort_by_key(|name| matches!(name, ServerName::IpAddress(_)));
        let (name, others) = names
            .split_first()
            .with_context(|| format!("no certificate can have the name {hosts:?}"))?;
        let mut config = self.load(others)?;
        config.alpn_protocols = alpn.iter().map(|protocol| protocol.to_vec()).collect();
        let connector = TlsConnector::from(Arc::new(config));
        Ok(Box::new(connector.connect(name.clone(), stream).await?))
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
            let (roots, listed) = trust(path, RootCertStore::empty())?;
            let usual = WebPkiClientVerifier::builder_with_provider(roots, crypto()).build()?;
            Arc::new(ClientVerifier { usual, listed })
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(identity.load()?);
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(config)
}
