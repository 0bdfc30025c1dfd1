//! `weir test`.

use crate::support::rules;
use crate::support::weir::{command, folder_with, run, run_with};

fn test(steps: &str, options: &str) -> (i32, String) {
    let rules = rules(&[
        "key: user, rate_limit: {name: minute, unit: minute, requests_per_unit: 2, penalty: {after: 9, block: 1h}}",
        "key: trial, shadow_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}",
    ]);
    let tests = format!("tests:\n- name: a test\n  steps:\n  - {{call: user=a}}\n  - {{{steps}}}");
    run_with(
        &[("config/a.yaml", &rules), ("t.yaml", &tests)],
        &format!("test t.yaml{options}"),
    )
}

#[test]
fn the_shipped_tests_pass_where_init_writes_them() {
    let folder = folder_with(&[]);
    run(command().current_dir(&folder).arg("init"));
    assert_eq!(
        run(command().current_dir(&folder).arg("test")),
        (0, "OK: 12 tests passed\n".into())
    );
}

#[test]
fn each_expectation_can_pass_and_can_fail() {
    for (step, right, wrong, failure) in [
        (
            "call: user=a",
            "expect: allowed",
            "expect: denied",
            "expected denied, but got allowed",
        ),
        (
            "call: user=a, times: 3, every: 20s",
            "allowed: 1",
            "expect: allowed",
            "call 2, at 20s: expected allowed, but got over_limit",
        ),
        (
            "call: user=a, at: 1m, times: 3",
            "allowed: 2",
            "allowed: 1",
            "expected allowed: 1, but got 2",
        ),
        (
            "call: user=b",
            "left: 1",
            "left: 0",
            "expected left: 0, but got 1",
        ),
        (
            "call: user=a, at: 500ms, cost: 2",
            "retry_after: 1m",
            "retry_after: 59s",
            "but got 1m",
        ),
        (
            "call: [trial=a, user=a], cost: 3",
            "rule: minute",
            "rule: hour",
            "but got minute",
        ),
        (
            "call: user=a, cost: 3",
            "expect: too_large",
            "expect: over_limit",
            "but got too_large",
        ),
        (
            "call: trial=a, cost: 2",
            "expect: shadow",
            "expect: denied",
            "but got shadow",
        ),
        (
            "call: usr=a",
            "expect: unmatched",
            "expect: allowed",
            "did you mean \"user\"?",
        ),
        (
            "call: usr=a",
            "expect: unmatched",
            "allowed: 1",
            "but got unmatched",
        ),
    ] {
        assert_eq!(
            test(&format!("{step}, {right}"), ""),
            (0, "OK: 1 test passed\n".into())
        );
        let (code, output) = test(&format!("{step}, {wrong}"), "");
        let has_step_and_rule = output.starts_with("t.yaml:5: FAILED: a test\nStep 2, ")
            && output.contains("(config/a.yaml:");
        assert!(
            code == 1 && has_step_and_rule && output.contains(failure),
            "{output}"
        );
    }
    let (code, output) = test("call: [trial=a, user=a], cost: 2, left: 9", " --json");
    let report: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!(
        (
            code,
            &report["tests"][0]["failure"]["decided_by"]["rule"]["path"]
        ),
        (1, &"user".into())
    );
}

#[test]
fn a_mistake_in_a_test_is_named() {
    for (step, cause) in [
        ("call: user=a", "t.yaml:2: this test expects nothing"),
        (
            "call: user=a, expcet: allowed",
            "t.yaml:5: unknown field \"expcet\": did you mean `expect`?",
        ),
        ("call: user=a, expect: alowed", "did you mean `allowed`?"),
        ("call: user, left: 1", "\"user\" has no value"),
        ("call: user=a,path=b, left: 1", "in quotes"),
        ("call: user=a, left: 1, expect: ", "is blank"),
        ("left: 1", "missing `call`"),
        ("call: user=a, left: 1, times: 99999999", "at most 10000000"),
        (
            "call: user=a, left: 1, times: 9999999, every: 300d",
            "past the year 3000",
        ),
    ] {
        let (code, output) = test(step, "");
        assert!(code == 1 && output.contains(cause), "{step}: {output}");
    }
}
