//! From a request to its answer.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::routing::post;
use bytes::Bytes;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::{ANN, admitted, per_hour, per_user};
use crate::support::envoy::{Envoy, edit, header};
use crate::support::eventually;
use crate::support::jwt::{KEY, key_set, token};
use crate::support::module::{ENVOYS, Module, Setup};
use crate::support::process::repo_text;
use crate::support::proxy::{Link, Proxy};
use crate::support::redis::RedisServer;
use crate::support::shipped::{KEY_1, key_line};
use crate::support::weir::{Weir, get, loopback};

#[tokio::test]
#[ignore = "needs envoy"]
async fn the_shipped_files_take_keys_and_verified_claims_and_no_clients_word() {
    let keys = format!(
        "    keys:\n{}",
        key_line("key-1", "id: one, account: acme, plan: pro")
    );
    let mut setup = Setup::new(
        &edit(&repo_text("config/edge.yaml"), "    keys:\n", &keys),
        &[],
    );
    let claims = [("sub", "x-weir-account"), ("plan", "x-weir-plan")];
    let filter = json!({"name": "jwt", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        "providers": {"ours": {
            "local_jwks": {"inline_string": key_set()},
            "claim_to_headers": claims.map(|(claim, header)| json!({"claim_name": claim, "header_name": header})),
        }},
        "rules": [{"match": {"prefix": "/"}, "requires": {"allow_missing_or_failed": {}}}],
    }});
    setup.config = edit(
        &repo_text("envoy/module.yaml"),
        "# For JWTs, jwt_authn goes here",
        &format!("- {filter} #"),
    );
    let envoy = &setup.start().await.envoy;

    let forged = [("x-weir-account", "victim"), ("x-weir-plan", "pro")];
    assert_eq!(envoy.status("/", &forged).await, 401);
    let wrongly_signed = token(json!({"sub": "bob"}), &[8; 32]);
    assert_eq!(
        envoy
            .status("/", &[("authorization", &wrongly_signed)])
            .await,
        401
    );

    let seen = envoy
        .get("/", &[KEY_1[0], forged[0]])
        .await
        .text()
        .await
        .unwrap();
    assert!(
        seen.contains("x-weir-account: acme\n")
            && !seen.contains("key-1")
            && !seen.contains("victim"),
        "{seen}"
    );
    for (claims, limit) in [
        (json!({"sub": "bob"}), "100"),
        (json!({"sub": "eve", "plan": "pro"}), "1000"),
    ] {
        let response = envoy
            .get("/", &[("authorization", &token(claims, KEY)), forged[1]])
            .await;
        assert_eq!(header(&response, "x-ratelimit-limit").unwrap(), limit);
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_route_has_its_own_domain_context_and_cost() {
    let other = "domain: other
authz: {anonymous: allow, descriptors: [[remote_address, 'context:tier']]}
descriptors:
  - key: remote_address
    descriptors:
      - {key: tier, value: '2', rate_limit: {unit: hour, requests_per_unit: 20}, metadata: {region: {name: eu}}}
";
    let left = async |envoy: &Envoy, path| {
        header(&envoy.get(path, ANN).await, "x-ratelimit-remaining").unwrap()
    };
    let rules = format!("{}---\n{other}", per_hour(100));
    let envoy = &Module::start(&rules, &["cost: 2"]).await.envoy;
    assert_eq!(
        [left(envoy, "/").await, left(envoy, "/SEARCH").await],
        ["98", "93"]
    );

    for program in ENVOYS {
        let mut setup = Setup::new(&rules, &["context: {tier: 1}"]);
        setup.program = program;
        setup.config = edit(
            &setup.config,
            "{cost: 5}",
            "{domain: other, context: {tier: 2}, cost: 3}",
        );
        setup.config = edit(
            &setup.config,
            "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%",
            "%DYNAMIC_METADATA(weir.metadata.region:name)%",
        );
        let envoy = &setup.start().await.envoy;
        assert_eq!(
            [left(envoy, "/").await, left(envoy, "/search").await],
            ["99", "17"],
            "{program}"
        );
        let seen = envoy.get("/search", ANN).await.text().await.unwrap();
        assert!(seen.contains("x-forwarded-for: eu\n"), "{seen}");
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_later_filter_can_give_the_true_cost() {
    let rules = per_user("unit: hour, requests_per_unit: 1000, reserve: 100");
    let mut setup = Setup::new(
        &rules,
        &["settle_metadata: {namespace: usage, key: tokens}"],
    );
    let filter = json!({"name": "usage", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config",
        "response_rules": [{
            "header": "x-tokens-used", "remove": true,
            "on_header_present": {"metadata_namespace": "usage", "key": "tokens", "type": "NUMBER"},
        }],
    }});
    let router = "- name: envoy.filters.http.router";
    setup.config = edit(
        &setup.config,
        router,
        &format!("- {filter}\n{:18}{router}", ""),
    );
    let module = setup.start().await;
    module.until_serving().await;
    assert_eq!(module.envoy.status("/?250", ANN).await, 200);
    module.weir.until_left("api", "x-user=ann", 750).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_body_waits_with_its_headers() {
    let (redis, received) = (RedisServer::start().await, Arc::<AtomicUsize>::default());
    let mut setup = Setup::new(&per_hour(1), &[&format!("redis: {}", redis.url())]);
    let total = received.clone();
    let upload = move |body: Bytes| async move { _ = total.fetch_add(body.len(), SeqCst) };
    setup.app = setup
        .app
        .route("/upload", post(upload).layer(DefaultBodyLimit::disable()));
    let envoy = &setup.start().await.envoy;
    for (length, status) in [(5_000_000, 200), (10, 429)] {
        let request = envoy
            .post("/upload")
            .header("x-user", "ann")
            .body(vec![b'x'; length]);
        assert_eq!(request.send().await.unwrap().status(), status);
    }
    assert_eq!(received.load(SeqCst), 5_000_000);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_slot_that_is_granted_after_its_client_has_left_goes_back() {
    let redis = RedisServer::start().await;
    let proxy = Proxy::to(redis.port);
    let rules = per_user("algorithm: concurrency, max_in_flight: 1, lease: 1h");
    // So that the client surely leaves first.
    let module = Module::patient(&rules, &[&format!("redis: {}", proxy.url())]).await;
    assert_eq!(module.envoy.status("/", &[("x-user", "bob")]).await, 200);

    proxy.set(Link::DelayingReply(Duration::from_secs(2)));
    let mut client = loopback(module.envoy.port).connect().await.unwrap();
    client
        .write_all(b"GET /export HTTP/1.1\r\nhost: app\r\nx-user: ann\r\n\r\n")
        .await
        .unwrap();
    module.weir.until_left("api", "x-user=ann", 0).await;
    drop(client);
    module.weir.until_left("api", "x-user=ann", 1).await;
    assert_eq!(module.envoy.app.exports(), 0);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn clients_that_leave_at_any_moment_hold_nothing() {
    let redis = RedisServer::start().await;
    let rules = per_user("algorithm: concurrency, max_in_flight: 20, lease: 1h");
    let module = Module::start(&rules, &[&format!("redis: {}", redis.url())]).await;
    for client in 0..2000 {
        let mut stream = loopback(module.envoy.port).connect().await.unwrap();
        let request = b"POST / HTTP/1.1\r\nhost: app\r\nx-user: ann\r\ncontent-length: 2\r\n\r\nab";
        stream
            .write_all(&request[..request.len() - client % 2])
            .await
            .unwrap();
        std::thread::sleep(Duration::from_micros(client as u64 % 400));
        tokio::task::yield_now().await;
    }
    let decided = async || {
        module
            .weir
            .metric("weir_decisions_total rule=\"user\"")
            .await
    };
    eventually("many were decided", async || decided().await > 100.0).await;
    module.weir.until_left("api", "x-user=ann", 20).await;
    assert_eq!(admitted(&module.envoy, 3).await, 3);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn the_limit_holds_through_a_frozen_redis() {
    let redis = RedisServer::start().await;
    let module = Module::start(&per_hour(10), &[&format!("redis: {}", redis.url())]).await;
    assert_eq!(admitted(&module.envoy, 4).await, 4);
    redis.process.pause();
    assert_eq!(admitted(&module.envoy, 20).await, 6);
    redis.process.signal(nix::sys::signal::SIGCONT);
    module.weir.until_metric("weir_store_up", 1.0).await;
    module.weir.until_metric("weir_backlog_entries", 0.0).await;
    assert_eq!(admitted(&module.envoy, 5).await, 0);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_request_that_waits_for_redis_blocks_no_worker() {
    let redis = RedisServer::start().await;
    let module = Module::patient(&per_hour(10), &[&format!("redis: {}", redis.url())]).await;
    assert_eq!(admitted(&module.envoy, 1).await, 1);
    redis.process.pause();
    let waiting = tokio::spawn(module.envoy.request("/", ANN).send());
    eventually("Envoy has it", async || {
        module.envoy.stat("http.ingress.downstream_rq_active").await == 1
    })
    .await;
    // A wrong key needs no Redis here. With so many, some go to the same worker.
    for _ in 0..40 {
        assert_eq!(
            module.envoy.status("/", &[("x-api-key", "wrong")]).await,
            401
        );
    }
    assert!(!waiting.is_finished());
    redis.process.signal(nix::sys::signal::SIGCONT);
    assert_eq!(waiting.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_request_that_is_held_holds_up_no_other() {
    let rules =
        per_user("algorithm: leaky_bucket, window: 50s, requests_per_unit: 1, max_delay: 60s");
    let module = Module::start(&rules, &[]).await;
    assert_eq!(admitted(&module.envoy, 1).await, 1);
    let held = tokio::spawn(module.envoy.request("/", ANN).send());
    module
        .weir
        .until_metric("weir_decisions_total rule=\"user\"", 2.0)
        .await;
    for user in 0..20 {
        assert_eq!(
            module
                .envoy
                .status("/", &[("x-user", &user.to_string())])
                .await,
            200
        );
    }
    assert!(!held.is_finished());
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_panic_refuses_one_request_and_a_dead_task_starts_weir_again() {
    let redis = RedisServer::start().await;
    let module = Module::patient(&per_hour(5), &[&format!("redis: {}", redis.url())]).await;
    let envoy = &module.envoy;
    assert_eq!(envoy.status("/", &[("x-weir-panic", "now")]).await, 503);
    assert_eq!(admitted(envoy, 2).await, 2);

    envoy.get("/", &[("x-weir-panic", "in a task")]).await;
    eventually("Weir has started twice", async || {
        envoy.process.output().matches("rules loaded").count() == 2
    })
    .await;
    assert_eq!(admitted(envoy, 10).await, 3);
    module.until_serving().await;
    assert_eq!(module.weir.left("api", "x-user=ann").await, 0);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn it_counts_together_with_a_sidecar() {
    let redis = RedisServer::start().await;
    let module = Module::patient(&per_hour(5), &[&format!("redis: {}", redis.url())]).await;
    let sidecar = Weir::start(&per_hour(5), &["--redis", &redis.url()]).await;
    assert_eq!(admitted(&module.envoy, 2).await, 2);
    assert_eq!(
        sidecar.ask("x-user=ann").await.statuses[0].limit_remaining,
        2
    );
    assert_eq!(admitted(&module.envoy, 5).await, 2);
    sidecar.until_metric("weir_replicas", 2.0).await;
    let (_, top) = sidecar.run(&["top", "x-user=ann", "--json"]);
    let top: serde_json::Value = serde_json::from_str(&top).unwrap();
    assert_eq!(top["most_denied"][0]["count"], 3, "{top}");
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn rules_reload_and_the_pages_and_commands_work() {
    let Module { envoy, weir, .. } = &Module::start(&per_hour(2), &["audit_log: audit.log"]).await;
    assert_eq!(admitted(envoy, 3).await, 2);
    assert_eq!(
        weir.metric("weir_decisions_total outcome=\"denied\"").await,
        1.0
    );
    assert!(get(weir.admin_port, "/").await.1.contains("<title>"));
    assert_eq!(weir.run(&["reset", "api", "x-user=ann"]).0, 0);
    assert_eq!(admitted(envoy, 3).await, 2);

    fs::write(weir.path("config/rules.yaml"), per_hour(5)).unwrap();
    weir.until_metric("weir_reloads_total", 1.0).await;
    assert_eq!(admitted(envoy, 9).await, 3);
    let has_denial = || {
        fs::read_to_string(weir.path("audit.log"))
            .unwrap()
            .contains(r#""request_id":""#)
    };
    eventually(
        "the audit log has a denial with Envoy's request id",
        async || has_denial(),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_slot_from_before_such_a_restart_still_goes_back() {
    let redis = RedisServer::start().await;
    let rules = per_user("algorithm: concurrency, max_in_flight: 1, lease: 1h");
    let Module { envoy, weir, .. } =
        &Module::patient(&rules, &[&format!("redis: {}", redis.url())]).await;
    envoy.app.hold.send_replace(true);
    let export = tokio::spawn(envoy.request("/export", ANN).send());
    envoy.app.until_exports(1).await;
    envoy.get("/", &[("x-weir-panic", "in a task")]).await;
    eventually("Weir has started twice", async || {
        envoy.process.output().matches("serving").count() == 4
    })
    .await;
    assert_eq!(envoy.status("/", ANN).await, 429);
    envoy.app.hold.send_replace(false);
    assert_eq!(export.await.unwrap().unwrap().status(), 200);
    weir.until_left("api", "x-user=ann", 1).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_clients_next_request_never_overtakes_the_release_of_its_slot() {
    let redis = RedisServer::start().await;
    let rules = per_user("algorithm: concurrency, max_in_flight: 1");
    let module = Module::patient(&rules, &[&format!("redis: {}", redis.url())]).await;
    // Each on a new connection, and so on either of Envoy's workers.
    let headers = [ANN[0], ("connection", "close")];
    for request in 0..1500 {
        let response = module.envoy.request("/", &headers).send().await.unwrap();
        assert_eq!(response.status(), 200, "request {request}");
        response.bytes().await.unwrap();
    }
}
