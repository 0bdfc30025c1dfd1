//! The real binary's start, its connections and its end.

use nix::sys::signal::Signal;
use serde_json::Value;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use weir::Address;

use crate::support::weir::*;
use crate::support::{per_hour, per_user};

#[tokio::test]
async fn health_and_reflection_are_served() {
    let weir = Weir::start(
        &per_hour(1),
        &["--drain-delay", "60s", "--log-format", "json"],
    )
    .await;
    assert!(
        weir.process
            .output()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).unwrap()["level"].is_string())
    );
    let service = "envoy.service.ratelimit.v3.RateLimitService";
    let ask = |question| ServerReflectionRequest {
        host: String::new(),
        message_request: Some(question),
    };
    let questions = [
        ask(MessageRequest::ListServices(String::new())),
        ask(MessageRequest::FileContainingSymbol(service.into())),
    ];
    let mut client = ServerReflectionClient::new(weir.channel.clone());
    let mut answers = client
        .server_reflection_info(futures_util::stream::iter(questions))
        .await
        .unwrap()
        .into_inner();
    assert!(format!("{:?}", answers.message().await.unwrap()).contains(service));
    assert!(format!("{:?}", answers.message().await.unwrap()).contains("FileDescriptorResponse"));

    let mut health = HealthClient::new(weir.channel.clone());
    let mut changes = health
        .watch(HealthCheckRequest::default())
        .await
        .unwrap()
        .into_inner();
    assert_eq!(
        changes.message().await.unwrap().unwrap().status(),
        ServingStatus::Serving
    );
    assert_eq!(
        (weir.get("/healthcheck").await.0, weir.get("/ready").await.0),
        (200, 200)
    );

    weir.process.signal(Signal::SIGTERM);
    assert_eq!(
        changes.message().await.unwrap().unwrap().status(),
        ServingStatus::NotServing
    );
    assert_eq!(
        (weir.get("/healthcheck").await.0, weir.get("/ready").await.0),
        (200, 503)
    );
    assert_eq!(weir.ask("user=ann").await.overall_code, OK);
}

#[tokio::test]
async fn a_call_in_flight_is_finished_before_the_exit() {
    let limit = "algorithm: leaky_bucket, window: 2s, requests_per_unit: 1, max_delay: 60s";
    let mut weir = Weir::start(
        &per_user(limit),
        &["--drain-delay", "0s", "--drain-timeout", "60s"],
    )
    .await;
    weir.ask("user=ann").await;
    let stop = async {
        weir.until_metric("weir_call_duration_seconds_count", 2.0)
            .await;
        weir.process.signal(Signal::SIGTERM);
    };
    assert_eq!(tokio::join!(weir.ask("user=ann"), stop).0.overall_code, OK);
    assert!(weir.process.exit_status().await.success());
}

#[tokio::test]
async fn the_exit_does_not_wait_past_its_deadline() {
    let mut weir = Weir::start(
        &per_hour(1),
        &["--drain-delay", "0s", "--drain-timeout", "100ms"],
    )
    .await;
    let mut client = RawClient::connect(weir.grpc_port).await;
    let _never_finished = client.open(RATE_LIMIT, None).await;
    client.call(RATE_LIMIT, &[], None).await;
    weir.process.signal(Signal::SIGTERM);
    assert!(weir.process.exit_status().await.success());
    assert!(weir.process.output().contains("still open"));
}

#[tokio::test]
async fn resets_of_timed_out_calls_do_not_cost_the_connection() {
    let weir = Weir::start(&per_hour(1), &[]).await;
    let mut client = RawClient::connect(weir.grpc_port).await;
    weir.process.signal(Signal::SIGSTOP);
    for _ in 0..2000 {
        let (_, mut stream) = client.open(RATE_LIMIT, None).await;
        tokio::task::yield_now().await;
        stream.send_reset(h2::Reason::INTERNAL_ERROR);
    }
    weir.process.signal(Signal::SIGCONT);
    assert_eq!(client.call(RATE_LIMIT, &[], None).await.status(), 200);
}

#[tokio::test]
async fn an_old_connection_is_closed_without_failing_a_call() {
    let limit = "algorithm: leaky_bucket, window: 1s, requests_per_unit: 1, max_delay: 60s";
    let weir = Weir::start(&per_user(limit), &["--max-connection-age", "100ms"]).await;
    let stream = loopback(weir.grpc_port).connect().await.unwrap();
    let (_client, connection) = h2::client::handshake(stream).await.unwrap();
    tokio::time::timeout(crate::support::rig::PATIENT, connection)
        .await
        .unwrap()
        .unwrap();
    // All but the first are held past their connection's age.
    for _ in 0..3 {
        assert_eq!(weir.ask("user=ann").await.overall_code, OK);
    }
}

#[tokio::test]
async fn a_unix_socket_is_served_and_taken_over_after_a_crash() {
    let mut weir = Weir::start(&per_hour(1), &["--grpc", "unix:weir.sock"]).await;
    for _ in 0..2 {
        weir.channel = channel(Address::Unix(weir.path("weir.sock")), None);
        assert_eq!(
            [
                weir.ask("user=ann").await.overall_code,
                weir.ask("user=ann").await.overall_code
            ],
            [OK, OVER_LIMIT]
        );
        weir.process.kill();
        weir.start_again().await;
    }
}

#[test]
fn a_bad_setting_stops_the_start_and_shows_no_password() {
    let cases: [(&[&str], &str); 5] = [
        (
            &["--redis", "http://:hunter2@host"],
            "must start with redis://",
        ),
        (
            &["--redis", "redis://:hunter2@host", "--redis-ca", "ca.pem"],
            "need a rediss:// URL",
        ),
        (
            &[
                "--redis",
                "redis://host",
                "--redis-password-file",
                "missing",
            ],
            "cannot read missing",
        ),
        (&["--grpc", "8081"], "HOST:PORT"),
        (&["--rules", "missing"], "missing: cannot read the rules"),
    ];
    for (args, cause) in cases {
        let (code, output) = run(command().args(args));
        assert!(
            code != 0 && output.contains(cause) && !output.contains("hunter2"),
            "{output}"
        );
    }
}
