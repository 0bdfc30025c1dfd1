//! The shipped Envoy configs and rules, as several files of tests set them up.

use sha2::{Digest, Sha256};

use super::certs::Certs;
use super::envoy::{Envoy, edit};
use super::process::repo_text;
use super::redis::RedisServer;
use super::weir::Weir;
use super::weir::*;

pub const ANN: &[(&str, &str)] = &[("x-user-id", "ann")];

pub const AUTHENTICATION: &str =
    "# Your authentication filter goes here, and sets x-user-id and x-plan.";

pub struct Stack {
    pub envoy: Envoy,
    pub weir: Weir,
    pub redis: RedisServer,
}

impl Stack {
    pub async fn shipped() -> Self {
        Self::start(
            &repo_text("envoy/envoy.yaml"),
            &repo_text("config/api.yaml"),
        )
        .await
    }

    pub async fn start(config: &str, rules: &str) -> Self {
        let redis = RedisServer::start().await;
        let weir = Weir::start(rules, &["--redis", &redis.url()]).await;
        Self {
            envoy: Envoy::start(config, weir.grpc_port).await,
            weir,
            redis,
        }
    }
}

pub const KEY_1: &[(&str, &str)] = &[("x-api-key", "key-1")];

pub fn key_line(key: &str, fields: &str) -> String {
    format!(
        "      - {{sha256: {}, {fields}}}\n",
        hex::encode(Sha256::digest(key))
    )
}

pub fn keys(lines: &[String]) -> String {
    format!(
        "domain: edge\nauthz:\n  api_keys:\n    keys:\n{}",
        lines.concat()
    )
}

pub fn edge_rules(edits: &[(&str, &str)]) -> String {
    edits
        .iter()
        .fold(repo_text("config/edge.yaml"), |rules, (from, to)| {
            edit(&rules, from, to)
        })
}

pub async fn start_ext_authz(config: &str, rules: &str, args: &[&str]) -> (Envoy, Weir) {
    let acme = [
        key_line("key-1", "id: one, account: acme, plan: pro"),
        key_line("key-2", "id: two, account: acme, plan: pro"),
    ];
    let folder = folder_with(&[
        ("config/edge.yaml", rules),
        ("config/keys.yaml", &keys(&acme)),
        ("config/api.yaml", &repo_text("config/api.yaml")),
    ]);
    let weir = Weir::start_in(folder, args).await;
    (Envoy::start(config, weir.grpc_port).await, weir)
}

pub const ISTIO: &str = "outbound|8081||ratelimit.default.svc.cluster.local";

pub const CONTOUR: &str = "extension/projectcontour/ratelimit";

/// The shipped config with Weir's cluster renamed.
pub fn envoy_config(cluster: &str, tls: Option<&Certs>) -> String {
    let config = edit(
        &repo_text("envoy/envoy.yaml"),
        "cluster_name: weir",
        &format!("cluster_name: '{cluster}'"),
    );
    let socket = tls.map(|certs| {
        let kind = "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext";
        let context = format!("{{validation_context: {{trusted_ca: {{filename: {}}}}}}}", certs.path("ca.pem"));
        // With no SNI and no ALPN, as Envoy Gateway has it.
        format!(
            "\n      transport_socket: {{name: tls, typed_config: {{'@type': {kind}, common_tls_context: {context}}}}}"
        )
    });
    edit(
        &config,
        "- name: weir",
        &format!("- name: '{cluster}'{}", socket.unwrap_or_default()),
    )
}
