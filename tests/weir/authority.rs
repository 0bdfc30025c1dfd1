//! Calls whose `:authority` is an Istio or Contour cluster name. More is in src/server/authority/.

use crate::support::certs::Certs;
use crate::support::envoy::Envoy;
use crate::support::per_hour;
use crate::support::shipped::{CONTOUR, ISTIO, envoy_config};
use crate::support::weir::Weir;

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
