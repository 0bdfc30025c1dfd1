//! `normalize`: every spelling of a value gets one rule and one counter.

use crate::support::rig::*;
use crate::support::weir::check_rules;

on_both_stores!(an_exact_rule_keeps_its_usage_when_its_key_gets_a_form);

/// Each descriptor has a limit an hour, of 1 for the first, 2 for the second, and so on.
fn rules(settings: &str, descriptors: &[&str]) -> String {
    let mut rules = format!("domain: api\n{settings}\ndescriptors:\n");
    for (amount, fields) in (1..).zip(descriptors) {
        rules +=
            &format!("  - {{{fields}, rate_limit: {{unit: hour, requests_per_unit: {amount}}}}}\n");
    }
    rules
}

const FORMS: &str = "normalize: {path: path, user: case, ip: address}";
const AUTHZ: &str = "authz: {descriptors: [[path]]}";

async fn assert_rules(rules: &str, cases: &[(&str, u64)]) {
    let rig = Rig::new(On::Memory, rules).await;
    for (text, amount) in cases {
        let usage = rig.decide([descriptor(text)]).await.statuses[0]
            .usage
            .clone();
        assert_eq!(
            usage.map_or(0, |usage| usage.limit.amount),
            *amount,
            "{text}"
        );
    }
}

#[tokio::test]
async fn values_in_the_rules_are_read_the_same_way() {
    let descriptors = [
        "key: path, value: /Login/",
        "key: path, value: /API/*",
        "key: path, regex: '/Users/[0-9]+/'",
        "key: path, value: '*/admin'",
        "key: user, value: ' Ann'",
        "key: ip, cidr: '2001:db8::1/128'",
        "key: ip, value: '2001:db8:0:1::7'",
        "key: other, value: Ann",
    ];
    let cases = [
        ("path=/x/../LOGIN;a?b", 1),
        ("path=/api/v1", 2),
        ("path=/api/", 2),
        ("path=/apix", 0),
        ("path=/USERS/7", 3),
        ("path=/Admin/", 4),
        ("user=ANN ", 5),
        ("ip=2001:db8::1", 6),
        ("ip=2001:db8::2", 0),
        ("ip=2001:db8:0:1::8", 7),
        ("other=Ann", 8),
        ("other=ann", 0),
    ];
    assert_rules(&rules(FORMS, &descriptors), &cases).await;
}

#[tokio::test]
async fn spellings_share_a_counter_and_other_values_do_not() {
    let rules = rules(FORMS, &["key: path", "key: user", "key: ip"]);
    let rig = Rig::new(On::Memory, &rules).await;
    for (spellings, other) in [
        (&["path=/a", "path=/A/"][..], "path=/b"),
        (&["user=éva", "user=Éva", "user=ÉVA"], "user=eva"),
        (&["ip=::1", "ip=::2", "ip=::3", "ip=::4"], "ip=1::1"),
        (
            &[
                "ip=1.2.3.4",
                "ip=::ffff:1.2.3.4",
                "ip=1.2.3.4",
                "ip=::ffff:102:304",
            ],
            "ip=::ffff:1.2.3.5",
        ),
    ] {
        for (index, text) in spellings.iter().enumerate() {
            assert_eq!(
                rig.ask(text).await.passed(),
                index + 1 < spellings.len(),
                "{text}"
            );
        }
        assert!(rig.ask(other).await.passed(), "{other}");
    }
    rig.limiter
        .reset("api", &descriptor("path=/A;x"), weir::Resetting::All)
        .await
        .unwrap();
    assert!(rig.ask("path=/a").await.passed());
}

async fn an_exact_rule_keeps_its_usage_when_its_key_gets_a_form(on: On) {
    let descriptors = ["key: path, value: /API/v1/"];
    let rig = Rig::new(on, &rules("", &descriptors)).await;
    assert!(rig.ask("path=/API/v1/").await.passed());
    for settings in [FORMS, AUTHZ] {
        rig.reload(&rules(settings, &descriptors));
        assert!(!rig.ask("path=/api/v1").await.passed());
    }
}

#[tokio::test]
async fn two_rules_for_one_value_are_an_error_unless_the_form_is_only_the_default() {
    let descriptors = [
        "key: path, value: /Admin",
        "key: path, value: /admin",
        "key: path, value: /admin/",
    ];
    let (code, output) = check_rules(&rules(FORMS, &descriptors));
    assert!(
        code == 1
            && output.contains(":5: with `normalize`, this is the same value as \"path=/Admin\""),
        "{output}"
    );

    let by_default = rules(AUTHZ, &descriptors);
    let (code, output) = check_rules(&by_default);
    assert!(
        code == 0 && output.contains("note: this is another spelling"),
        "{output}"
    );
    let cases = [
        ("path=/Admin?x", 1),
        ("path=/admin", 2),
        ("path=/admin/", 3),
        ("path=/ADMIN", 2),
    ];
    assert_rules(&by_default, &cases).await;
    let apart = rules(&format!("{AUTHZ}\nnormalize: {{path: none}}"), &descriptors);
    assert_rules(&apart, &[("path=/Admin", 1), ("path=/ADMIN", 0)]).await;
}

#[test]
fn a_bad_form_is_named() {
    for (settings, message) in [
        (
            "normalize: {ip: adress}",
            ":2: unknown form \"adress\": did you mean `address`?",
        ),
        (
            "normalize: [path]",
            ":2: `normalize` must give each key its form",
        ),
        (
            "normalize: {a: case}\ndescriptors: []\n---\ndomain: api\nnormalize: {a: path}",
            ":6: another document",
        ),
    ] {
        let (code, output) = check_rules(&rules(settings, &["key: a"]));
        assert!(code == 1 && output.contains(message), "{output}");
    }
}

#[tokio::test]
async fn a_form_makes_no_pattern_match_other_paths_or_miss_its_own() {
    let descriptors = [
        "key: path, value: '*;*'",
        "key: path, value: /static/*/",
        "key: path, regex: '/u/[^A-Z]+'",
        "key: user, value: 'ΟΔΟΣ*'",
        "key: user, regex: İpek",
    ];
    let rules = rules(FORMS, &descriptors);
    let cases = [
        ("path=/home", 0),
        ("path=/static/x/", 2),
        ("path=/u/abc", 3),
        ("user=ΟΔΟΣΑ", 4),
        ("user=İpek", 5),
    ];
    assert_rules(&rules, &cases).await;
    assert!(
        check_rules(&rules)
            .1
            .contains(":4: note: \"path\" has the form `path`")
    );
    let (code, output) = check_rules(&self::rules(
        FORMS,
        &["key: path, value: /A/*", "key: path, value: /a/*"],
    ));
    assert!(code == 1 && output.contains("the same value"), "{output}");
}

#[tokio::test]
async fn a_host_with_its_own_rule_shares_nothing_with_its_neighbours() {
    let rig = Rig::new(
        On::Memory,
        &rules(FORMS, &["key: ip, cidr: '2001:db8::1'", "key: ip"]),
    )
    .await;
    assert_eq!(rig.passing(3, "ip=2001:db8::2").await, 2);
    assert_eq!(rig.passing(3, "ip=2001:db8::1").await, 1);
}
