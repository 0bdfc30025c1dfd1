//! TLS as people set it up.

use std::sync::Arc;

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_client::RateLimitServiceClient;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::AsyncReadExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use weir::{Identity, Outcome, TlsFiles};

use crate::support::certs::{Certs, openssl};
use crate::support::collector::Collector;
use crate::support::process::{free_port, listener};
use crate::support::ratelimit::{launch, start};
use crate::support::redis::{RedisServer, lone_node};
use crate::support::rig::*;
use crate::support::weir::*;
use crate::support::{eventually, per_hour};

fn redis_tls(port: u16, [cert, key]: &[String; 2], client_ca: &str) -> String {
    format!(
        "tls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {client_ca}"
    )
}

fn files(ca: &str, [cert, key]: &[String; 2]) -> TlsFiles {
    TlsFiles {
        ca: Some(ca.into()),
        identity: Some(Identity {
            cert: cert.into(),
            key: key.into(),
        }),
        ..TlsFiles::default()
    }
}

async fn weir_with(variables: &str) -> Weir {
    launch(
        folder_with(&[("config/a.yaml", &per_hour(1))]),
        command(),
        variables,
    )
    .await
}

/// `None` if Redis has counted a call.
async fn mistake(url: String, tls: TlsFiles) -> Option<String> {
    let rig = Rig::on_urls(&[url], &per_hour(9), |setup| setup.redis[0].tls = tls).await;
    if rig.ask("user=ann").await.outcome() == Outcome::Allowed {
        return None;
    }
    let mistake = || rig.limiter.counters().backends().swap_remove(0).mistake;
    eventually(
        &format!("{:?} is taken for a mistake", rig.failure()),
        async || mistake().is_some(),
    )
    .await;
    mistake()
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn a_self_signed_certificate_may_be_its_own_ca_and_is_still_verified() {
    let (certs, port) = (Certs::new(), free_port());
    let [server, client, stranger] =
        ["redis", "weir", "stranger"].map(|name| certs.self_signed(name));
    let _redis = RedisServer::with(&redis_tls(port, &server, &client[0])).await;
    let at = |host| format!("rediss://{host}:{port}");
    assert_eq!(
        mistake(at("localhost"), files(&server[0], &client)).await,
        None
    );
    for (host, tls, cause) in [
        (
            "localhost",
            files(&stranger[0], &client),
            "invalid peer certificate",
        ),
        (
            "127.0.0.1",
            files(&server[0], &client),
            "not valid for name",
        ),
        ("localhost", files(&server[0], &stranger), "alert"),
    ] {
        let said = mistake(at(host), tls).await.unwrap();
        assert!(said.contains(cause), "{said}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn an_expired_one_is_refused_and_a_clients_of_version_1_is_shown() {
    let certs = Certs::new();
    let [cert, key] = certs.self_signed("redis");
    let [expired, request, old] =
        ["expired.pem", "old.csr", "old.pem"].map(|name| certs.path(name));
    openssl(&format!(
        "x509 -in {cert} -signkey {key} -days -1 -out {expired}"
    ));
    openssl(&format!(
        "req -new -key {key} -subj /CN=weir -out {request}"
    ));
    openssl(&format!(
        "x509 -req -in {request} -CA {cert} -CAkey {key} -out {old}"
    ));
    let mistake_with = async |served: &String| {
        let port = free_port();
        let _redis =
            RedisServer::with(&redis_tls(port, &[served.clone(), key.clone()], &cert)).await;
        mistake(
            format!("rediss://localhost:{port}"),
            files(served, &[old.clone(), key.clone()]),
        )
        .await
    };
    assert_eq!(mistake_with(&cert).await, None);
    let said = mistake_with(&expired).await.unwrap();
    assert!(said.to_lowercase().contains("expired"), "{said}");
}

#[tokio::test]
#[ignore = "needs openssl"]
async fn a_client_of_weirs_may_have_a_self_signed_certificate() {
    let certs = Certs::new();
    let [server, client, stranger] =
        ["weir", "envoy", "stranger"].map(|name| certs.self_signed(name));
    let flags = [
        "--grpc-cert",
        &server[0],
        "--grpc-key",
        &server[1],
        "--grpc-client-ca",
        &client[0],
    ];
    let weir = Weir::start(&per_hour(1), &flags).await;
    for (identity, is_ok) in [(&client, true), (&stranger, false)] {
        let channel = channel(loopback(weir.grpc_port), Some(files(&server[0], identity)));
        let answer = RateLimitServiceClient::new(channel)
            .should_rate_limit(request("user=ann"))
            .await;
        assert_eq!(answer.is_ok(), is_ok);
    }
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn servers_announced_by_address_may_have_a_certificate_for_the_urls_name() {
    let certs = Certs::new();
    let (own, ports) = (
        certs.self_signed("redis"),
        [free_port(), free_port(), free_port()],
    );
    let tls = |index: usize| redis_tls(ports[index], &own, &own[0]);
    let bus = free_port();
    let _node = lone_node(&format!(
        "{}\ntls-cluster yes\ncluster-port {bus}\ncluster-announce-ip 127.0.0.1",
        tls(0)
    ))
    .await;
    let _master = RedisServer::with(&tls(1)).await;
    let config = format!(
        "{}\ntls-replication yes\nsentinel monitor main 127.0.0.1 {} 1",
        tls(2),
        ports[1]
    );
    let _sentinel = RedisServer::launch("redis-server", &config, &["--sentinel"]).await;
    for url in [
        format!("rediss://localhost:{}", ports[0]),
        format!("rediss+sentinel://localhost:{}/main", ports[2]),
    ] {
        assert_eq!(mistake(url, files(&own[0], &own)).await, None);
    }
}

#[tokio::test]
#[ignore = "needs redis-server and openssl"]
async fn as_ratelimit_a_ca_adds_to_the_systems_and_otherwise_replaces_them() {
    let (certs, port) = (Certs::new(), free_port());
    let [private, _] = certs.self_signed("private");
    let [cert, key, ca] = ["server.pem", "server.key", "ca.pem"].map(|name| certs.path(name));
    let redis =
        RedisServer::with(&(redis_tls(port, &[cert, key], &ca) + "\ntls-auth-clients no")).await;

    let variables =
        format!("SSL_CERT_FILE={ca} WEIR_REDIS=rediss://localhost:{port} WEIR_REDIS_CA={private}");
    weir_with(&variables)
        .await
        .until_metric("weir_store_misconfigured", 1.0)
        .await;

    let variables = format!(
        "SSL_CERT_FILE={ca} REDIS_URL=localhost:{port} REDIS_TLS=true REDIS_TLS_CACERT={private}"
    );
    start(Some(&per_hour(1)), &variables)
        .await
        .ask("user=ann")
        .await;
    assert_eq!(redis.counters().len(), 1);
}

#[tokio::test]
async fn spans_go_to_a_collector_with_a_private_ca() {
    let certs = Certs::new();
    let trace = async |protocol, port| {
        let weir = weir_with(&format!(
            "OTEL_BSP_SCHEDULE_DELAY=20 OTEL_EXPORTER_OTLP_CERTIFICATE={} OTEL_EXPORTER_OTLP_PROTOCOL={protocol}
             OTEL_EXPORTER_OTLP_ENDPOINT=https://localhost:{port}",
            certs.path("ca.pem")
        ))
        .await;
        weir.ask("user=ann").await;
        weir
    };
    let mut collector = Collector::start(Some(&certs));
    let _weir = trace("grpc", collector.port).await;
    assert!(collector.next_export().await.contains("weir.decide"));

    let (listener, port) = listener();
    let _weir = trace("http/protobuf", port).await;
    let chain = CertificateDer::from_pem_file(certs.path("server.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(certs.path("server.key")).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(
        rustls::crypto::aws_lc_rs::default_provider().into(),
    )
    .with_safe_default_protocol_versions()
    .unwrap()
    .with_no_client_auth();
    let acceptor = TlsAcceptor::from(Arc::new(config.with_single_cert(vec![chain], key).unwrap()));
    let (socket, _) = timeout(PATIENT, listener.accept()).await.unwrap().unwrap();
    let mut start = [0; 15];
    acceptor
        .accept(socket)
        .await
        .unwrap()
        .read_exact(&mut start)
        .await
        .unwrap();
    assert_eq!(&start, b"POST /v1/traces");
}

#[tokio::test]
async fn mutual_tls_follows_its_files() {
    let (served, first, second) = (Certs::new(), Certs::new(), Certs::new());
    first.copy_to(&served);
    let [cert, key, ca] = ["server.pem", "server.key", "ca.pem"].map(|file| served.path(file));
    let flags = [
        "--grpc-cert",
        &cert,
        "--grpc-key",
        &key,
        "--grpc-client-ca",
        &ca,
    ];
    let weir = Weir::start(&per_hour(1), &flags).await;
    let is_served = async |tls| {
        let mut client = RateLimitServiceClient::new(channel(loopback(weir.grpc_port), tls));
        client.should_rate_limit(request("user=ann")).await.is_ok()
    };
    assert!(is_served(Some(first.client())).await);
    for identity in [None, second.client().identity] {
        assert!(
            !is_served(Some(TlsFiles {
                identity,
                ..first.client()
            }))
            .await
        );
    }
    assert!(!is_served(None).await);
    for (name, is_ok) in [("localhost", true), ("another.example", false)] {
        let flags = [&flags[..], &["--grpc-client-name", name]].concat();
        let picky = Weir::start(&per_hour(1), &flags).await;
        let mut client =
            RateLimitServiceClient::new(channel(loopback(picky.grpc_port), Some(first.client())));
        assert_eq!(
            client.should_rate_limit(request("user=ann")).await.is_ok(),
            is_ok
        );
    }

    std::fs::write(&key, "half a key").unwrap();
    eventually("the bad key is refused", async || {
        weir.process.output().contains("last good TLS")
    })
    .await;
    assert!(is_served(Some(first.client())).await);
    second.copy_to(&served);
    eventually("the new certificates are served", async || {
        is_served(Some(second.client())).await
    })
    .await;
    assert!(
        !is_served(Some(TlsFiles {
            identity: first.client().identity,
            ..second.client()
        }))
        .await
    );
}
