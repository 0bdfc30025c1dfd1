//! Calls whose `:authority` is an Istio or Contour cluster name. More is in src/server/authority/.

use crate::support::certs::Certs;
use crate::support::envoy::{Envoy, edit};
use crate::support::per_hour;
use crate::support::process::repo_text;
use crate::support::weir::Weir;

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

#[tokio::test]
#[ignore = "needs envoy"]
async fn they_are_served_over_many_calls_plain_and_over_tls() {
    let certs = Certs::new();
    let tls_args = [
        "--grpc-cert",
        &certs.path("server.pem"),
        "--grpc-key",
        &certs.path("server.key"),
    ];
    for (cluster, tls) in [
        (ISTIO, None),
        (ISTIO, Some(&certs)),
        (CONTOUR, None),
        (CONTOUR, Some(&certs)),
    ] {
        let weir = Weir::start(&per_hour(250), if tls.is_some() { &tls_args } else { &[] }).await;
        let envoy = Envoy::start(&envoy_config(cluster, tls), weir.grpc_port).await;
        // Each call's request id is new, so the authority is evicted from the HPACK table and sent again.
        for call in 0..300 {
            assert_eq!(
                envoy.status("/", &[("x-user-id", "ann")]).await,
                if call < 250 { 200 } else { 429 },
                "{cluster}"
            );
        }
        assert_eq!(
            envoy
                .stat(&format!("cluster.{cluster}.health_check.failure"))
                .await,
            0
        );
    }
}
