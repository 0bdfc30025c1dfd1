//! Metrics, the audit log and traces.

use std::process::Command;

use axum::body::Bytes;
use nix::sys::signal::Signal;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use prost::Message;
use serde_json::{Value, json};

use crate::support::envoy::{Envoy, edit};
use crate::support::process::{free_port, listener, repo_text};
use crate::support::weir::*;
use crate::support::{eventually, per_hour, rules};

#[tokio::test]
async fn cost_near_limit_and_new_counters_are_counted_with_the_region() {
    let weir = Weir::start(
        &rules(&[
            "key: user, rate_limit: {name: 'a \"b\"', unit: hour, requests_per_unit: 10, cost: 2}",
        ]),
        &["--region", "eu"],
    )
    .await;
    for user in ["a", "a", "a", "a", "a", "a", "b"] {
        weir.ask(&format!("user={user}")).await;
    }
    for (name, value) in [
        ("weir_cost_total", 12.0),
        ("weir_near_limit_total", 1.0),
        ("weir_new_counters_total", 2.0),
        ("weir_memory_counters", 2.0),
    ] {
        assert_eq!(
            weir.metric(&format!("{name} region=\"eu\"")).await,
            value,
            "{name}"
        );
    }
    assert!(
        weir.metric("process_resident_memory_bytes region=\"eu\"")
            .await
            > 1e6
    );
    let page = weir.get("/metrics").await.1;
    assert!(
        page.lines()
            .all(|line| line.is_empty() || line.starts_with('#') || line.contains("region=\"eu\"")),
        "{page}"
    );
}

#[tokio::test]
async fn series_for_values_are_capped_and_other_input_adds_none() {
    let limit = "rate_limit: {unit: hour, requests_per_unit: 1}";
    let detailed =
        format!("key: plan, descriptors: [{{key: tenant, detailed_metric: true, {limit}}}]");
    let partly =
        format!("key: zone, value_to_metric: true, descriptors: [{{key: secret, {limit}}}]");
    let weir = Weir::start(&rules(&[&detailed, &partly]), &[]).await;
    weir.ask("plan=pro,tenant=\"a\nb zone=eu,secret=hunter2")
        .await;
    assert_eq!(
        weir.metric(
            r#"weir_detailed_decisions_total descriptor="zone=eu,secret" outcome="allowed""#
        )
        .await,
        1.0
    );
    assert_eq!(
        weir.metric(
            r#"weir_detailed_decisions_total descriptor="plan=pro,tenant=\"a outcome="allowed""#
        )
        .await,
        1.0
    );

    let mut lengths = Vec::new();
    for round in 0..3 {
        for call in 0..5 {
            let descriptors: Vec<_> = (0..500)
                .map(|n| format!("plan=pro,tenant={round}.{call}.{n} key{round}.{call}.{n}=x"))
                .collect();
            let mut message = request(&descriptors.join(" "));
            message.descriptors[1].limit = Some(Default::default());
            message.descriptors[1].limit.iter_mut().for_each(|limit| {
                (limit.unit, limit.requests_per_unit) = (3, round * 5 + call + 1)
            });
            weir.client()
                .should_rate_limit(message.clone())
                .await
                .unwrap();
            message.domain = format!("unknown{round}.{call}");
            weir.client().should_rate_limit(message).await.unwrap();
        }
        lengths.push(weir.get("/metrics").await.1.lines().count());
    }
    assert_eq!(lengths, [lengths[0]; 3]);
    assert_eq!(
        weir.metric(r#"weir_detailed_decisions_total rule="plan,tenant""#)
            .await,
        7501.0
    );
    assert!(!weir.get("/metrics").await.1.contains("hunter2"));
}

#[tokio::test]
async fn the_audit_log_has_decisions_rule_changes_and_resets() {
    let shadow = "key: ip, log_value: true, shadow_mode: true, rate_limit: {unit: hour, requests_per_unit: 0}";
    for (scope, decisions) in [("denials", 2), ("all", 3)] {
        let rules = format!("{}  - {{{shadow}}}\n", per_hour(1));
        let mut weir = Weir::start(
            &rules,
            &[
                "--audit-log",
                "audit.log",
                "--audit",
                scope,
                "--secret",
                SECRET,
                "--drain-delay",
                "0s",
            ],
        )
        .await;
        weir.ask("user=hunter2").await;
        let mut message = tonic::Request::new(request("user=hunter2 ip=::1"));
        message
            .metadata_mut()
            .insert("x-request-id", "id-\"7".parse().unwrap());
        weir.client().should_rate_limit(message).await.unwrap();
        weir.run(&["reset", "api", "user=hunter2"]);
        std::fs::write(weir.path("config/rules.yaml"), "").unwrap();
        weir.until_metric("weir_reload_errors_total", 1.0).await;
        weir.process.signal(Signal::SIGTERM);
        weir.process.exit_status().await;

        let log = std::fs::read_to_string(weir.path("audit.log")).unwrap();
        let lines: Vec<Value> = log
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let events: Vec<_> = lines
            .iter()
            .map(|line| line["event"].as_str().unwrap())
            .collect();
        assert_eq!(
            events,
            [
                &["rules_loaded"][..],
                &vec!["decision"; decisions],
                &["reset", "rules_refused"]
            ]
            .concat()
        );
        let fields = |line: &Value| {
            json!(
                [
                    "domain",
                    "rule",
                    "descriptor",
                    "verdict",
                    "mode",
                    "request_id"
                ]
                .map(|name| &line[name])
            )
        };
        assert_eq!(
            fields(&lines[decisions - 1]),
            json!([
                "api",
                "user",
                format!("user={FINGERPRINT}"),
                "over_limit",
                "enforced",
                "id-\"7"
            ])
        );
        assert_eq!(
            fields(&lines[decisions]),
            json!(["api", "ip", "ip=::1", "over_limit", "shadow", "id-\"7"])
        );
        assert!(
            lines[1]["rules_version"] == lines[0]["rules_version"]
                && lines[1]["time"].as_str().unwrap().ends_with('Z')
                && !log.contains("hunter2")
        );
    }
}

#[tokio::test]
async fn a_stuck_audit_log_blocks_no_call() {
    let folder = folder_with(&[("config/a.yaml", &per_hour(0))]);
    assert_eq!(
        run(Command::new("mkfifo").current_dir(&folder).arg("stuck")).0,
        0
    );
    let _never_read = std::fs::File::options()
        .read(true)
        .write(true)
        .open(folder.path().join("stuck"))
        .unwrap();
    let weir = Weir::start_in(folder, &["--audit-log", "stuck"]).await;
    for _ in 0..25 {
        assert_eq!(
            weir.ask(&vec!["user=ann"; 1000].join(" "))
                .await
                .overall_code,
            OVER_LIMIT
        );
    }
    assert!(weir.metric("weir_audit_dropped_total").await > 0.0);
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_span_continues_the_requests_trace() {
    let (weir, mut exported) = start_tracing(&per_hour(0)).await;
    let id = r#"- {key: x-request-id, value: "%REQ(x-request-id):128%"}"#;
    let config = edit(
        &repo_text("envoy/envoy.yaml"),
        id,
        &id.replace("x-request-id", "traceparent"),
    );
    let envoy = Envoy::start(&config, weir.grpc_port).await;

    let (trace, parent) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
    for (trace, sampled) in [(&*trace.replace('4', "5"), "00"), (trace, "01")] {
        assert_eq!(
            envoy
                .status(
                    "/",
                    &[
                        ("x-user-id", "hunter2"),
                        ("traceparent", &format!("00-{trace}-{parent}-{sampled}"))
                    ]
                )
                .await,
            429
        );
    }
    eventually("a span is exported", async || !exported.is_empty()).await;
    let export = exported.recv().await.unwrap();
    let [span] = &export.resource_spans[0].scope_spans[0].spans[..] else {
        panic!("{export:?}")
    };
    assert_eq!(
        [
            hex::encode(&span.trace_id),
            hex::encode(&span.parent_span_id)
        ],
        [trace, parent]
    );
    let all = format!("{export:?}");
    assert!(
        all.contains("\"over_limit\"") && all.contains("\"weir\"") && !all.contains("hunter2"),
        "{all}"
    );
}

async fn start_tracing(
    rules: &str,
) -> (
    Weir,
    tokio::sync::mpsc::UnboundedReceiver<ExportTraceServiceRequest>,
) {
    let ((collector, port), (exports, exported)) =
        (listener(), tokio::sync::mpsc::unbounded_channel());
    let collect = axum::routing::post(async move |body: Bytes| {
        exports
            .send(ExportTraceServiceRequest::decode(body).unwrap())
            .unwrap()
    });
    tokio::spawn(
        axum::serve(collector, axum::Router::new().route("/v1/traces", collect)).into_future(),
    );
    let mut command = command();
    command
        .env(
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            format!("http://127.0.0.1:{port}"),
        )
        .env("OTEL_BSP_SCHEDULE_DELAY", "20");
    let weir = Weir::launch(
        folder_with(&[("config/a.yaml", rules)]),
        command,
        [free_port(), free_port(), free_port()],
    )
    .await;
    (weir, exported)
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_span_shows_a_bad_credential_as_refused() {
    let (weir, mut exported) = start_tracing(&repo_text("config/edge.yaml")).await;
    let envoy = Envoy::start(&repo_text("envoy/ext_authz.yaml"), weir.grpc_port).await;
    assert_eq!(envoy.status("/", &[("x-api-key", "wrong")]).await, 401);
    eventually("a span is exported", async || !exported.is_empty()).await;
    let all = format!("{:?}", exported.recv().await);
    assert!(
        all.contains("\"unauthenticated\"") && all.contains("(authentication)"),
        "{all}"
    );
}
