//! The shipped Envoy configs on an older Envoy, on IPv6, and with the changes that people make.

use crate::support::envoy::{App, Envoy, edit};
use crate::support::process::{Process, free_port, repo_text};
use crate::support::redis::RedisServer;
use crate::support::shipped::{ANN, AUTHENTICATION, Stack};
use crate::support::weir::{Weir, folder_with, http};
use crate::support::{eventually, rules};

#[tokio::test]
#[ignore = "needs Envoy 1.36 and redis-server"]
async fn the_oldest_envoy_limits_and_returns_leases_even_with_no_timeout() {
    let redis = RedisServer::start().await;
    let weir = Weir::start(&repo_text("config/api.yaml"), &["--redis", &redis.url()]).await;
    let config = edit(&repo_text("envoy/envoy.yaml"), "timeout: 5s", "timeout: 0s");
    let config = edit(&config, "value: 50ms}", "value: 30s}");
    let envoy = Envoy::launch("envoy-1.36", axum::Router::new(), &config, weir.grpc_port).await;
    let statuses = envoy.burst(&vec!["/login".into(); 50], ANN).await;
    let count = |wanted| statuses.iter().filter(|status| **status == wanted).count();
    assert_eq!((count(200), count(429)), (5, 45));
    assert_eq!(
        weir.metric(r#"weir_decisions_total outcome="local_"#).await,
        0.0
    );

    let tokens = "budget=tokens,user=ann";
    let before = weir.left("api", tokens).await;
    assert_eq!(envoy.status("/chat?7", ANN).await, 200);
    weir.until_left("api", tokens, before - 7).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_huge_request_id_causes_no_error() {
    let shipped = repo_text("envoy/envoy.yaml");
    let roomy = "max_request_headers_kb: 96\n                preserve_external_request_id: true";
    let shipped = edit(&shipped, "max_request_headers_kb: 32", roomy);
    for config in [
        edit(&shipped, "(x-request-id):128%", "(x-request-id)%"),
        shipped,
    ] {
        let Stack { envoy, .. } = &Stack::start(&config, &repo_text("config/api.yaml")).await;
        let headers = format!("x-user-id: ann\r\nx-request-id: {}\r\n", "~".repeat(95_000));
        for call in 0..7 {
            let status = envoy.raw_status("/login", headers.as_bytes()).await;
            assert_eq!(status, if call < 5 { 200 } else { 429 });
        }
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn the_documented_second_filter_fails_closed_and_charges_once() {
    let page = repo_text("docs/deploy.md");
    let start = page.find("- name: strict_limits").unwrap();
    let filter = page[start..].split("```").next().unwrap();
    let indented = filter.trim_end().replace('\n', &format!("\n{:18}", ""));
    let config = edit(
        &repo_text("envoy/envoy.yaml"),
        "failure_mode_deny: true",
        "failure_mode_deny: false",
    );
    let rules = rules(&[
        "key: user, rate_limit: {unit: hour, requests_per_unit: 9}",
        "key: strict, descriptors: [{key: remote_address, rate_limit: {unit: hour, requests_per_unit: 2}}]",
    ]);
    let mut weir = Weir::start(&rules, &[]).await;
    let envoy = Envoy::start(&edit(&config, AUTHENTICATION, &indented), weir.grpc_port).await;
    for status in [200, 200, 429] {
        assert_eq!(envoy.status("/pay", ANN).await, status);
    }
    assert_eq!(weir.left("api", "user=ann").await, 7);
    weir.process.kill();
    assert_eq!(
        [
            envoy.status("/pay", ANN).await,
            envoy.status("/", ANN).await
        ],
        [503, 200]
    );
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn the_image_and_the_sidecar_work_on_ipv6() {
    let redis = RedisServer::with("bind 127.0.0.1 ::1").await;
    let dockerfile = repo_text("deploy/Dockerfile");
    let image_http = dockerfile
        .split_whitespace()
        .find_map(|word| word.strip_prefix("WEIR_HTTP="));
    let (folder, app, ports) = (
        folder_with(&[]),
        App::start(axum::Router::new()),
        [free_port(), free_port()],
    );
    let socket = folder.path().join("grpc.sock").display().to_string();
    let args = format!(
        "--redis redis://[::1]:{} --grpc unix:{socket} --http {}",
        redis.port,
        edit(image_http.unwrap(), "8080", &ports[0].to_string())
    );
    let _weir = Weir::start(
        &repo_text("deploy/kubernetes/rules.yaml"),
        &Vec::from_iter(args.split(' ')),
    )
    .await;
    let config = edit(
        &repo_text("deploy/kubernetes/envoy.yaml"),
        "/run/weir/grpc.sock",
        &socket,
    );
    let config = edit(
        &config,
        "port_value: 10000}",
        &format!("port_value: {}}}", ports[1]),
    );
    let config = edit(
        &config,
        "port_value: 3000}",
        &format!("port_value: {}}}", app.port),
    );
    let mut envoy = std::process::Command::new("envoy");
    let _envoy = Process::start(envoy.args([
        "--disable-hot-restart",
        "--concurrency",
        "1",
        "--config-yaml",
        &config,
    ]));
    for host in ["[::1]", "127.0.0.1"] {
        for (port, path) in [(ports[0], "ready"), (ports[1], "")] {
            let get = || http().get(format!("http://{host}:{port}/{path}")).send();
            eventually("it answers", async || {
                get().await.is_ok_and(|answer| answer.status() == 200)
            })
            .await;
        }
    }
    eventually("each address is counted", async || {
        redis.counters().len() >= 2
    })
    .await;
}
