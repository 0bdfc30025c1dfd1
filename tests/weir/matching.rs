//! Which rule a descriptor gets, and the fields that change how limits combine.

use serde_json::json;
use weir::{Descriptor, Entry, Outcome, Request, Unit, Verdict};

use crate::support::rig::*;
use crate::support::{per_hour, rules};

on_both_stores!(
    a_shadow_limit_never_denies_and_never_spares_a_sibling,
    a_shadow_limit_can_be_tried_beside_the_enforced_one,
    the_shadow_setting_covers_every_rule,
    quotas_deny_only_when_all_are_over,
    a_descriptor_may_bring_its_own_limit,
);

/// A descriptor's fields, with a limit of `amount` an hour.
fn rule(fields: &str, amount: u32) -> String {
    format!("{fields}, rate_limit: {{unit: hour, requests_per_unit: {amount}}}")
}

async fn rig(on: On, descriptors: &[String]) -> Rig {
    Rig::new(
        on,
        &rules(&descriptors.iter().map(String::as_str).collect::<Vec<_>>()),
    )
    .await
}

async fn assert_limits(rig: &Rig, cases: &[(&str, Option<u64>)]) {
    for (text, amount) in cases {
        let usage = rig.decide([descriptor(text)]).await.statuses[0]
            .usage
            .clone();
        assert_eq!(usage.map(|usage| usage.limit.amount), *amount, "{text}");
    }
}

#[tokio::test]
async fn the_exact_value_comes_first_then_patterns_as_written_then_the_bare_key() {
    let descriptors = [
        rule("key: p", 1),
        rule("key: p, value: '/a/*/c*'", 2),
        rule("key: p, regex: ['/a/[0-9]+', 'x|xy']", 3),
        rule("key: p, value: '/a/*'", 4),
        rule("key: p, value: /a/1", 5),
        rule("key: p, value: 'ab*ba'", 6),
    ];
    let cases = [
        ("p=/a/1", Some(5)),
        ("p=/a/12", Some(3)),
        ("p=/a/12x", Some(4)),
        ("p=/a/", Some(4)),
        ("p=/a/b/c", Some(2)),
        ("p=xy", Some(3)),
        ("p=axy", Some(1)),
        ("p=abba", Some(6)),
        ("p=aba", Some(1)),
        ("q=/a/1", None),
    ];
    assert_limits(&rig(On::Memory, &descriptors).await, &cases).await;
}

#[tokio::test]
async fn depth_must_be_equal_and_nothing_backtracks() {
    let descriptors = [
        format!(
            "{}, descriptors: [{{{}}}]",
            rule("key: a, value: x", 1),
            rule("key: b", 2)
        ),
        format!("key: a, descriptors: [{{{}}}]", rule("key: c", 3)),
    ];
    let cases = [
        ("a=x", Some(1)),
        ("a=x,b=1", Some(2)),
        ("a=x,b=1,c=1", None),
        ("a=x,c=1", None),
        ("a=y,c=1", Some(3)),
        ("a=y", None),
    ];
    assert_limits(&rig(On::Memory, &descriptors).await, &cases).await;
}

#[tokio::test]
async fn a_star_in_a_key_matches_as_it_does_in_envoyproxy_ratelimit() {
    let descriptors = [
        rule("key: 'route/*', value: 'route/*'", 1),
        rule("key: 'x-*'", 2),
    ];
    let cases = [
        ("route/*=route/*", Some(1)),
        ("route/a=route/b", Some(1)),
        ("x-a=1", Some(2)),
        ("y=1", None),
    ];
    assert_limits(&rig(On::Memory, &descriptors).await, &cases).await;
}

#[tokio::test]
async fn the_longest_prefix_wins_and_mapped_addresses_are_ipv4() {
    let descriptors = [
        rule("key: ip, cidr: 10.0.0.0/8", 1),
        rule("key: ip, cidr: [10.1.0.0/16, '2001:db8::/32']", 2),
        rule("key: ip, cidr: '::ffff:192.0.2.0/120'", 3),
        rule("key: ip, cidr: '::/0'", 4),
        rule("key: ip, value: '10.*'", 5),
    ];
    let rig = rig(On::Memory, &descriptors).await;
    let cases = [
        ("ip=10.2.3.4", Some(1)),
        ("ip=10.1.3.4", Some(2)),
        ("ip=10.1.3.0/24", Some(2)),
        ("ip=10.0.0.0/7", Some(5)),
        ("ip=2001:DB8::1", Some(2)),
        ("ip=192.0.2.7", Some(3)),
        ("ip=::1", Some(4)),
        ("ip=::ffff:11.0.0.1", None),
        ("ip=junk", None),
    ];
    assert_limits(&rig, &cases).await;
    assert!(!rig.ask("ip=::ffff:10.2.3.4").await.passed());
}

#[tokio::test]
async fn odd_bytes_do_not_step_round_a_pattern() {
    let rig = rig(
        On::Memory,
        &[
            rule("key: r, regex: '/api/.*'", 0),
            rule("key: g, value: '/api/*'", 0),
        ],
    )
    .await;
    for (key, value) in ["r", "g"]
        .into_iter()
        .flat_map(|key| [(key, &b"/api/\xFF"[..]), (key, b"/api/a\nb")])
    {
        let entries = vec![Entry {
            key: key.into(),
            value: value.into(),
        }];
        assert!(
            !rig.decide([Descriptor {
                entries,
                ..Descriptor::default()
            }])
            .await
            .passed(),
            "{key} {value:?}"
        );
    }
}

#[tokio::test]
async fn values_share_a_counter_only_with_share_threshold() {
    let descriptors = [
        rule("key: own, value: 'f*'", 1),
        format!(
            "key: file, value: 'f*', share_threshold: true, descriptors: [{{{}}}]",
            rule("key: user", 1)
        ),
        rule("key: ip, cidr: 10.0.0.0/8, share_threshold: true", 1),
    ];
    let rig = rig(On::Memory, &descriptors).await;
    let calls = [
        "own=f1",
        "own=f2",
        "file=f1,user=a",
        "file=f2,user=a",
        "file=f2,user=b",
        "ip=10.0.0.1",
        "ip=10.0.0.2",
    ];
    for (call, passes) in calls
        .into_iter()
        .zip([true, true, true, false, true, true, false])
    {
        assert_eq!(rig.ask(call).await.passed(), passes, "{call}");
    }
}

#[tokio::test]
async fn unlimited_and_bare_rules_exempt_and_zero_denies() {
    let descriptors = [
        rule("key: ip", 0),
        "key: ip, cidr: 10.0.0.0/8, rate_limit: {unlimited: true}".into(),
        "key: ip, value: '::1'".into(),
    ];
    let rig = rig(On::Memory, &descriptors).await;
    assert_eq!(rig.ask("ip=10.0.0.1").await.outcome(), Outcome::Unlimited);
    assert_eq!(rig.ask("ip=::1").await.outcome(), Outcome::Allowed);
    assert_eq!(
        rig.ask("ip=192.0.2.1").await.verdict(),
        Some(Verdict::OverLimit)
    );
    let elsewhere = rig
        .limiter
        .decide(&Request::new("other", vec![descriptor("ip=192.0.2.1")]))
        .await;
    assert_eq!(elsewhere.outcome(), Outcome::Unmatched);
}

#[tokio::test]
async fn replaces_drops_a_named_limit_from_the_same_call() {
    let general = "key: user, rate_limit: {name: general, unit: hour, requests_per_unit: 1}";
    let rig = Rig::new(
        On::Memory,
        &rules(&[
            general,
            "key: vip, rate_limit: {unlimited: true, replaces: [{name: general}]}",
        ]),
    )
    .await;
    assert_eq!(rig.passing(3, "user=ann vip=yes").await, 3);
    assert_eq!(rig.passing(3, "user=ann").await, 1);
}

#[tokio::test]
async fn a_rejected_call_spends_nothing() {
    let rig = rig(
        On::Memory,
        &[
            rule("key: user", 1),
            "key: identity, value: missing, reject: unauthenticated".into(),
        ],
    )
    .await;
    assert_eq!(
        rig.ask("user=ann identity=missing").await.verdict(),
        Some(Verdict::Unauthenticated)
    );
    assert!(rig.ask("user=ann").await.passed());
}

#[tokio::test]
async fn a_call_past_the_limits_of_size_is_denied() {
    let rig = Rig::new(On::Memory, &per_hour(5000)).await;
    assert!(
        rig.decide(vec![descriptor("user=ann"); Request::MAX_DESCRIPTORS])
            .await
            .passed()
    );
    let refused = rig
        .decide(vec![descriptor("user=ann"); Request::MAX_DESCRIPTORS + 1])
        .await;
    assert_eq!(
        (refused.verdict(), refused.statuses.len()),
        (Some(Verdict::TooLarge), Request::MAX_DESCRIPTORS + 1)
    );
}

async fn a_shadow_limit_never_denies_and_never_spares_a_sibling(on: On) {
    let rig = rig(
        on,
        &[
            rule("key: trial, shadow_mode: true", 1),
            rule("key: user", 5),
        ],
    )
    .await;
    assert_eq!(rig.passing(2, "trial=a user=ann").await, 2);
    let third = rig.ask("trial=a user=ann").await;
    assert_eq!(
        (third.passed(), third.outcome(), third.left(1)),
        (true, Outcome::Shadow, 2)
    );
    assert_eq!(
        (
            third.refusal.unwrap().rule,
            third.headline.unwrap().limit.amount
        ),
        ("trial".into(), 5)
    );
    assert_eq!(rig.passing(5, "trial=a user=ann").await, 2);
}

async fn a_shadow_limit_can_be_tried_beside_the_enforced_one(on: On) {
    let rig = Rig::new(on, &per_hour(5)).await;
    assert_eq!(rig.passing(2, "user=ann").await, 2);
    let both = "[{unit: hour, requests_per_unit: 1, shadow_mode: true}, {unit: hour, requests_per_unit: 5}]";
    rig.reload(&rules(&[&format!("key: user, rate_limits: {both}")]));
    for outcome in [
        Outcome::Allowed,
        Outcome::Shadow,
        Outcome::Shadow,
        Outcome::Denied,
    ] {
        assert_eq!(rig.ask("user=ann").await.outcome(), outcome);
    }
}

async fn the_shadow_setting_covers_every_rule(on: On) {
    let rules = rules(&[
        &rule("key: user", 0),
        "key: identity, reject: unauthenticated",
    ]);
    let rig = Rig::with(on, &rules, |setup| setup.limiter.role = weir::Role::Shadow).await;
    let own_limit = Descriptor {
        limit: Some((0, Unit::Hour.into())),
        ..descriptor("any=thing")
    };
    let decision = rig
        .decide([
            descriptor("user=ann"),
            descriptor("identity=missing"),
            own_limit,
        ])
        .await;
    assert!(
        decision.passed()
            && decision
                .statuses
                .iter()
                .all(|status| status.outcome == Outcome::Shadow)
    );
}

async fn quotas_deny_only_when_all_are_over(on: On) {
    let small = "key: small, quota_mode: true, metadata: {pool: small, tags: {a: 1}}, rate_limit: {unit: minute, requests_per_unit: 1}";
    let rig = rig(
        on,
        &[
            small.into(),
            rule(
                "key: large, quota_mode: true, metadata: {pool: large, tags: {b: true}}",
                2,
            ),
        ],
    )
    .await;
    assert_eq!(
        json!(rig.ask("small=a large=a").await.metadata),
        json!({"pool": "small", "tags": {"a": 1, "b": true}})
    );
    let second = rig.ask("small=a large=a").await;
    assert_eq!((second.passed(), second.outcome()), (true, Outcome::Denied));
    assert_eq!(
        json!(second.metadata),
        json!({"pool": "large", "tags": {"b": true}})
    );
    assert_eq!(rig.ask("small=a large=a").await.retry(), Some(MINUTE));
}

async fn a_descriptor_may_bring_its_own_limit(on: On) {
    let rig = Rig::new(on, &per_hour(1)).await;
    for text in ["user=ann", "no=rule"] {
        let own = Descriptor {
            limit: Some((2, Unit::Minute.into())),
            ..descriptor(text)
        };
        for retry in [None, None, Some(MINUTE)] {
            assert_eq!(rig.decide([own.clone()]).await.retry(), retry);
        }
        assert_eq!(
            rig.limiter
                .decide(&Request::new("other", vec![own]))
                .await
                .outcome(),
            Outcome::Unmatched
        );
    }
}

#[tokio::test]
async fn a_shadow_rule_replaces_no_enforced_limit() {
    let descriptors = [
        "key: user, rate_limit: {name: base, unit: hour, requests_per_unit: 1}",
        "key: plan, shadow_mode: true, rate_limit: {unit: hour, requests_per_unit: 9, replaces: [{name: base}]}",
    ];
    for (as_ratelimit, passing) in [(false, 1), (true, 3)] {
        let adjust = |setup: &mut Setup| setup.limiter.as_ratelimit = as_ratelimit;
        let rig = Rig::with(On::Memory, &rules(&descriptors), adjust).await;
        assert_eq!(rig.passing(3, "user=ann plan=pro").await, passing);
    }
}

#[tokio::test]
async fn a_rejected_call_spends_only_its_own_address() {
    let always = "rate_limit: {unit: hour, requests_per_unit: 9, charge: always}";
    let descriptors = [
        &format!("key: remote_address, cidr: 10.0.0.0/8, share_threshold: true, {always}"),
        &format!("key: remote_address, {always}"),
        &format!("key: service, {always}"),
        "key: identity, reject: unauthenticated",
    ];
    let rig = Rig::new(On::Memory, &rules(&descriptors)).await;
    let call = "remote_address=10.0.0.1 remote_address=192.0.2.1 service=all";
    let rejected = rig.ask(&format!("{call} identity=missing")).await;
    assert_eq!(rejected.verdict(), Some(Verdict::Unauthenticated));
    let decision = rig.ask(call).await;
    assert_eq!([0, 1, 2].map(|index| decision.left(index)), [8, 7, 8]);
}

#[tokio::test]
async fn there_is_no_time_to_retry_where_no_retry_can_pass() {
    let quota = |fields, amount| rule(&format!("{fields}, quota_mode: true"), amount);
    let descriptors = [
        rule("key: none", 0),
        rule("key: one", 1),
        quota("key: empty", 0),
        quota("key: spent", 1),
    ];
    let rig = rig(On::Memory, &descriptors).await;
    assert!(rig.ask("one=a spent=a").await.passed());
    for (call, retry) in [
        ("none=a", None),
        ("one=a none=a", None),
        ("one=a", Some(HOUR)),
        ("empty=a", None),
        ("empty=a spent=a", Some(HOUR)),
    ] {
        let decision = rig.ask(call).await;
        assert_eq!(
            (decision.passed(), decision.retry()),
            (false, retry),
            "{call}"
        );
    }
    let too_costly = rig.spend(2, "one=b").await;
    assert_eq!(
        (too_costly.verdict(), too_costly.retry()),
        (Some(Verdict::TooLarge), None)
    );
}
