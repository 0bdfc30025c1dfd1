use std::fs;
use std::path::Path;
use std::process::Command;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair,
    PKCS_ECDSA_P256_SHA256,
};
use tempfile::TempDir;
use weir::{Identity, TlsFiles};

use super::weir::run;

/// A private CA, with `ca.pem`, and a `.pem` and `.key` for `server` and for `client`.
pub struct Certs(TempDir);

pub fn openssl(args: &str) {
    let (code, output) = run(Command::new("openssl").args(args.split(' ')));
    assert_eq!(code, 0, "{output}");
}

impl Certs {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params
            .distinguished_name
            .push(DnType::CommonName, "test CA");
        let ca = CertifiedIssuer::self_signed(
            params,
            KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap(),
        )
        .unwrap();
        fs::write(folder.path().join("ca.pem"), ca.pem()).unwrap();
        fs::write(folder.path().join("ca.key"), ca.key().serialize_pem()).unwrap();
        for name in ["server", "client"] {
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap();
            let params =
                CertificateParams::new(["localhost".to_owned(), "127.0.0.1".to_owned()]).unwrap();
            fs::write(
                folder.path().join(format!("{name}.pem")),
                params.signed_by(&key, &ca).unwrap().pem(),
            )
            .unwrap();
            fs::write(
                folder.path().join(format!("{name}.key")),
                key.serialize_pem(),
            )
            .unwrap();
        }
        Self(folder)
    }

    /// Adds `NAME.pem` and `NAME.key` for `localhost`, as the usual one-liner makes them: marked as a CA.
    pub fn self_signed(&self, name: &str) -> [String; 2] {
        let [cert, key] = ["pem", "key"].map(|end| self.path(&format!("{name}.{end}")));
        openssl(&format!(
            "req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {cert} -subj /CN={name} -addext subjectAltName=DNS:localhost"
        ));
        [cert, key]
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    pub fn client(&self) -> TlsFiles {
        let identity = Identity {
            cert: self.path("client.pem").into(),
            key: self.path("client.key").into(),
        };
        TlsFiles {
            ca: Some(self.path("ca.pem").into()),
            identity: Some(identity),
            ..TlsFiles::default()
        }
    }

    pub fn copy_to(&self, other: &Self) {
        for file in fs::read_dir(&self.0).unwrap().map(Result::unwrap) {
            fs::copy(
                file.path(),
                Path::new(&other.path("")).join(file.file_name()),
            )
            .unwrap();
        }
    }
}
