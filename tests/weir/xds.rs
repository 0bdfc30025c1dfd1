//! Rules from an xDS server.

use envoy_types::pb::envoy::service::discovery::v3::Resource;
use envoy_types::pb::ratelimit::config::ratelimit::v3::{RateLimitDescriptor, RateLimitPolicy};

use crate::support::weir::*;
use crate::support::xds::{TYPE_URL, XdsServer, any, per_user_config};
use crate::support::{eventually, rules};

#[tokio::test]
async fn good_rules_are_acked_and_bad_ones_nacked_across_reconnections() {
    let mut server = XdsServer::start(None);
    let url = format!("xds://127.0.0.1:{}", server.port);
    let from_file = rules(&["key: file, rate_limit: {unit: hour, requests_per_unit: 1}"]);
    let first_rules = async {
        let (mut session, hello) = server.accept().await;
        assert_eq!(
            (
                &*hello.type_url,
                &*hello.version_info,
                &*hello.node.unwrap().id
            ),
            (TYPE_URL, "", "edge-1")
        );
        let ack = session.send("1", &[per_user_config(10, 3)]).await;
        assert_eq!(
            (&*ack.version_info, &*ack.response_nonce, ack.error_detail),
            ("1", "nonce-1", None)
        );
        session
    };
    let args = ["--rules", "config", "--rules", &url, "--xds-node", "edge-1"];
    let (weir, mut session) = tokio::join!(Weir::start(&from_file, &args), first_rules);
    assert_eq!(
        (weir.limit("user=ann").await, weir.limit("file=a").await),
        (Some(10), Some(1))
    );

    let nack = session.send("2", &[per_user_config(20, 0)]).await;
    assert_eq!(
        (&*nack.version_info, &*nack.response_nonce),
        ("1", "nonce-2")
    );
    assert!(
        nack.error_detail
            .unwrap()
            .message
            .contains("xds:default/policy: in `user`: this limit is missing `unit`")
    );
    assert_eq!(weir.limit("user=ann").await, Some(10));

    drop(session);
    let (mut session, _) = server.accept().await;
    assert_eq!(weir.limit("user=ann").await, Some(10));
    let mut config = per_user_config(0, 7);
    let rate_limit = Some(RateLimitPolicy {
        unlimited: true,
        ..Default::default()
    });
    config.descriptors.push(RateLimitDescriptor {
        key: "user".into(),
        value: "\"007\" \u{e9}\n".into(),
        rate_limit,
        ..Default::default()
    });
    assert_eq!(session.send("3", &[config]).await.error_detail, None);
    assert_eq!(weir.ask("user=ann").await.overall_code, OVER_LIMIT);
    let mut odd = request("user=x");
    odd.descriptors[0].entries[0].value = "\"007\" \u{e9}\n".into();
    assert_eq!(
        weir.client()
            .should_rate_limit(odd)
            .await
            .unwrap()
            .into_inner()
            .overall_code,
        OK
    );

    assert_eq!(session.send("4", &[]).await.version_info, "4");
    eventually("the rules are gone", async || {
        weir.limit("user=ann").await.is_none()
    })
    .await;
}

#[tokio::test]
async fn other_types_are_ignored_and_resources_with_a_ttl_are_unwrapped() {
    let mut server = XdsServer::start(None);
    let url = format!("xds://127.0.0.1:{}", server.port);
    let weir = Weir::start("", &["--rules", &url, "--start-without-rules"]).await;
    let (mut session, _) = server.accept().await;
    let wrapped = |resource| {
        any(&Resource {
            name: "policy".into(),
            ttl: Some(Default::default()),
            resource,
            ..Default::default()
        })
    };
    let mut other = per_user_config(4, 3);
    other.descriptors[0].key = "plan".into();
    let mut limits_after = async |resources| {
        session.push(
            "other",
            "type.googleapis.com/envoy.config.cluster.v3.Cluster",
            Vec::new(),
        );
        session.push("ours", TYPE_URL, resources);
        let ack = session.request().await;
        assert_eq!(
            (&*ack.response_nonce, ack.error_detail),
            ("nonce-ours", None)
        );
        [weir.limit("user=ann").await, weir.limit("plan=a").await]
    };
    let policy = wrapped(Some(any(&per_user_config(10, 3))));
    assert_eq!(
        limits_after(vec![policy, any(&other)]).await,
        [Some(10), Some(4)]
    );
    assert_eq!(limits_after(vec![wrapped(None)]).await, [Some(10), Some(4)]);
    assert_eq!(
        limits_after(vec![wrapped(None), any(&other)]).await,
        [Some(10), Some(4)]
    );
    assert_eq!(limits_after(vec![any(&other)]).await, [None, Some(4)]);
}
