//! `weir check --envoy`, on the shipped pair with one thing wrong at a time.

use crate::support::envoy::edit;
use crate::support::process::repo_text;
use crate::support::weir::{command, folder_with, run};
use crate::support::{per_hour, rules};

fn check(config: &str, rules: &str) -> (i32, String) {
    let folder = folder_with(&[("envoy.yaml", config), ("config/rules.yaml", rules)]);
    run(command()
        .current_dir(&folder)
        .args(["check", "--envoy", "envoy.yaml"]))
}

#[test]
fn the_shipped_pairs_are_clean() {
    for config in ["envoy/envoy.yaml", "envoy/ext_authz.yaml"] {
        let (code, output) = run(command().args(["check", "--envoy", config]));
        assert!(code == 0 && output.starts_with("OK"), "{output}");
    }
}

#[test]
fn each_trap_is_reported_with_its_line() {
    let cases = [
        ("domain: api", "domain: apo", "did you mean \"api\"?"),
        (
            "descriptor_value: all",
            "descriptor_value: al",
            "`service=al` matches no rule: the nearest is `service=all`",
        ),
        (
            "descriptor_key: plan",
            "descriptor_key: tier",
            "no descriptor that Envoy sends can match `plan=pro,user`",
        ),
        (
            "use_remote_address: true",
            "use_remote_address: false",
            "choose this address",
        ),
        ("merge_slashes: true", "merge_slashes: false", "`//login`"),
        (
            "text: request.url_path",
            "text: request.path",
            "includes the query",
        ),
        (
            "{prefix: /chat, ignore_case: true}",
            "{exact: /chat}",
            "includes the query",
        ),
        (
            "failure_mode_deny: true",
            "enable_x_ratelimit_headers: DRAFT_VERSION_03",
            "X-RateLimit header twice",
        ),
        (
            "failure_mode_deny: true",
            "response_headers_to_add: [{header: {key: Retry-After, value: '1'}}]",
            "Retry-After twice",
        ),
        ("failure_mode_deny: true", "stage: 1", "never calls Weir"),
        (
            "descriptor_key: lease",
            "descriptor_key: slot",
            "returns its `lease`",
        ),
    ];
    for (from, to, cause) in cases {
        let (code, output) = check(
            &edit(&repo_text("envoy/envoy.yaml"), from, to),
            &repo_text("config/api.yaml"),
        );
        let line = output
            .lines()
            .find(|line| line.contains(cause))
            .unwrap_or_else(|| panic!("{to}: {output}"));
        assert!(
            code == 1 && line.split(':').nth(1).unwrap().parse::<u32>().is_ok(),
            "{line}"
        );
    }
}

#[test]
fn traps_in_a_routes_own_rate_limits_are_reported() {
    let config = |rate_limit: &str| {
        let filter = "{typed_config: {'@type': type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit, domain: api}}";
        format!(
            "http_filters: [{filter}]\nroute_config: {{routes: [{{route: {{rate_limits: [{{{rate_limit}}}]}}}}]}}"
        )
    };
    let header = |name| {
        format!("actions: [{{request_headers: {{header_name: '{name}', descriptor_key: user}}}}]")
    };
    let cases = [
        (
            header("x-user"),
            "a request without \"x-user\" skips this limit",
        ),
        (header(":path"), "`:path` includes the query"),
        (header("X-Forwarded-For"), "any address"),
        (
            format!("{}, hits_addend: {{number: 5}}", header(":method")),
            "ignores `hits_addend`",
        ),
    ];
    for (rate_limit, cause) in cases {
        let (code, output) = check(&config(&rate_limit), &per_hour(1));
        assert!(
            code == 1 && output.starts_with("envoy.yaml:2: ") && output.contains(cause),
            "{output}"
        );
    }
    assert_eq!(check(&config(&header(":method")), &per_hour(1)).0, 0);
    assert!(
        check("static_resources: {}", &rules(&[]))
            .1
            .contains("no rate limit filter")
    );
}

#[test]
fn ext_authz_needs_an_authz_block_whose_descriptors_match() {
    let config = repo_text("envoy/ext_authz.yaml");
    assert!(
        check(&config, &per_hour(1))
            .1
            .contains("no domain has an `authz` block")
    );
    let (code, output) = check(
        &config,
        &edit(
            &repo_text("config/edge.yaml"),
            "key: remote_address",
            "key: remote_addr",
        ),
    );
    assert!(
        code == 1
            && output.contains("`remote_address=…` matches no rule: the nearest is `remote_addr`"),
        "{output}"
    );
}

#[test]
fn the_set_ups_for_tokens_and_logins_fit_their_rules() {
    for name in ["llm", "login"] {
        let [rules, config] = ["config", "envoy"]
            .map(|folder| crate::support::process::repo(&format!("{folder}/{name}.yaml")));
        let (code, output) = run(command().arg("check").arg(rules).arg("--envoy").arg(config));
        assert!(code == 0 && output.starts_with("OK"), "{output}");
    }
}
