//! ext_authz: the shipped Envoy config and rules, in a real Envoy.

use serde_json::{Value, json};

use crate::support::envoy::{Envoy, edit, header};
use crate::support::eventually;
use crate::support::jwt::{KEY, key_set, token};
use crate::support::process::repo_text;
use crate::support::redis::RedisServer;
use crate::support::shipped::{KEY_1, edge_rules, key_line, keys, start_ext_authz};
use crate::support::weir::*;

const KEY_2: &[(&str, &str)] = &[("x-api-key", "key-2")];

async fn start(rules: &str) -> (Envoy, Weir) {
    start_ext_authz(&repo_text("envoy/ext_authz.yaml"), rules, &[]).await
}

/// The request's headers, as the app got them.
async fn seen_by_app(envoy: &Envoy, headers: &[(&str, &str)]) -> String {
    let response = envoy.get("/", headers).await;
    assert_eq!(response.status(), 200);
    response.text().await.unwrap()
}

async fn statuses(envoy: &Envoy, path: &str, calls: &[&[(&str, &str)]]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for headers in calls {
        statuses.push(envoy.status(path, headers).await);
    }
    statuses
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn the_app_learns_the_account_and_plan_and_never_the_key() {
    let (envoy, _weir) = start(&edge_rules(&[])).await;
    let claims = [("x-weir-account", "victim"), ("x-weir-plan", "gold")];
    for credential in [KEY_1[0], ("authorization", "bearer key-1")] {
        let seen = seen_by_app(&envoy, &[credential, claims[0], claims[1]]).await;
        assert!(
            seen.contains("x-weir-account: acme\n") && seen.contains("x-weir-plan: pro\n"),
            "{seen}"
        );
        assert!(
            !seen.contains("key-1") && !seen.contains("victim") && !seen.contains("gold"),
            "{seen}"
        );
    }
    assert_eq!(
        header(&envoy.get("/", KEY_1).await, "x-ratelimit-remaining").unwrap(),
        "597"
    );
    assert!(
        !seen_by_app(
            &envoy,
            &[
                KEY_1[0],
                ("authorization", "Basic eA=="),
                ("authorization", "Bearer key-1")
            ]
        )
        .await
        .contains("key-1")
    );
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn every_spelling_of_a_path_counts_against_one_limit() {
    let (envoy, weir) = start(&edge_rules(&[("{path: path, ", "{")])).await;
    for path in [
        "/x\\..\\login",
        "/login?a=1",
        "//login",
        "/x/../login",
        "/%6cogin",
    ] {
        assert_eq!(
            envoy.raw_status(path, b"x-api-key: key-1\r\n").await,
            200,
            "{path}"
        );
    }
    for path in ["/login/", "/LOGIN", "/login;a"] {
        assert_eq!(envoy.status(path, KEY_1).await, 429, "{path}");
    }
    let denied = envoy.get("/login", KEY_2).await;
    let retry: u64 = header(&denied, "retry-after").unwrap().parse().unwrap();
    let headers = ["x-ratelimit-limit", "content-type"].map(|name| header(&denied, name).unwrap());
    assert_eq!(
        (denied.status().as_u16(), headers),
        (429, ["5".into(), "application/json".into()])
    );
    assert_eq!(
        denied.json::<Value>().await.unwrap(),
        json!({"error": "Rate limit exceeded", "retry_after": retry})
    );

    // The other API sees the same counter.
    let message = envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest {
        domain: "edge".into(),
        ..request("path=/login,account=acme")
    };
    assert_eq!(
        weir.client()
            .should_rate_limit(message)
            .await
            .unwrap()
            .into_inner()
            .overall_code,
        OVER_LIMIT
    );
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn keys_share_their_accounts_allowance_and_have_their_own() {
    let (envoy, _weir) = start(&edge_rules(&[
        ("requests_per_unit: 1000", "requests_per_unit: 3"),
        ("requests_per_unit: 600", "requests_per_unit: 2"),
    ]))
    .await;
    assert_eq!(
        statuses(&envoy, "/", &[KEY_1, KEY_1, KEY_1, KEY_2, KEY_2]).await,
        [200, 200, 429, 200, 429]
    );
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_bad_credential_gets_401_and_guessing_ends_in_429() {
    let (envoy, weir) = start(&edge_rules(&[(
        "requests_per_unit: 2000",
        "requests_per_unit: 5",
    )]))
    .await;
    let refused = envoy.get("/", &[]).await;
    assert_eq!(
        (
            refused.status().as_u16(),
            header(&refused, "www-authenticate"),
            header(&refused, "retry-after")
        ),
        (401, Some("Bearer".into()), None)
    );
    assert_eq!(
        refused.json::<Value>().await.unwrap(),
        json!({"error": "Authentication required"})
    );
    assert_eq!(envoy.raw_status("/", b"x-api-key: \xFF\r\n").await, 401);
    let guess: &[_] = &[("x-api-key", "guess"), ("x-weir-account", "acme")];
    assert_eq!(
        statuses(
            &envoy,
            "/",
            &[
                guess,
                &[("authorization", "Bearer guess")],
                guess,
                guess,
                KEY_1
            ]
        )
        .await,
        [401, 401, 401, 429, 429]
    );
    assert!(
        weir.run(&["usage", "edge", "plan=pro,account=acme", "--json"])
            .1
            .contains("\"remaining\": 1000")
    );
    assert_eq!(weir.metric("weir_unauthenticated_total").await, 5.0);
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn an_anonymous_caller_is_limited_by_address_and_a_wrong_key_still_gets_401() {
    let (envoy, _weir) = start(&edge_rules(&[("anonymous: reject", "anonymous: allow")])).await;
    assert!(
        !seen_by_app(
            &envoy,
            &[("x-weir-account", "acme"), ("x-weir-plan", "pro")]
        )
        .await
        .contains("x-weir")
    );
    assert_eq!(
        statuses(
            &envoy,
            "/",
            &[
                &[("x-api-key", "wrong")],
                &[("authorization", "Bearer wrong")]
            ]
        )
        .await,
        [401, 401]
    );
    assert_eq!(
        statuses(&envoy, "/login", &[&[][..]; 6]).await,
        [200, 200, 200, 200, 200, 429]
    );
    assert_eq!(envoy.status("/login", KEY_1).await, 200);
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn x_forwarded_for_is_believed_only_from_trusted_proxies() {
    let forwarded = async |envoy: &Envoy, chain| {
        envoy
            .status("/", &[KEY_1[0], ("x-forwarded-for", chain)])
            .await
    };
    let one_each = ("requests_per_unit: 2000", "requests_per_unit: 1");
    let (envoy, _weir) = start(&edge_rules(&[one_each])).await;
    assert_eq!(
        [
            forwarded(&envoy, "203.0.113.1").await,
            forwarded(&envoy, "203.0.113.2").await
        ],
        [200, 429]
    );

    let (envoy, _weir) = start(&edge_rules(&[
        one_each,
        (
            "trusted_proxies: []",
            "trusted_proxies: [127.0.0.0/8, 198.51.100.0/24]",
        ),
    ]))
    .await;
    let chains = [
        ("203.0.113.1", 200),
        ("203.0.113.9, 203.0.113.1:4711, 198.51.100.7", 429),
        ("::ffff:203.0.113.1", 429),
        ("203.0.113.9", 200),
        ("2001:db8:0:1::a", 200),
        ("2001:db8:0:1::b", 429),
        ("2001:db8:0:2::a", 200),
        ("203.0.113.2, junk", 200),
        ("203.0.113.3, other junk", 429),
    ];
    for (chain, status) in chains {
        assert_eq!(forwarded(&envoy, chain).await, status, "{chain}");
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_new_key_works_and_a_revoked_one_stops_at_the_reload() {
    let (envoy, weir) = start(&edge_rules(&[])).await;
    let made: Value = serde_json::from_str(
        &weir
            .run(&["keygen", "--account", "a\r\nx-evil: 1", "--json"])
            .1,
    )
    .unwrap();
    std::fs::write(
        weir.path("config/keys.yaml"),
        keys(&[format!("      {}\n", made["yaml"].as_str().unwrap())]),
    )
    .unwrap();
    eventually("the old key is refused", async || {
        envoy.status("/", KEY_1).await == 401
    })
    .await;
    let seen = seen_by_app(
        &envoy,
        &[
            ("x-api-key", made["key"].as_str().unwrap()),
            ("x-weir-plan", "pro"),
        ],
    )
    .await;
    assert!(
        seen.contains("x-weir-account: a%0D%0Ax-evil: 1\n") && !seen.contains("x-weir-plan"),
        "{seen}"
    );
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn only_claims_that_envoy_has_verified_are_believed() {
    let filter = json!({"name": "envoy.filters.http.jwt_authn", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.jwt_authn.v3.JwtAuthentication",
        "providers": {"ours": {"local_jwks": {"inline_string": key_set()}, "payload_in_metadata": "jwt"}},
        // So that a forged token reaches Weir.
        "rules": [{"match": {"prefix": "/"}, "requires": {"allow_missing_or_failed": {}}}],
    }});
    let config = edit(
        &repo_text("envoy/ext_authz.yaml"),
        "# For JWTs, jwt_authn goes here, with `payload_in_metadata: jwt`.",
        &format!("- {filter}"),
    );
    let (envoy, _weir) = start_ext_authz(
        &config,
        &edge_rules(&[("account: sub", "account: org.id")]),
        &[],
    )
    .await;

    let claims = json!({"org": {"id": 42}, "plan": "pro"});
    let response = envoy
        .get("/", &[("authorization", &token(claims.clone(), KEY))])
        .await;
    assert_eq!(header(&response, "x-ratelimit-limit").unwrap(), "1000");
    assert!(
        response
            .text()
            .await
            .unwrap()
            .contains("x-weir-account: 42\n")
    );
    for refused in [token(claims, &[8; 32]), token(json!({"plan": "pro"}), KEY)] {
        assert_eq!(envoy.status("/", &[("authorization", &refused)]).await, 401);
    }
    assert_eq!(envoy.status("/", KEY_1).await, 200);
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn routes_choose_the_domain_and_add_to_descriptors() {
    let other = "domain: other
authz: {anonymous: allow, descriptors: [[remote_address], [context:area, method, host, {header: X-Team}]]}
descriptors:
  - {key: remote_address, rate_limit: {unlimited: true}}
  - {key: area, value: a, descriptors: [{key: method, value: GET, descriptors: [{key: host, value: app, descriptors: [
      {key: x-team, rate_limit: {unit: hour, requests_per_unit: 1}}]}]}]}";
    let per_route =
        "type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthzPerRoute";
    let settings = json!({"@type": per_route, "check_settings": {"context_extensions": {"domain": "other", "area": "a"}}});
    let route = json!({"match": {"prefix": "/other"}, "route": {"cluster": "app"}, "typed_per_filter_config": {"envoy.filters.http.ext_authz": settings}});
    let config = edit(
        &repo_text("envoy/ext_authz.yaml"),
        "- match: {prefix: /}",
        &format!("- {route}\n                        - match: {{prefix: /}}"),
    );
    let config = edit(
        &config,
        "transport_api_version: V3",
        "encode_raw_headers: true",
    );
    let (envoy, weir) =
        start_ext_authz(&config, &format!("{}---\n{other}", edge_rules(&[])), &[]).await;

    for (headers, status) in [
        ("x-team: a\r\n", 200),
        ("x-team: a\r\n", 429),
        ("x-team: b\r\n", 200),
        ("", 200),
        ("", 429),
    ] {
        assert_eq!(
            envoy.raw_status("/other", headers.as_bytes()).await,
            status,
            "{headers}"
        );
    }
    assert_eq!(envoy.status("/", KEY_1).await, 403);
    weir.process
        .until_logged("several domains have `authz`")
        .await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn authentication_fails_closed_while_redis_is_down() {
    let mut redis = RedisServer::start().await;
    redis.process.kill();
    let rules = edge_rules(&[
        ("domain: edge", "domain: edge\non_store_failure: allow"),
        ("name: login,", "name: login, on_store_failure: deny,"),
    ]);
    let (envoy, _weir) = start_ext_authz(
        &repo_text("envoy/ext_authz.yaml"),
        &rules,
        &["--redis", &redis.url()],
    )
    .await;
    assert_eq!(
        statuses(&envoy, "/", &[KEY_1, &[("x-api-key", "wrong")], &[]]).await,
        [200, 401, 401]
    );
    let response = envoy.get("/login", KEY_1).await;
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
}

#[test]
fn what_cannot_work_is_refused_at_load() {
    let cases = [
        (
            edge_rules(&[(
                "unit: minute, requests_per_unit: 600",
                "algorithm: concurrency, max_in_flight: 1",
            )]),
            "cannot work with `authz`",
        ),
        (
            edge_rules(&[(", key_id]", ", keyid]")]),
            "did you mean `key_id`?",
        ),
        (
            edge_rules(&[("- [account, key_id]", "- key_id")]),
            "a list of lists",
        ),
        (
            edge_rules(&[("    keys:", "    keys: [{sha256: my-secret, account: a}]")]),
            "64 hex digits",
        ),
        (
            format!(
                "{}---\n{}",
                edge_rules(&[]),
                keys(&[key_line("k", "account: a"), key_line("k", "account: b")])
            ),
            "listed twice",
        ),
        (keys(&[key_line("k", "account: a")]), "has no `descriptors`"),
        (
            "domain: a\nauthz: {anonymous: allow, descriptors: [[key_id]]}".into(),
            "no rule limits anonymous",
        ),
        (
            edge_rules(&[
                ("anonymous: reject", "anonymous: allow"),
                ("    - [remote_address]\n", ""),
                ("    - [path, account]\n", ""),
                (
                    "- key: plan\n    desc",
                    "- key: plan\n    value: free\n    desc",
                ),
            ]),
            "no rule limits anonymous",
        ),
        (
            format!(
                "{}---\n{}",
                edge_rules(&[("[account, key_id]", "[key_id]")]),
                keys(&[
                    key_line("a", "id: ci, account: a"),
                    key_line("b", "id: ci, account: b")
                ])
            ),
            "would share a counter",
        ),
        (
            edge_rules(&[("    keys:", "    keys: [{key: my-secret, account: a}]")]),
            "listed by its `sha256`",
        ),
    ];
    for (rules, cause) in cases {
        let (code, output) = check_rules(&rules);
        assert!(
            code == 1 && output.contains(cause) && !output.contains("my-secret"),
            "{output}"
        );
    }
}

#[test]
fn explain_takes_a_request() {
    let folder = folder_with(&[
        ("config/a.yaml", &edge_rules(&[])),
        (
            "config/b.yaml",
            &keys(&[key_line("k", "id: ci, account: acme")]),
        ),
    ]);
    let (_, output) = run(command().current_dir(&folder).args([
        "explain",
        "edge",
        "--method",
        "post",
        "--path",
        "//login?a",
        "-H",
        "X-Api-Key: k",
        "--json",
    ]));
    let explained: Value = serde_json::from_str(&output).unwrap();
    let descriptors: Vec<_> = explained["descriptors"]
        .as_array()
        .unwrap()
        .iter()
        .map(|found| found["rule"]["path"].clone())
        .collect();
    assert_eq!(
        (&explained["caller"], json!(descriptors)),
        (
            &json!("account acme, key ci"),
            json!([
                "remote_address",
                "plan,account",
                "account,key_id",
                "path=/login,account"
            ])
        )
    );
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_caller_with_no_key_spends_nothing_that_others_share() {
    let (envoy, _weir) = start(&edge_rules(&[
        (
            "    - [path, account]\n",
            "    - [path, account]\n    - [host]\n",
        ),
        (
            "\ndescriptors:\n",
            "\ndescriptors:\n  - {key: host, rate_limit: {unit: hour, requests_per_unit: 2}}\n",
        ),
        ("requests_per_unit: 2000", "requests_per_unit: 12"),
    ]))
    .await;
    let preflight = b"origin: https://app.example\r\naccess-control-request-method: PUT\r\n";
    for _ in 0..3 {
        assert_eq!(envoy.status("/", &[]).await, 401);
        assert_eq!(envoy.raw_call("OPTIONS /", b"").await, 401);
        assert_eq!(envoy.raw_call("OPTIONS /", preflight).await, 200);
    }
    assert_eq!(statuses(&envoy, "/", &[KEY_1; 3]).await, [200, 200, 429]);
    // The address has had 11 of its 12.
    assert_eq!(envoy.raw_call("OPTIONS /", preflight).await, 200);
    assert_eq!(envoy.raw_call("OPTIONS /", preflight).await, 429);
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn lookalikes_of_the_identity_headers_never_reach_the_app() {
    let config = repo_text("envoy/ext_authz.yaml");
    for config in [edit(&config, "DROP_HEADER", "ALLOW"), config] {
        let (envoy, _weir) = start_ext_authz(&config, &edge_rules(&[]), &[]).await;
        let claims = [
            KEY_1[0],
            ("x_weir_account", "victim"),
            ("x-weir_plan", "victim"),
            ("x.weir.plan", "victim"),
        ];
        let seen = seen_by_app(&envoy, &claims).await;
        assert!(seen.contains("acme") && !seen.contains("victim"), "{seen}");
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn neither_a_preflight_nor_a_doubtful_path_gets_round_a_closed_one() {
    let closed =
        "  - {key: path, value: /admin/*, rate_limit: {unit: hour, requests_per_unit: 0}}\n";
    let rules = edge_rules(&[
        (
            "    - [path, account]\n",
            "    - [path, account]\n    - [path]\n",
        ),
        ("\ndescriptors:\n", &format!("\ndescriptors:\n{closed}")),
    ]);
    // With it, Envoy would settle the matter for Weir and the app alike.
    let config = edit(
        &repo_text("envoy/ext_authz.yaml"),
        "normalize_path: true",
        "",
    );
    let (envoy, _weir) = start_ext_authz(&config, &rules, &[]).await;
    let preflight = b"origin: https://app.example\r\naccess-control-request-method: PUT\r\n";
    assert_eq!(envoy.raw_call("OPTIONS /admin/x", preflight).await, 429);
    for (path, status) in [
        ("/admin/..;/x", 429),
        ("/admin/..%3B/x", 429),
        ("/x/..;/admin/y", 429),
        ("/x;a", 200),
    ] {
        assert_eq!(
            envoy.raw_status(path, b"x-api-key: key-1\r\n").await,
            status,
            "{path}"
        );
    }
}
