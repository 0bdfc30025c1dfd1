//! The shipped Envoy config and the shipped rules, in a real Envoy, on a real Redis.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::envoy::{Envoy, edit, header};
use crate::support::eventually;
use crate::support::process::repo_text;
use crate::support::redis::RedisServer;
use crate::support::weir::Weir;

const ANN: &[(&str, &str)] = &[("x-user-id", "ann")];

struct Stack {
    envoy: Envoy,
    weir: Weir,
    redis: RedisServer,
}

impl Stack {
    async fn shipped() -> Self {
        Self::start(
            &repo_text("envoy/envoy.yaml"),
            &repo_text("config/api.yaml"),
        )
        .await
    }

    async fn start(config: &str, rules: &str) -> Self {
        let redis = RedisServer::start().await;
        let weir = Weir::start(rules, &["--redis", &redis.url()]).await;
        Self {
            envoy: Envoy::start(config, weir.grpc_port).await,
            weir,
            redis,
        }
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn the_sixth_login_gets_429() {
    let Stack { envoy, .. } = &Stack::shipped().await;
    for left in (0..5).rev() {
        let response = envoy.get("/login", ANN).await;
        assert_eq!(
            (response.status().as_u16(), header(&response, "retry-after")),
            (200, None)
        );
        assert_eq!(header(&response, "x-ratelimit-limit").unwrap(), "5");
        assert_eq!(
            header(&response, "x-ratelimit-remaining").unwrap(),
            left.to_string()
        );
        assert_eq!(
            header(&response, "content-type").unwrap(),
            "text/plain; charset=utf-8"
        );
    }
    let response = envoy.get("/login", ANN).await;
    assert_eq!(
        (
            response.status().as_u16(),
            header(&response, "content-type").unwrap()
        ),
        (429, "application/json".into())
    );
    let retry: u64 = header(&response, "retry-after").unwrap().parse().unwrap();
    assert!(
        (1..=60).contains(&retry) && header(&response, "x-ratelimit-reset").unwrap().len() == 10
    );
    assert_eq!(
        response.json::<Value>().await.unwrap(),
        json!({"error": "Rate limit exceeded", "retry_after": retry})
    );

    for path in ["/login?x=1", "//login", "/x/../login", "/%6cogin"] {
        assert_eq!(
            envoy.raw_status(path, b"x-user-id: ann\r\n").await,
            429,
            "{path}"
        );
    }
    assert_eq!(envoy.status("/login", &[("x-user-id", "bob")]).await, 200);
    assert_eq!(
        header(&envoy.get("/search", ANN).await, "x-ratelimit-remaining").unwrap(),
        "94"
    );
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_caller_with_no_user_is_limited_by_its_true_address() {
    let Stack { envoy, weir, .. } = &Stack::shipped().await;
    for call in 0..7 {
        let status = envoy
            .status(
                "/login",
                &[("x-forwarded-for", &format!("203.0.113.{call}"))],
            )
            .await;
        assert_eq!(status, if call < 5 { 200 } else { 429 });
    }
    assert_eq!(envoy.status("/login", &[("x-user-id", "")]).await, 429);
    assert_eq!(
        header(&envoy.get("/", &[]).await, "x-ratelimit-limit").unwrap(),
        "60"
    );
    assert_eq!(weir.metric("weir_unmatched_total").await, 0.0);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn odd_header_bytes_are_limited_like_any_others() {
    let Stack { envoy, .. } = &Stack::shipped().await;
    for user in [vec![0xFF], vec![b'x'; 58_000]] {
        let line = [b"x-user-id: ", &user[..], b"\r\n"].concat();
        for call in 0..6 {
            assert_eq!(
                envoy.raw_status("/login", &line).await,
                if call < 5 { 200 } else { 429 }
            );
        }
    }
    assert_eq!(envoy.stat("cluster.app.ratelimit.error").await, 0);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_plan_counts_only_when_authentication_sets_it() {
    let marker = "# Your authentication filter goes here, and sets x-user-id and x-plan.";
    let lua = "function envoy_on_request(r) if r:headers():get('x-paid') then r:headers():replace('x-plan', 'pro') end end";
    let kind = "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua";
    let filter = format!(
        r#"- {{name: auth, typed_config: {{"@type": {kind}, default_source_code: {{inline_string: "{lua}"}}}}}}"#
    );
    let Stack { envoy, .. } = &Stack::start(
        &edit(&repo_text("envoy/envoy.yaml"), marker, &filter),
        &repo_text("config/api.yaml"),
    )
    .await;
    for (claim, limit) in [(("x-plan", "pro"), "100"), (("x-paid", "yes"), "1000")] {
        assert_eq!(
            header(&envoy.get("/", &[ANN[0], claim]).await, "x-ratelimit-limit").unwrap(),
            limit
        );
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_missing_identity_gets_401() {
    let Stack { envoy, .. } = &Stack::shipped().await;
    let response = envoy.get("/chat", &[]).await;
    assert_eq!(
        (response.status().as_u16(), header(&response, "retry-after")),
        (401, None)
    );
    assert_eq!(
        response.json::<Value>().await.unwrap(),
        json!({"error": "Authentication required"})
    );
    assert_eq!(envoy.status("/chat", ANN).await, 200);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn tokens_are_charged_after_the_response() {
    let Stack { envoy, weir, .. } = &Stack::shipped().await;
    for (used, total) in [(900, 900.0), (500, 1400.0)] {
        assert_eq!(envoy.status(&format!("/chat?{used}"), ANN).await, 200);
        weir.until_metric(r#"weir_cost_total rule="tokens""#, total)
            .await;
    }
    assert_eq!(envoy.status("/chat?1", ANN).await, 429);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn only_a_request_that_held_a_slot_frees_one() {
    let rules = edit(&repo_text("config/api.yaml"), "lease: 60s", "lease: 1h");
    let Stack { envoy, weir, .. } = &Stack::start(&repo_text("envoy/envoy.yaml"), &rules).await;
    envoy.app.hold.send_replace(true);
    let mut exports: Vec<_> = (0..3)
        .map(|_| tokio::spawn(envoy.request("/export", ANN).send()))
        .collect();
    envoy.app.until_exports(3).await;
    for _ in 0..5 {
        assert_eq!(envoy.status("/export", ANN).await, 429);
    }
    let free_slots = async || {
        let mut message = crate::support::weir::request("path=/export,user=ann");
        message.descriptors[0].hits_addend = Some(Default::default());
        weir.client()
            .should_rate_limit(message)
            .await
            .unwrap()
            .into_inner()
            .statuses[0]
            .limit_remaining
    };
    assert_eq!(free_slots().await, 0);

    exports.pop().unwrap().abort();
    eventually("a client that left frees its slot", async || {
        free_slots().await == 1
    })
    .await;
    envoy.app.hold.send_replace(false);
    for export in exports {
        assert_eq!(export.await.unwrap().unwrap().status(), 200);
    }
    eventually("the finished requests free theirs", async || {
        free_slots().await == 3
    })
    .await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn the_deny_policy_gives_503() {
    let rules = edit(
        &repo_text("config/api.yaml"),
        "name: login,",
        "name: login, on_store_failure: deny,",
    );
    let mut stack = Stack::start(&repo_text("envoy/envoy.yaml"), &rules).await;
    stack.redis.process.kill();
    let response = stack.envoy.get("/login", ANN).await;
    assert_eq!(
        (
            response.status().as_u16(),
            header(&response, "retry-after").unwrap()
        ),
        (503, "1".into())
    );
    assert_eq!(
        response.json::<Value>().await.unwrap(),
        json!({"error": "Service temporarily unavailable. Please try again."})
    );
    assert_eq!(stack.envoy.status("/search", ANN).await, 200);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn no_call_fails_in_a_rolling_restart() {
    let redis = RedisServer::start().await;
    let rules = crate::support::per_hour(1_000_000);
    let start = async || Weir::start(&rules, &["--redis", &redis.url()]).await;
    let mut replicas = [start().await, start().await];
    let endpoint =
        "- endpoint: {address: {socket_address: {address: weir.localhost, port_value: 8081}}}";
    let both = format!(
        "{endpoint}\n              {}",
        endpoint.replace("8081", &replicas[1].grpc_port.to_string())
    );
    let config = edit(&repo_text("envoy/envoy.yaml"), endpoint, &both);
    let envoy = Envoy::start(
        &edit(
            &config,
            "failure_mode_deny: false",
            "failure_mode_deny: true",
        ),
        replicas[0].grpc_port,
    )
    .await;

    let done = AtomicBool::new(false);
    let traffic = async || {
        let mut calls = 0;
        while !done.load(Ordering::SeqCst) {
            assert_eq!(envoy.status("/", ANN).await, 200);
            calls += 1;
        }
        calls
    };
    let restarts = async {
        for replica in &mut replicas {
            replica.process.signal(Signal::SIGTERM);
            assert!(replica.process.exit_status().await.success());
            replica.start_again().await;
            eventually("Envoy uses it again", async || {
                replica.metric("weir_decisions_total").await > 0.0
            })
            .await;
        }
        done.store(true, Ordering::SeqCst);
    };
    let (first, second, ()) = tokio::join!(traffic(), traffic(), restarts);
    assert_eq!(
        replicas[0].ask("user=ann").await.statuses[0].limit_remaining,
        1_000_000 - first - second - 1
    );
}
