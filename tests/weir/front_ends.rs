//! One suite of cases, through the shipped configs of the filter, ext_authz and the module.

use std::time::Duration;

use axum::routing::any;
use futures_util::future::join_all;
use http::StatusCode;

use crate::support::envoy::{Envoy, edit, header};
use crate::support::eventually;
use crate::support::module::{ENVOYS, Module, Setup};
use crate::support::process::repo_text;
use crate::support::redis::RedisServer;
use crate::support::weir::{Operator, Weir, loopback};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Filter,
    ExtAuthz,
    Module(&'static str),
}

enum Running {
    Sidecar(Envoy, Box<Weir>),
    Module(Module),
}

const RULES: &str = "
domain: api
authz: {anonymous: allow, descriptors: [[remote_address, path]]}
descriptors:
  - key: remote_address
    descriptors:
      - {key: path, value: /two, rate_limit: {name: two, unit: hour, requests_per_unit: 2}}
      - {key: path, value: /five, rate_limit: {unit: hour, requests_per_unit: 5}}
      - {key: path, value: /zero, rate_limit: {name: zero, unit: hour, requests_per_unit: 0}}
      - {key: path, value: /dear, rate_limit: {name: dear, unit: hour, requests_per_unit: 2, cost: 3}}
      - {key: path, value: /shadow, shadow_mode: true, rate_limit: {name: shadow, unit: hour, requests_per_unit: 0}}
      - {key: path, value: /closed, rate_limit: {name: closed, unit: hour, requests_per_unit: 9, on_store_failure: deny}}
      - {key: path, value: /private, reject: unauthenticated}
";

const WITH_LEASES: &str = "
      - {key: path, value: /export, rate_limit: {algorithm: concurrency, max_in_flight: 2, lease: 1h}}
      - {key: path, value: /tokens, rate_limit: {unit: hour, requests_per_unit: 1000, reserve: 100}}
      - {key: path, value: /broken, rate_limit: {unit: hour, requests_per_unit: 10, refund_on: [5xx]}}
      - {key: path, value: /pooled, rate_limit: {pool: backend}}
pools:
  backend: {algorithm: concurrency, max_in_flight: 1, lease: 1h}
";

impl Form {
    fn all() -> impl Iterator<Item = Self> {
        [Self::Filter, Self::ExtAuthz]
            .into_iter()
            .chain(ENVOYS.map(Self::Module))
    }

    /// Responses show the dynamic metadata, in `x-metadata`.
    async fn start(self, rules: &str, redis: &RedisServer) -> Running {
        let app = axum::Router::new().route("/broken", any(StatusCode::BAD_GATEWAY));
        let showing_metadata = |config: &str, namespace: &str| {
            let values = ["verdict", "rule", "shadow"]
                .map(|key| format!("%DYNAMIC_METADATA({namespace}:{key})%"));
            let added = format!(
                "[{{header: {{key: x-metadata, value: '{}'}}}}]",
                values.join("|")
            );
            edit(
                config,
                " route_config:\n",
                &format!(
                    " route_config:\n{:18}response_headers_to_add: {added}\n",
                    ""
                ),
            )
        };
        let (file, namespace) = match self {
            Self::Filter => ("envoy/envoy.yaml", "envoy.filters.http.ratelimit"),
            Self::ExtAuthz => ("envoy/ext_authz.yaml", "envoy.filters.http.ext_authz"),
            Self::Module(program) => {
                let mut setup = Setup::new(rules, &[&format!("redis: {}", redis.url())]);
                (setup.program, setup.app) = (program, app);
                setup.config = showing_metadata(&setup.config, "weir");
                let module = setup.start().await;
                module.until_serving().await;
                return Running::Module(module);
            }
        };
        let mut args = vec!["--redis".to_owned(), redis.url()];
        args.extend((self == Self::Filter).then(|| "--for-module".into()));
        let weir = Weir::start(rules, &args.iter().map(String::as_str).collect::<Vec<_>>()).await;
        let config = showing_metadata(&repo_text(file), namespace);
        Running::Sidecar(
            Envoy::in_front_of(app, &config, weir.grpc_port).await,
            weir.into(),
        )
    }
}

impl Running {
    fn parts(&self) -> (&Envoy, &Operator) {
        match self {
            Self::Sidecar(envoy, weir) => (envoy, weir),
            Self::Module(module) => (&module.envoy, &module.weir),
        }
    }
}

/// The status, the limit and what remains, whether to retry, the metadata, and a refusal's body.
async fn answer(envoy: &Envoy, path: &str) -> String {
    let response = envoy.get(path, &[]).await;
    let [limit, remaining, reset, retry, metadata, content_type] = [
        "x-ratelimit-limit",
        "x-ratelimit-remaining",
        "x-ratelimit-reset",
        "retry-after",
        "x-metadata",
        "content-type",
    ]
    .map(|name| header(&response, name).unwrap_or("-".into()));
    assert_eq!(limit == "-", reset == "-", "{path}");
    let status = response.status().as_u16();
    let mut line = format!("{status} {remaining}/{limit} {metadata}");
    if status != 200 {
        assert_eq!(content_type, "application/json", "{path}");
        let body = response
            .text()
            .await
            .unwrap()
            .replace(&format!(":{retry}}}"), ":N}");
        line += &format!(" retry={} {body}", retry != "-");
    }
    line
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn statuses_headers_bodies_and_metadata_are_the_same() {
    let cases = [
        ("/free", "200 -/- ||"),
        ("/two", "200 1/2 ||"),
        ("/TWO/?x", "200 0/2 ||"),
        (
            "/two",
            r#"429 0/2 over_limit|two| retry=true {"error":"Rate limit exceeded","retry_after":N}"#,
        ),
        (
            "/zero",
            r#"429 0/0 over_limit|zero| retry=false {"error":"Rate limit exceeded"}"#,
        ),
        (
            "/dear",
            r#"429 2/2 too_large|dear| retry=false {"error":"The cost of this request exceeds the limit, so it can never be admitted."}"#,
        ),
        ("/shadow", "200 -/- over_limit|shadow|true"),
        (
            "/private",
            r#"401 -/- unauthenticated|remote_address,path=/private| retry=false {"error":"Authentication required"}"#,
        ),
    ];
    for form in Form::all() {
        let mut redis = RedisServer::start().await;
        let running = form.start(RULES, &redis).await;
        let (envoy, weir) = running.parts();
        for (path, expected) in cases {
            assert_eq!(answer(envoy, path).await, expected, "{form:?} {path}");
        }

        assert_eq!(
            weir.run(&["block", "api", "path=/five", "--for", "1h"]).0,
            0
        );
        let blocked = answer(envoy, "/five").await;
        assert!(
            blocked.starts_with("429 ")
                && blocked.contains(" blocked|")
                && blocked.contains("retry=true"),
            "{form:?} {blocked}"
        );

        redis.process.kill();
        let closed = r#"503 -/- unavailable|closed| retry=true {"error":"Service temporarily unavailable. Please try again."}"#;
        assert_eq!(answer(envoy, "/closed").await, closed, "{form:?}");
        assert_eq!(envoy.status("/two", &[]).await, 429, "{form:?}");
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_grpc_client_is_refused_with_the_same_codes() {
    for form in Form::all() {
        let redis = RedisServer::start().await;
        let running = form.start(RULES, &redis).await;
        let stream = loopback(running.parts().0.port).connect().await.unwrap();
        let (mut client, connection) = h2::client::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        for (path, code, message) in [
            ("/zero", "14", "Rate limit exceeded"),
            ("/private", "16", "Authentication required"),
        ] {
            let call = http::Request::post(format!("http://app{path}"))
                .header("content-type", "application/grpc+proto");
            let response = client
                .send_request(call.body(()).unwrap(), true)
                .unwrap()
                .0
                .await
                .unwrap();
            let value = |name| response.headers()[name].to_str().unwrap();
            assert_eq!(
                (response.status().as_u16(), value("grpc-status")),
                (200, code),
                "{form:?}"
            );
            assert_eq!(value("content-type"), "application/grpc", "{form:?}");
            assert!(value("grpc-message").contains(message), "{form:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_burst_admits_exactly_the_limit() {
    for form in Form::all() {
        let redis = RedisServer::start().await;
        let running = form.start(RULES, &redis).await;
        let paths = vec!["/five".to_owned(); 500];
        let statuses = join_all((0..4).map(|_| running.parts().0.burst(&paths, &[])))
            .await
            .concat();
        let count = |wanted| statuses.iter().filter(|status| **status == wanted).count();
        assert_eq!((count(200), count(429)), (5, 1995), "{form:?}");
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn slots_and_reservations_come_back_when_the_stream_ends() {
    for form in Form::all().filter(|form| *form != Form::ExtAuthz) {
        let redis = RedisServer::start().await;
        let running = form.start(&format!("{RULES}{WITH_LEASES}"), &redis).await;
        let (envoy, weir) = running.parts();
        let until_left = async |path, left| {
            weir.until_left(
                "api",
                &format!("remote_address=127.0.0.1,path={path}"),
                left,
            )
            .await
        };

        envoy.app.hold.send_replace(true);
        let export = || {
            tokio::spawn(
                envoy
                    .request("/export", &[])
                    .timeout(Duration::from_secs(60))
                    .send(),
            )
        };
        let (finishing, leaving) = (export(), export());
        envoy.app.until_exports(2).await;
        assert_eq!(envoy.status("/export", &[]).await, 429, "{form:?}");
        leaving.abort();
        until_left("/export", 1).await;
        envoy.app.hold.send_replace(false);
        assert_eq!(finishing.await.unwrap().unwrap().status(), 200);
        until_left("/export", 2).await;

        let reserved = envoy.get("/tokens?30", &[]).await;
        assert_eq!(
            header(&reserved, "x-ratelimit-remaining").unwrap(),
            "900",
            "{form:?}"
        );
        until_left("/tokens", 970).await;

        let broken = envoy.get("/broken", &[]).await;
        assert_eq!(
            header(&broken, "x-ratelimit-remaining").unwrap(),
            "9",
            "{form:?}"
        );
        until_left("/broken", 10).await;

        for _ in 0..3 {
            eventually("the pool's one slot is free", async || {
                envoy.status("/pooled", &[]).await == 200
            })
            .await;
        }
    }
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn ext_authz_refuses_what_only_the_module_can_release() {
    let weir = Weir::start(&format!("{RULES}{WITH_LEASES}"), &["--for-module"]).await;
    let envoy = Envoy::start(&repo_text("envoy/ext_authz.yaml"), weir.grpc_port).await;
    assert_eq!(envoy.status("/export", &[]).await, 403);
    weir.process
        .until_logged("only the module can release")
        .await;
}
