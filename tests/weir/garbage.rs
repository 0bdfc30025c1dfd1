//! Damaged requests, to each decoder of the real binary. Each must get an answer.

use envoy_types::pb::envoy::service::auth::v3::attribute_context::{HttpRequest, Request};
use envoy_types::pb::envoy::service::auth::v3::{AttributeContext, CheckRequest};
use envoy_types::pb::google::protobuf::UInt64Value;
use prost::Message;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::support::process::repo_text;
use crate::support::weir::*;

fn damaged(original: &[u8], seed: u64) -> Vec<u8> {
    let (random, mut bytes) = (&mut SmallRng::seed_from_u64(seed), original.to_vec());
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(0..bytes.len());
        bytes[at] = [random.random(), 0, 0xFF, bytes[at] ^ 1][random.random_range(0..4)];
    }
    bytes
}

#[tokio::test]
async fn no_damaged_request_goes_unanswered() {
    let files = ["config/api.yaml", "config/edge.yaml"].map(|name| (name, repo_text(name)));
    let weir = Weir::start_in(
        folder_with(&files.each_ref().map(|(name, text)| (*name, &**text))),
        &["--audit-log", "-", "--audit", "all"],
    )
    .await;
    let mut limit = request(
        "user=ann path=/export,user=ann lease=weir1.AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAB remote_address=::1",
    );
    limit.descriptors[0].hits_addend = Some(UInt64Value { value: u64::MAX });
    let headers = [
        ("authorization", "Bearer key"),
        ("x-forwarded-for", "192.0.2.1, [::1]:80"),
    ]
    .map(|(name, value)| (name.into(), value.into()));
    let http_request = HttpRequest {
        path: "/a/../%6cogin?x".into(),
        host: "[::1]:80".into(),
        headers: headers.into(),
        ..Default::default()
    };
    let attributes = AttributeContext {
        request: Some(Request {
            http: Some(http_request),
            time: None,
        }),
        ..Default::default()
    };
    let check = CheckRequest {
        attributes: Some(attributes),
    };

    let mut client = RawClient::connect(weir.grpc_port).await;
    for (path, original) in [
        (RATE_LIMIT, limit.encode_to_vec()),
        (
            "/envoy.service.auth.v3.Authorization/Check",
            check.encode_to_vec(),
        ),
    ] {
        let mut errors = 0;
        for seed in 0..1000 {
            errors += usize::from(
                client
                    .call(path, &damaged(&original, seed), None)
                    .await
                    .headers()
                    .contains_key("grpc-status"),
            );
        }
        assert!((50..950).contains(&errors), "{path}: {errors}");
    }
    let json = br#"{"domain":"api","hitsAddend":2,"descriptors":[{"entries":[{"key":"user","value":"a"}],"limit":{"requestsPerUnit":1,"unit":"DAY"}}]}"#;
    let http = http();
    for seed in 0..500 {
        let response = post_json(&http, weir.http_port)
            .body(damaged(json, seed))
            .send()
            .await
            .unwrap();
        assert!(matches!(response.status().as_u16(), 200 | 400 | 429));
    }
    assert!(!weir.process.output().contains("panicked"));
}
