//! Envoy's start, its updates, its hot restart and its end.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::sys::signal::{SIGHUP, SIGTERM};

use super::{ANN, admitted, per_hour, per_user};
use crate::support::envoy::{edit, header};
use crate::support::eventually;
use crate::support::module::{Module, Setup};
use crate::support::process::{Process, free_port};
use crate::support::redis::RedisServer;
use crate::support::weir::Weir;

async fn with_lds(rules: &str, settings: &[&str]) -> Module {
    let mut setup = Setup::new(rules, settings).patient();
    setup.has_lds = true;
    setup.args.extend(["--drain-time-s", "1"].map(String::from));
    let module = setup.start().await;
    module.until_serving().await;
    module
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn listener_updates_keep_the_counts_and_fail_no_request() {
    let module = with_lds(&per_hour(5), &[]).await;
    assert_eq!(admitted(&module.envoy, 3).await, 3);
    let is_done = AtomicBool::new(false);
    let updates = async {
        for update in 0..5 {
            let config = edit(
                &module.config,
                "stat_prefix: ingress",
                &format!("stat_prefix: v{update}"),
            );
            assert!(module.update_listener(&config).await);
        }
        is_done.store(true, SeqCst);
    };
    let load = async {
        let mut passed = admitted(&module.envoy, 5).await;
        while !is_done.load(SeqCst) {
            passed += admitted(&module.envoy, 1).await;
        }
        passed
    };
    assert_eq!(tokio::join!(updates, load).1, 2);
    assert_eq!(
        module
            .envoy
            .process
            .output()
            .matches("rules loaded")
            .count(),
        1
    );
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn new_settings_take_over_and_bad_ones_change_nothing() {
    let redis = RedisServer::start().await;
    let module = with_lds(
        &per_hour(5),
        &[&format!("redis: {}", redis.url()), "shadow: false"],
    )
    .await;
    let Module {
        envoy,
        weir,
        config,
    } = &module;
    assert_eq!(admitted(envoy, 6).await, 5);

    assert!(
        !module
            .update_listener(&edit(config, "shadow: false", "shadoww: true"))
            .await
    );
    envoy
        .process
        .until_logged("unknown setting `shadoww`: did you mean `shadow`?")
        .await;
    assert_eq!(admitted(envoy, 1).await, 0);

    assert!(
        module
            .update_listener(&edit(config, "shadow: false", "shadow: true"))
            .await
    );
    eventually("the new settings are in force", async || {
        admitted(envoy, 1).await == 1
    })
    .await;
    eventually("the new Weir has the ports", async || {
        envoy.process.output().matches("serving").count() == 4
    })
    .await;
    assert!(weir.metric("weir_decisions_total outcome=\"shadow\"").await >= 1.0);
    weir.until_metric("weir_replicas", 1.0).await;
}

/// Fifty hits that only the module knows of, and a sidecar to ask Redis through.
async fn with_unsent_hits(redis: &RedisServer) -> (Module, Weir) {
    let rules = per_user("unit: hour, requests_per_unit: 1000, consistency: eventual");
    let sidecar = Weir::start(&rules, &["--redis", &redis.url()]).await;
    let module = with_lds(
        &rules,
        &[&format!("redis: {}", redis.url()), "sync_interval: 1h"],
    )
    .await;
    assert_eq!(admitted(&module.envoy, 50).await, 50);
    assert!(sidecar.left("api", "x-user=ann").await > 950);
    (module, sidecar)
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn signals_are_envoys_and_its_end_loses_no_hit() {
    let redis = RedisServer::start().await;
    let (mut module, sidecar) = with_unsent_hits(&redis).await;
    let process = &mut module.envoy.process;
    process.signal(SIGHUP);
    process.until_logged("caught and eating SIGHUP").await;
    process.signal(SIGTERM);
    assert!(process.exit_status().await.success());
    assert_eq!(sidecar.left("api", "x-user=ann").await, 950);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn to_remove_the_filter_stops_weir_and_to_add_it_starts_it() {
    let redis = RedisServer::start().await;
    let (module, sidecar) = with_unsent_hits(&redis).await;
    let mut without: serde_json::Value =
        serde_yaml::from_str(&module.config.replace("do_not_close: true", "")).unwrap();
    let filters =
        "/static_resources/listeners/0/filter_chains/0/filters/0/typed_config/http_filters";
    without
        .pointer_mut(filters)
        .unwrap()
        .as_array_mut()
        .unwrap()
        .remove(0);
    assert!(module.update_listener(&without.to_string()).await);
    sidecar.until_left("api", "x-user=ann", 950).await;
    let is_closed =
        async || std::net::TcpStream::connect(("127.0.0.1", module.weir.http_port)).is_err();
    eventually("the port closes", is_closed).await;

    assert!(module.update_listener(&module.config).await);
    module.until_serving().await;
    let is_limited =
        async || header(&module.envoy.get("/", ANN).await, "x-ratelimit-limit").is_some();
    eventually("the limit applies again", is_limited).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_hot_restart_keeps_the_limit_and_hands_over_the_ports() {
    let redis = RedisServer::start().await;
    let mut setup = Setup::new(&per_hour(5), &[&format!("redis: {}", redis.url())]).patient();
    let id = free_port();
    let args = format!("--base-id {id} --drain-time-s 1 --parent-shutdown-time-s 2");
    setup.args = args.split(' ').map(String::from).collect();
    let mut successor = setup.command();
    let mut module = setup.start().await;
    module.until_serving().await;
    assert_eq!(admitted(&module.envoy, 3).await, 3);

    let successor =
        Process::start(successor.args(["--restart-epoch", "1", "--config-yaml", &module.config]));
    assert!(module.envoy.process.exit_status().await.success());
    successor
        .until_logged("Limits apply, and the http port opens once it is free")
        .await;
    assert_eq!(admitted(&module.envoy, 5).await, 2);
    module.until_serving().await;
    assert_eq!(
        module
            .weir
            .metric("weir_decisions_total outcome=\"denied\"")
            .await,
        3.0
    );
    let _ = std::fs::remove_file(format!("/dev/shm/envoy_shared_memory_{id}0"));
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn envoy_does_not_wait_for_a_mute_redis_and_requests_then_go_on_without_it() {
    let redis = RedisServer::start().await;
    redis.process.pause();
    let module = Setup::new(&per_hour(5), &[&format!("redis: {}", redis.url())])
        .start()
        .await;
    assert_eq!(admitted(&module.envoy, 8).await, 5);
    module.until_serving().await;
    assert_eq!(module.weir.metric("weir_store_up").await, 0.0);
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn envoy_does_not_wait_for_rules_and_nothing_passes_without_them() {
    let nobody = format!("rules: etcd://127.0.0.1:{}/weir/", free_port());
    let module = Setup::new("", &[&nobody]).start().await;
    for _ in 0..2 {
        let response = module.envoy.get("/", ANN).await;
        assert_eq!(
            (response.status().as_u16(), header(&response, "retry-after")),
            (503, Some("1".into()))
        );
    }
    module.envoy.process.until_logged("requests get 503").await;
}
