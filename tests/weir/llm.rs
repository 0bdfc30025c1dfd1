//! envoy/llm.yaml and its rules: every call ends with its true cost charged, or else its reservation.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::envoy::{Envoy, edit, header};
use crate::support::eventually;
use crate::support::process::repo_text;
use crate::support::provider::{CHAT, INPUT, MESSAGES, RESPONSES, provider};
use crate::support::redis::RedisServer;
use crate::support::weir::Weir;

const BUDGET: u64 = 5_000_000;
const CAPS: [(&str, &str); 3] = [
    (CHAT, "max_tokens"),
    (RESPONSES, "max_output_tokens"),
    (MESSAGES, "max_tokens"),
];
const USUAL_COST: u64 = INPUT + 4 * 20;

struct Gateway {
    envoy: Envoy,
    weir: Weir,
    budget: u64,
    _redis: RedisServer,
}

impl Gateway {
    async fn start(budget: u64) -> Self {
        let redis = RedisServer::start().await;
        let rules = edit(
            &repo_text("config/llm.yaml"),
            &format!(": {BUDGET},"),
            &format!(": {budget},"),
        );
        let weir = Weir::start(&rules, &["--redis", &redis.url()]).await;
        let envoy =
            Envoy::in_front_of(provider(), &repo_text("envoy/llm.yaml"), weir.grpc_port).await;
        Self {
            envoy,
            weir,
            budget,
            _redis: redis,
        }
    }

    fn request(&self, tenant: &str, path: &str, fields: &Value) -> reqwest::RequestBuilder {
        let request = self.envoy.post(path).header("x-tenant-id", tenant);
        request
            .header("content-type", "application/json")
            .body(body(fields))
    }

    async fn until_charged(&self, tenant: &str, cost: u64) {
        let descriptor = format!("tenant={tenant},model=m");
        self.weir
            .until_left("llm", &descriptor, self.budget - cost)
            .await;
    }

    /// Envoy has then had its answer about the end of so many streams.
    async fn until_settled(&self, streams: usize) {
        let calls = 2.0 * streams as f64;
        self.weir
            .until_metric("weir_call_duration_seconds_count", calls)
            .await;
    }

    /// Makes each call as a tenant of its own, and reads its reply to the end.
    async fn assert_costs(&self, cases: &[(&str, Value, u64)]) {
        for (number, (path, fields, cost)) in cases.iter().enumerate() {
            let tenant = format!("t{number}");
            let request = self
                .request(&tenant, path, fields)
                .header("accept-encoding", "gzip");
            request.send().await.unwrap().bytes().await.unwrap();
            self.until_settled(number + 1).await;
            self.until_charged(&tenant, *cost).await;
        }
    }
}

fn body(fields: &Value) -> String {
    let mut body = fields.clone();
    body["model"] = "M".into();
    body.to_string()
}

async fn hang_up_when(request: reqwest::RequestBuilder, has_enough: impl Fn(&str) -> bool) {
    let mut response = request.send().await.unwrap();
    let mut seen = String::new();
    while !has_enough(&seen) {
        seen += str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
    }
}

fn reservation(fields: &Value, output: u64) -> u64 {
    body(fields).len() as u64 + 4 * output
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn each_api_is_charged_its_true_cost_whole_and_streamed() {
    let mut cases = Vec::new();
    for (path, cap) in CAPS {
        for stream in [false, true] {
            for (output, cost) in [(20, USUAL_COST), (0, INPUT), (900, INPUT + 3600)] {
                let options = json!({"include_usage": true});
                let fields = json!({cap: 100, "stream": stream, "stream_options": options, "mock": {"output": output}});
                cases.push((path, fields, cost));
            }
        }
        cases.push((path, json!({"mock": {"status": 503}}), 0));
    }
    cases.push((
        "/v1/messages?beta=true",
        json!({"system": "a".repeat(2_000_000)}),
        USUAL_COST,
    ));
    Gateway::start(BUDGET).await.assert_costs(&cases).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn with_no_usage_the_most_that_the_request_could_cost_stands() {
    let cases = [
        (json!({"max_tokens": 100}), 100),
        (json!({"max_tokens": 1, "max_completion_tokens": 900}), 900),
        (json!({"max_tokens": 900, "max_completion_tokens": 1}), 900),
        (json!({"max_tokens": 100, "n": 8}), 800),
        (json!({"max_tokens": "900"}), 900),
        (json!({"max_tokens": 1, "n": "nan"}), 128),
        (
            json!({"max_tokens": 1, "max_completion_tokens": "1_000"}),
            128_000,
        ),
        (json!({}), 128_000),
        (json!({"max_output_tokens": 1}), 128_000),
        (json!({"max_tokens": null}), 128_000),
        (json!({"max_tokens": -1}), 128_000),
        (json!({"max_tokens": 1e30}), 128_000),
    ];
    let cases = cases.map(|(mut fields, output)| {
        fields["stream"] = true.into();
        let cost = reservation(&fields, output);
        (CHAT, fields, cost)
    });
    let compressed = json!({"max_tokens": 100, "mock": {"compresses": true}});
    let cost = reservation(&compressed, 100);
    let cases = [&cases[..], &[(CHAT, compressed, cost)]].concat();
    Gateway::start(BUDGET).await.assert_costs(&cases).await;
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn hanging_up_before_the_last_count_leaves_the_reservation() {
    let gateway = Gateway::start(BUDGET).await;
    for (number, (path, cap)) in CAPS.into_iter().enumerate() {
        let fields = json!({cap: 100, "stream": true, "stream_options": {"include_usage": true}, "mock": {"stalls": true}});
        let tenant = format!("t{number}");
        let request = gateway.request(&tenant, path, &fields);
        hang_up_when(request, |seen| seen.matches("data:").count() == 2).await;
        gateway.until_settled(number + 1).await;
        gateway
            .until_charged(&tenant, reservation(&fields, 100))
            .await;
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn hanging_up_before_the_reply_leaves_the_reservation() {
    let gateway = Gateway::start(BUDGET).await;
    let fields = json!({"max_tokens": 100, "mock": {"thinks": true}});
    let cost = reservation(&fields, 100);
    let is_thinking = async || gateway.envoy.stat("cluster.app.upstream_rq_active").await == 1;
    tokio::select! {
        reply = gateway.request("acme", CHAT, &fields).send() => panic!("{reply:?}"),
        () = eventually("the provider has the call", is_thinking) => {}
    }
    gateway.until_settled(1).await;
    gateway.until_charged("acme", cost).await;
}

/// As OpenAI's own client does.
#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn hanging_up_at_the_last_event_is_charged_the_true_cost() {
    let gateway = Gateway::start(BUDGET).await;
    let endings = ["[DONE]\n\n", "20}}}\n\n", "20}}\n\n"];
    for (number, ((path, cap), ending)) in CAPS.into_iter().zip(endings).enumerate() {
        let fields = json!({cap: 100, "stream": true, "stream_options": {"include_usage": true}, "mock": {"lingers": true}});
        let tenant = format!("t{number}");
        let request = gateway.request(&tenant, path, &fields);
        hang_up_when(request, |seen| seen.ends_with(ending)).await;
        gateway.until_settled(number + 1).await;
        gateway.until_charged(&tenant, USUAL_COST).await;
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn parallel_calls_never_pass_the_budget() {
    let gateway = Gateway::start(1000).await;
    let fields = json!({"max_tokens": 80, "stream": true, "mock": {"stalls": true}});
    let calls = (0..30).map(|_| gateway.request("acme", CHAT, &fields).send());
    let responses = join_all(calls).await.into_iter().map(Result::unwrap);
    let (passed, mut denied): (Vec<_>, Vec<_>) =
        responses.partition(|response| response.status() == 200);
    assert_eq!(passed.len(), 2);
    let denial = denied.pop().unwrap();
    assert!(denial.status() == 429 && header(&denial, "retry-after").is_some());
    assert_eq!(
        denial.json::<Value>().await.unwrap()["error"]["type"],
        "rate_limit_error"
    );

    let never = gateway
        .request("other", CHAT, &json!({"n": 1e300}))
        .send()
        .await
        .unwrap();
    assert_eq!(
        (never.status().as_u16(), header(&never, "x-should-retry")),
        (429, Some("false".into()))
    );
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn what_cannot_be_counted_never_reaches_the_provider() {
    let Gateway { envoy, .. } = &Gateway::start(BUDGET).await;
    let (json, whole) = ("application/json", r#"{"model": "m"}"#);
    for (path, tenant, kind, body, status) in [
        (CHAT, "acme", "application/json; charset=utf-8", whole, 200),
        (CHAT, "", json, whole, 401),
        (CHAT, "acme", "text/plain", whole, 400),
        (CHAT, "acme", json, r#"{"model": ["m"]}"#, 400),
        (CHAT, "acme", json, r#"{"model": "m",}"#, 400),
        (CHAT, "acme", json, "", 400),
        ("/v1/completions", "acme", json, whole, 404),
        ("/v1/chat/completions/", "acme", json, whole, 404),
    ] {
        let request = envoy
            .post(path)
            .header("x-tenant-id", tenant)
            .header("content-type", kind);
        let response = request.body(body).send().await.unwrap();
        assert_eq!(response.status(), status, "{path} {kind} {body}");
    }
    assert_eq!(envoy.stat("cluster.app.upstream_rq_total").await, 1);
    let call = format!(
        "x-tenant-id: acme\r\ncontent-type: {json}\r\ncontent-length: {}\r\n\r\n{whole}",
        whole.len()
    );
    assert_eq!(
        envoy
            .raw_call_from(2, &format!("POST {CHAT}"), call.as_bytes())
            .await,
        401
    );
}
