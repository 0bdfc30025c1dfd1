//! envoy/login.yaml and its rules.

use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::support::envoy::Envoy;
use crate::support::process::repo_text;
use crate::support::redis::RedisServer;
use crate::support::shipped::Stack;
use crate::support::weir::Weir;

const ANN: &str = "path=/login,username=ann";
const ADDRESS: &str = "path=/login,remote_address=127.0.0.1";

async fn start() -> Stack {
    let check = async |Json(login): Json<Value>| match login["password"].as_str() {
        Some("right") => StatusCode::NO_CONTENT,
        _ => StatusCode::FORBIDDEN,
    };
    let app = Router::new().route("/login", post(check).get(async || "a form"));
    let redis = RedisServer::start().await;
    let weir = Weir::start(&repo_text("config/login.yaml"), &["--redis", &redis.url()]).await;
    let envoy = Envoy::in_front_of(app, &repo_text("envoy/login.yaml"), weir.grpc_port).await;
    Stack { envoy, weir, redis }
}

async fn log_in(envoy: &Envoy, path: &str, name: impl Into<Value>, password: &str) -> u16 {
    let login = json!({"username": name.into(), "password": password});
    envoy
        .post(path)
        .json(&login)
        .send()
        .await
        .unwrap()
        .status()
        .as_u16()
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn forty_guesses_at_once_admit_five() {
    let Stack { envoy, .. } = &start().await;
    let statuses = join_all((0..40).map(|_| log_in(envoy, "/login", "ann", "wrong"))).await;
    let count = |wanted| statuses.iter().filter(|status| **status == wanted).count();
    assert_eq!((count(403), count(429)), (5, 35));
    for (path, name) in [
        ("/login", " ANN"),
        ("/LOGIN/", "ann"),
        ("/%6cogin;a?b", "ann"),
    ] {
        assert_eq!(log_in(envoy, path, name, "right").await, 429, "{path}");
    }
    assert_eq!(envoy.status("/login", &[]).await, 200);
    assert_eq!(log_in(envoy, "/login/help", "ann", "").await, 200);
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_success_clears_the_name_and_costs_the_address_nothing() {
    let Stack { envoy, weir, .. } = &start().await;
    for round in 1..=4 {
        for _ in 0..4 {
            assert_eq!(log_in(envoy, "/login", "ann", "wrong").await, 403);
        }
        assert_eq!(log_in(envoy, "/login", "ann", "right").await, 204);
        weir.until_left("login", ANN, 5).await;
        weir.until_left("login", ADDRESS, 20 - 4 * round).await;
    }
    for name in 0..6 {
        assert_eq!(
            log_in(envoy, "/login", name, "wrong").await,
            if name < 4 { 403 } else { 429 }
        );
    }
}

#[tokio::test]
#[ignore = "needs envoy and redis-server"]
async fn a_name_that_cannot_be_read_never_reaches_the_app() {
    let Stack { envoy, .. } = &start().await;
    for name in [json!(["ann"]), json!(null), json!("a".repeat(9000))] {
        assert_eq!(log_in(envoy, "/login", name, "right").await, 401);
    }
    let form = envoy.post("/login").header("content-type", "text/plain");
    assert_eq!(
        form.body(r#"{"username": "ann"}"#)
            .send()
            .await
            .unwrap()
            .status(),
        401
    );
    assert_eq!(envoy.stat("cluster.app.upstream_rq_total").await, 0);
}
