//! The shipped Envoy config and the shipped rules, in a real Envoy, on a real Redis.

use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::support::envoy::{Envoy, edit, header};
use crate::support::eventually;
use crate::support::jwt::{KEY, key_set, token};
use crate::support::process::repo_text;
use crate::support::redis::RedisServer;
use crate::support::shipped::{ANN, AUTHENTICATION, Stack};
use crate::support::weir::Weir;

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

    for path in [
        "/login?x=1",
        "//login",
        "/x/../login",
        "/%6cogin",
        "/login/",
        "/LOGIN",
        "/login;a",
    ] {
        assert_eq!(
            envoy.raw_status(path, b"x-user-id: ann\r\n").await,
            429,
            "{path}"
        );
    }
    assert_eq!(envoy.status("/login", &[("x-user-id", "Ann")]).await, 429);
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
    for user in [vec![0xFF], vec![b'x'; 30_000]] {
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
    let lua = "function envoy_on_request(r) if r:headers():get('x-paid') then r:headers():replace('x-plan', 'pro') end end";
    let kind = "type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua";
    let filter = format!(
        r#"- {{name: auth, typed_config: {{"@type": {kind}, default_source_code: {{inline_string: "{lua}"}}}}}}"#
    );
    let Stack { envoy, .. } = &Stack::start(
        &edit(&repo_text("envoy/envoy.yaml"), AUTHENTICATION, &filter),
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
    for call in ["GET /CHAT", "GET /%63hat/", "OPTIONS /chat"] {
        assert_eq!(envoy.raw_call(call, b"").await, 401, "{call}");
    }
    assert_eq!(envoy.raw_status("/x/..;/chat", b"").await, 401);
    assert_eq!(envoy.raw_status("/;a/chat", b"").await, 400);
    let preflight = b"origin: https://app.example\r\naccess-control-request-method: POST\r\n";
    assert_eq!(envoy.raw_call("OPTIONS /chat", preflight).await, 200);
    assert_eq!(envoy.raw_call("GET /chat", preflight).await, 401);
    assert_eq!(envoy.status("/help?a=/..;/chat", &[]).await, 200);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn tokens_are_reserved_and_then_settled() {
    let Stack { envoy, weir, .. } = &Stack::shipped().await;
    for (used, left) in [("100", 900), ("unknown", 500), ("450", 50)] {
        assert_eq!(envoy.status(&format!("/chat?{used}"), ANN).await, 200);
        weir.until_left("api", "budget=tokens,user=ann", left).await;
    }
    assert_eq!(envoy.status("/chat?1", ANN).await, 429);
    let at_once = envoy
        .burst(&vec!["/CHAT?400".into(); 30], &[("x-user-id", "bob")])
        .await;
    assert_eq!(at_once.iter().filter(|status| **status == 200).count(), 2);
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
    let envoy = Envoy::start(&config, replicas[0].grpc_port).await;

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
    let left = format!("\"remaining\": {}", 1_000_000 - first - second);
    eventually("each call is counted once", async || {
        replicas[0]
            .run(&["usage", "api", "user=ann", "--json"])
            .1
            .contains(&left)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_client_cannot_choose_its_user() {
    let Stack { envoy, .. } = &Stack::shipped().await;
    // From another machine, and through a proxy on this one.
    for (host, extra) in [(2, ""), (1, "x-forwarded-for: 203.0.113.9\r\n")] {
        for call in 0..10 {
            let headers = format!("{extra}x-user-id: u{call}\r\nx-trial-user: u{call}\r\n");
            let status = envoy
                .raw_call_from(host, "GET /login", headers.as_bytes())
                .await;
            assert_eq!(status, if call < 5 { 200 } else { 429 });
        }
    }
    let claims = [
        ANN[0],
        ("x_plan", "forged"),
        ("x.user.id", "forged"),
        ("x_user_id", "forged"),
        ("x-trial-user", "forged"),
    ];
    let seen = envoy.get("/", &claims).await.text().await.unwrap();
    assert!(
        seen.contains("x-user-id: ann") && !seen.contains("forged") && !seen.contains("trial"),
        "{seen}"
    );
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn the_documented_jwt_filter_names_the_user_and_the_plan() {
    let page = repo_text("docs/envoy.md");
    let start = page.find("- name: envoy.filters.http.jwt_authn").unwrap();
    let filter = page[start..].split("```").next().unwrap();
    let filter = edit(
        filter,
        "filename: /etc/envoy/jwks.json",
        &format!("inline_string: '{}'", key_set()),
    );
    let indented = filter.trim_end().replace('\n', &format!("\n{:18}", ""));
    let config = edit(&repo_text("envoy/envoy.yaml"), AUTHENTICATION, &indented);
    let Stack { envoy, .. } = &Stack::start(&config, &repo_text("config/api.yaml")).await;

    let claims =
        json!({"iss": "https://login.example.com", "aud": "api", "sub": "ann", "plan": "pro"});
    let (real, forged) = (token(claims.clone(), KEY), token(claims, &[8; 32]));
    for call in 0..7 {
        let headers = format!("authorization: {real}\r\nx-user-id: u{call}\r\n");
        let status = envoy
            .raw_call_from(2 + call, "GET /login", headers.as_bytes())
            .await;
        assert_eq!(status, if call < 5 { 200 } else { 429 });
    }
    let limit = async |headers| header(&envoy.get("/", headers).await, "x-ratelimit-limit");
    let with_token = [("authorization", real.as_str())];
    assert_eq!(limit(&with_token).await.unwrap(), "1000");
    assert_eq!(limit(&[]).await.unwrap(), "60");
    assert_eq!(envoy.status("/", &[("authorization", &forged)]).await, 401);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn one_ipv6_network_is_one_caller() {
    let hops = "use_remote_address: true\n                xff_num_trusted_hops: 1";
    let config = edit(
        &repo_text("envoy/envoy.yaml"),
        "use_remote_address: true",
        hops,
    );
    let Stack { envoy, .. } = &Stack::start(&config, &repo_text("config/api.yaml")).await;
    for call in 0..7 {
        let address = format!("2001:db8:0:1:{call}::1");
        let status = envoy
            .status("/login", &[("x-forwarded-for", &address)])
            .await;
        assert_eq!(status, if call < 5 { 200 } else { 429 });
    }
    assert_eq!(
        envoy
            .status("/login", &[("x-forwarded-for", "2001:db8:0:2::1")])
            .await,
        200
    );
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn one_address_cannot_take_every_export_slot_or_start_exports_without_end() {
    let Stack { envoy, .. } = &Stack::shipped().await;
    envoy.app.hold.send_replace(true);
    for wave in 1..=3 {
        let mut exports = Vec::new();
        // The last wave's slots come back a moment after its clients have left.
        eventually("ten more exports start", async || {
            exports.retain(|export: &JoinHandle<_>| !export.is_finished());
            exports.extend(
                (exports.len()..10).map(|_| tokio::spawn(envoy.request("/export", &[]).send())),
            );
            envoy.app.exports() == 10 * wave
        })
        .await;
        assert_eq!(envoy.status("/export", &[]).await, 429);
        exports.iter().for_each(JoinHandle::abort);
    }
    envoy.app.hold.send_replace(false);
    eventually("only the limit on starts is in the way", async || {
        let denial = envoy.get("/export", &[]).await;
        assert_eq!(denial.status(), 429);
        header(&denial, "x-ratelimit-limit").unwrap() == "30"
    })
    .await;
    assert_eq!(envoy.raw_call_from(2, "GET /export", b"").await, 200);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_filter_that_is_not_enforced_leaves_the_content_type_alone() {
    let unenforced = "domain: api\n                      filter_enforced: {runtime_key: enforced, default_value: {numerator: 0}}";
    let config = edit(&repo_text("envoy/envoy.yaml"), "domain: api", unenforced);
    let Stack { envoy, .. } = &Stack::start(&config, &crate::support::per_hour(0)).await;
    let response = envoy.get("/", ANN).await;
    assert_eq!(envoy.stat("cluster.app.ratelimit.over_limit").await, 1);
    assert_eq!(
        (
            response.status().as_u16(),
            header(&response, "content-type").unwrap()
        ),
        (200, "text/plain; charset=utf-8".into())
    );
}
