//! Rules as they are kept: inside Kubernetes manifests.

use std::fs::File;

use base64::prelude::*;
use serde_json::json;

use crate::support::per_hour;
use crate::support::weir::{check_rules, command, folder_with, run, run_with};

const OTHERS: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata: {labels: {app: a, app: a}}
---
apiVersion: v1
kind: ConfigMap
data:
  app.yaml: |
    domain: example.com
    port: 80
  nginx.conf: 'server { domain: [ }'
---
";

fn config_map(rules: &str) -> String {
    format!(
        "apiVersion: v1\nkind: ConfigMap\ndata:\n  config.yaml: |-\n    {}",
        rules.replace('\n', "\n    ")
    )
}

#[test]
fn rules_in_a_manifest_are_those_that_would_be_served() {
    let rules = per_hour(5).trim_end().to_owned();
    let entry = json!({"config.yaml": rules});
    let manifests = [
        config_map(&rules),
        format!("{OTHERS}{}", config_map(&rules)),
        format!("{OTHERS}{}", config_map(&rules)).replace('\n', "\r\n"),
        format!("apiVersion: v1\nkind: List\nitems:\n- {}", config_map(&rules).replace('\n', "\n  ")),
        json!({"apiVersion": "v1", "kind": "ConfigMapList", "items": [{"data": entry}]}).to_string(),
        json!({"apiVersion": "v1", "kind": "Secret", "data": {"a": BASE64_STANDARD.encode(&rules)}}).to_string(),
    ];
    for manifest in manifests {
        assert_eq!(check_rules(&manifest), check_rules(&rules), "{manifest}");
    }
    let (code, output) = check_rules(OTHERS);
    assert!(
        code == 1 && output.contains("no ConfigMap or Secret among them holds rules"),
        "{output}"
    );
}

#[test]
fn a_problem_has_the_outer_files_line() {
    for (rules, problem) in [
        (
            per_hour(5).replace("hour", "huor"),
            "config/a.yaml:19: unknown unit",
        ),
        (
            per_hour(5).replace("}}", "}}}"),
            "config/a.yaml:19: this is not valid YAML",
        ),
        (
            per_hour(5).replace("descriptors", "descriptor"),
            "config/a.yaml:18: unknown field",
        ),
    ] {
        let (code, output) = check_rules(&format!("{OTHERS}{}", config_map(&rules)));
        assert!(
            code == 1 && output.starts_with(problem) && output.lines().count() == 1,
            "{output}"
        );
    }
}

#[test]
fn each_command_reads_manifests_from_standard_input() {
    let folder = folder_with(&[
        (
            "chart.yaml",
            &format!("{OTHERS}{}", config_map(&per_hour(5))),
        ),
        ("test.yaml", "tests: [{steps: [{call: user=a, left: 4}]}]"),
    ]);
    for (args, expected) in [
        ("check -", "OK: 1 rule"),
        ("explain api user=a --rules -", "(stdin:19)"),
        ("test test.yaml --rules -", "OK: 1 test"),
    ] {
        let chart = File::open(folder.path().join("chart.yaml")).unwrap();
        let (code, output) = run(command()
            .current_dir(&folder)
            .args(args.split(' '))
            .stdin(chart));
        assert!(code == 0 && output.contains(expected), "{output}");
    }
}

#[test]
fn a_file_of_another_kind_is_named_for_what_it_is() {
    for (text, args, cause) in [
        (
            config_map(&per_hour(5)),
            "serve",
            "this is a Kubernetes \"ConfigMap\"",
        ),
        (
            "static_resources: {}\nadmin: {}".into(),
            "check",
            "this is an Envoy config",
        ),
        ("tests: []".into(), "check", "for `weir test`"),
        (
            "a: b\n{{- if .Values.on }}\nc: d".into(),
            "check",
            "helm template",
        ),
    ] {
        let (code, output) = run_with(&[("config/a.yaml", &text)], args);
        assert!(code == 1 && output.contains(cause), "{output}");
    }
}

#[test]
fn an_entry_with_only_pools_is_rules_too() {
    let pools = config_map("domain: api\npools: {all: {unit: hour, requests_per_unit: 9}}");
    let member = config_map("domain: api\ndescriptors: [{key: a, rate_limit: {pool: all}}]");
    let (code, output) = check_rules(&format!("{pools}\n---\n{member}"));
    assert_eq!(code, 0, "{output}");
}
