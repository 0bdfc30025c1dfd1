//! `weir check --envoy`: the shipped pair with one thing wrong at a time, and configs in every form.

use serde_json::{Value, json};

use crate::support::envoy::{Envoy, edit};
use crate::support::process::repo_text;
use crate::support::weir::{Weir, command, get, run, run_with};
use crate::support::{per_hour, per_user, rules};

const TYPES: &str = "type.googleapis.com/envoy.extensions.filters";
const BY_ADDRESS: &str = "[{actions: [{remote_address: {}}]}]";
const PER_ADDRESS: &str = "key: remote_address, rate_limit: {unit: hour, requests_per_unit: 1}";

/// The ids that fail, and the notes' ids after a `?`.
fn findings(configs: &[&str], rules: &str) -> Vec<String> {
    let names = ["0.yaml", "1.yaml"];
    let mut files: Vec<_> = names.into_iter().zip(configs.iter().copied()).collect();
    let options: String = files
        .iter()
        .map(|(name, _)| format!(" --envoy {name}"))
        .collect();
    files.push(("config/rules.yaml", rules));
    let (code, output) = run_with(&files, &format!("check --json{options}"));
    let report: Value = serde_json::from_str(&output).expect(&output);
    assert_eq!(code == 0, report["problems"] == json!([]), "{output}");
    let ids = |list: &str, mark: &str| -> Vec<String> {
        let items = report[list].as_array().unwrap().iter();
        items
            .map(|item| format!("{mark}{}", item["id"].as_str().expect(&output)))
            .collect()
    };
    let mut ids = [ids("problems", ""), ids("notes", "?")].concat();
    ids.sort();
    ids.dedup();
    ids
}

fn failures(configs: &[&str], rules: &str) -> String {
    let mut ids = findings(configs, rules);
    ids.retain(|id| !id.starts_with('?'));
    ids.join(" ")
}

fn filter(name: &str, fields: &str) -> String {
    format!(
        "{{name: {name}, typed_config: {{'@type': {TYPES}.http.ratelimit.v3.RateLimit, domain: api, {fields}}}}}"
    )
}

fn per_route(name: &str, fields: &str) -> String {
    format!(
        "typed_per_filter_config: {{{name}: {{'@type': {TYPES}.http.ratelimit.v3.RateLimitPerRoute, {fields}}}}}"
    )
}

fn manager(filters: &str, host: &str) -> String {
    format!(
        "use_remote_address: true\nhttp_filters: [{filters}]\nroute_config: {{virtual_hosts: [{{{host}}}]}}\n"
    )
}

fn route(fields: &str) -> String {
    format!("routes: [{{match: {{prefix: /}}, route: {{cluster: app, {fields}}}}}]")
}

#[test]
fn the_shipped_pairs_are_clean() {
    for (rules, config) in [
        ("config", "envoy/envoy.yaml"),
        ("config", "envoy/ext_authz.yaml"),
        ("config", "envoy/llm.yaml"),
        ("config", "envoy/login.yaml"),
        ("deploy/istio/rules.yaml", "deploy/istio/envoy-filter.yaml"),
        (
            "deploy/kubernetes/rules.yaml",
            "deploy/kubernetes/envoy.yaml",
        ),
    ] {
        let (code, output) = run(command().args(["check", "--strict", rules, "--envoy", config]));
        assert!(code == 0 && output.starts_with("OK"), "{output}");
    }
}

#[test]
fn each_slip_in_the_shipped_config_is_found() {
    let closed = "failure_mode_deny: true";
    let cases = [
        ("domain: api", "domain: apo", "unknown-domain"),
        (
            "{cluster_name: weir}",
            "{cluster_name: wier}",
            "unknown-cluster",
        ),
        (
            closed,
            "failure_mode_deny: true\n@filter_enabled: {default_value: {numerator: 0}}",
            "not-enforced",
        ),
        (
            "descriptor_value: all",
            "descriptor_value: al",
            "unmatched-descriptor unreached-rule",
        ),
        (
            "use_remote_address: true",
            "use_remote_address: false",
            "forged-address",
        ),
        (
            "merge_slashes: true",
            "merge_slashes: false",
            "path-spelling",
        ),
        (
            "{prefix: /chat, ignore_case: true}",
            "{exact: /chat}",
            "raw-path",
        ),
        (
            "{prefix: /chat, ignore_case: true}",
            "{prefix: /chat}",
            "?path-spelling",
        ),
        // The rules' `normalize` cuts the query.
        ("text: request.url_path", "text: request.path", ""),
        (
            "explicit_http_config: {http2_",
            "explicit_http_config: {http_",
            "http1-cluster",
        ),
        (closed, "failure_mode_deny: false", "?fails-open"),
        (
            closed,
            "failure_mode_deny: true\n@enable_x_ratelimit_headers: 1",
            "duplicate-headers",
        ),
        (
            closed,
            "failure_mode_deny: true\n@response_headers_to_add: {header: {key: Retry-After}}",
            "duplicate-headers",
        ),
        (
            closed,
            "failure_mode_deny: true\n@filter_enforced: {default_value: {numerator: 99}}",
            "?not-enforced",
        ),
        (
            closed,
            "failure_mode_deny: true\n@metadata_namespace: limits",
            "lease-not-returned",
        ),
        (closed, "failure_mode_deny: true\n@stage: 1", ""),
        ("timeout: 5s", "timeout: 0.05s", "?short-timeout"),
        ("max_pending_requests: 100000, ", "", "?circuit-breakers"),
        (
            "max_request_headers_kb: 32",
            "max_request_headers_kb: 60",
            "?burst-limits",
        ),
        ("DROP_HEADER", "ALLOW", "?underscores"),
        (
            "header_name: x-plan",
            "header_name: x-tier",
            "?forged-identity",
        ),
        (
            "descriptor_value: all",
            "descriptor_value: '%REQ(x-a)%'",
            "?literal-value",
        ),
        (
            "descriptor_key: lease",
            "descriptor_key: slot",
            "lease-not-returned unmatched-descriptor",
        ),
        (", default_value: \"-\"", "", "lease-lost"),
        (
            "has(response.code) ? response.code : 0",
            "response.code",
            "lease-lost",
        ),
        (
            "descriptor_key: status",
            "descriptor_key: code",
            "unsettled",
        ),
        (
            "- name: envoy.filters.http.ratelimit",
            "- name: limiter",
            "ignored-actions never-calls",
        ),
    ];
    let (config, rules) = (repo_text("envoy/envoy.yaml"), repo_text("config/api.yaml"));
    for (from, to, expected) in cases {
        let edited = edit(&config, from, &to.replace('@', &" ".repeat(22)));
        assert_eq!(findings(&[&edited], &rules).join(" "), expected, "{to}");
    }
    let plain = edit(
        &rules,
        "{path: path, user: case, remote_address: address}",
        "{}",
    );
    assert_eq!(
        findings(&[&config], &plain),
        ["?address-spelling", "?path-spelling"]
    );
    let plain = edit(&repo_text("config/login.yaml"), "username: case, ", "");
    assert_eq!(
        findings(&[&repo_text("envoy/login.yaml")], &plain),
        ["?name-spelling"]
    );
}

#[test]
fn a_finding_has_its_line_and_can_be_allowed() {
    let config = edit(
        &repo_text("envoy/envoy.yaml"),
        "timeout: 5s",
        "timeout: 0.02s",
    );
    let config = edit(&config, "descriptor_value: all", "descriptor_value: al");
    let line = config
        .lines()
        .position(|line| line.ends_with("value: al}"))
        .unwrap();
    let files = [
        ("envoy.yaml", &*config),
        ("config/api.yaml", &repo_text("config/api.yaml")),
    ];
    let check = |options: &str| run_with(&files, &format!("check --envoy envoy.yaml{options}"));
    let (code, output) = check("");
    let finding = format!(
        "envoy.yaml:{line}: the descriptor `service=al,remote_address=…` matches no rule: the nearest is `service=all,remote_address`"
    );
    assert!(
        code == 1 && output.contains(&finding) && output.contains("[unreached-rule]"),
        "{output}"
    );
    let allowed = " --allow unmatched-descriptor,unreached-rule";
    assert_eq!(check(" --allow unreached-rule").0, 1);
    assert_eq!(check(allowed).0, 0);
    assert_eq!(check(&format!("{allowed} --strict")).0, 1);
    assert_eq!(
        check(&format!("{allowed} --strict --allow short-timeout")).0,
        0
    );
    assert_eq!(check(" --allow nonsense").0, 2);
}

#[test]
fn a_config_is_read_in_every_form() {
    let (plain, limits) = (filter("rl", ""), format!("rate_limits: {BY_ADDRESS}"));
    let usual = manager(&plain, &route(&limits));
    let camel = [
        "use_remote_address",
        "http_filters",
        "route_config",
        "virtual_hosts",
        "rate_limits",
        "typed_config",
        "remote_address",
    ]
    .iter()
    .fold(usual.clone(), |config, name| {
        let mut words = name.split('_');
        let first = words.next().unwrap().to_owned();
        config.replace(
            name,
            &words.fold(first, |camel, word| {
                camel + &word[..1].to_uppercase() + &word[1..]
            }),
        )
    });
    let in_struct = format!(
        "{{name: rl, typed_config: {{'@type': type.googleapis.com/xds.type.v3.TypedStruct, type_url: {TYPES}.http.ratelimit.v3.RateLimit, value: {{domain: api}}}}}}"
    );
    let by_rds =
        format!("use_remote_address: true\nhttp_filters: [{plain}]\nrds: {{route_config_name: r}}");
    let routes = format!(
        "resources: [{{name: r, virtual_hosts: [{{{}}}]}}]",
        route(&limits)
    );
    let discovered = format!(
        "resources: [{{'@type': a/envoy.config.core.v3.TypedExtensionConfig, {}]",
        &plain[1..]
    );
    let network = format!(
        "filters: [{{typed_config: {{'@type': {TYPES}.network.ratelimit.v3.RateLimit, domain: api, descriptors: [{{entries: [{{key: remote_address, value: '%DOWNSTREAM_REMOTE_ADDRESS%'}}]}}]}}}}]"
    );
    let patch = |target: &str, value: &str| {
        format!("spec: {{configPatches: [{{applyTo: {target}, patch: {{value: {value}}}}}]}}")
    };
    let held = format!(
        "apiVersion: v1\nkind: ConfigMap\ndata:\n  envoy.yaml: |\n    {}",
        usual.replace('\n', "\n    ")
    );
    let cases: [&[&str]; 10] = [
        &[&usual],
        &[&camel],
        &[&usual.replace(BY_ADDRESS, "{actions: {remote_address: {}}}")],
        &[&manager(&in_struct, &route(&limits))],
        &[&by_rds, &routes],
        &[
            &manager("{name: rl, config_discovery: {}}", &route(&limits)),
            &discovered,
        ],
        &[&network],
        &[
            &patch("HTTP_FILTER", &plain),
            &patch("VIRTUAL_HOST", &format!("{{{limits}}}")),
        ],
        &[
            &patch("HTTP_FILTER", &plain),
            &patch("HTTP_ROUTE", &format!("{{route: {{{limits}}}}}")),
        ],
        &[&held],
    ];
    for configs in cases {
        assert_eq!(failures(configs, &rules(&[PER_ADDRESS])), "", "{configs:?}");
        assert_eq!(
            failures(configs, &per_hour(1)),
            "unmatched-descriptor unreached-rule",
            "{configs:?}"
        );
    }
    assert!(findings(&[&by_rds], &per_hour(1)).contains(&"?unchecked".into()));
    assert_eq!(failures(&[&by_rds], &per_hour(1)), "");
    assert_eq!(
        failures(&["static_resources: {}"], &per_hour(1)),
        "no-filter"
    );
    let wildcard = patch(
        "VIRTUAL_HOST, match: {routeConfiguration: {vhost: {name: '*'}}}",
        &format!("{{{limits}}}"),
    );
    assert_eq!(
        failures(
            &[&patch("HTTP_FILTER", &plain), &wildcard],
            &rules(&[PER_ADDRESS])
        ),
        "ignored-actions"
    );
}

#[test]
fn istios_patches_apply_only_where_they_say() {
    let (config, rules) = (
        repo_text("deploy/istio/envoy-filter.yaml"),
        repo_text("deploy/istio/rules.yaml"),
    );
    let (vhost, before) = (
        "VIRTUAL_HOST\n      match: {context: GATEWAY}",
        "INSERT_BEFORE",
    );
    for (from, to, expected) in [
        (
            vhost,
            "VIRTUAL_HOST\n      match: {context: SIDECAR_INBOUND}",
            "ignored-actions never-calls",
        ),
        (before, "INSERT_AFTER", "never-calls"),
        (
            "{name: envoy.filters.http.router}",
            "{name: envoy.router}",
            "never-calls",
        ),
    ] {
        assert_eq!(
            failures(&[&edit(&config, from, to)], &rules),
            expected,
            "{to}"
        );
    }
    assert_eq!(
        failures(
            &[&config, &edit(&config, "ingressgateway", "other")],
            &rules
        ),
        ""
    );
    assert_eq!(failures(&[&config, &config], &rules), "double-charge");
}

#[tokio::test]
#[ignore = "needs envoy"]
async fn a_config_dump_is_read() {
    let rules = repo_text("config/api.yaml");
    let weir = Weir::start(&rules, &[]).await;
    let config = edit(
        &repo_text("envoy/envoy.yaml"),
        "merge_slashes: true",
        "merge_slashes: false",
    );
    let envoy = Envoy::start(&config, weir.grpc_port).await;
    let dump = get(envoy.admin_port, "/config_dump").await.1;
    assert_eq!(findings(&[&dump], &rules), ["path-spelling"]);
}

#[test]
fn the_list_and_domain_that_envoy_takes_are_the_ones_checked() {
    let (plain, good) = (filter("rl", ""), format!("rate_limits: {BY_ADDRESS}"));
    let bad = "rate_limits: [{actions: [{generic_key: {descriptor_value: x}}]}]";
    let off = "typed_per_filter_config: {rl: {'@type': a/envoy.config.route.v3.FilterConfig, disabled: true}}";
    let two = |second: &str| format!("{plain}, {}", filter(second, "").replace("api", "other"));
    let cases = [
        (plain.clone(), format!("{}, {bad}", route(&good)), ""),
        (
            plain.clone(),
            format!(
                "{}, {bad}",
                route(&format!("{good}, include_vh_rate_limits: true"))
            ),
            "unmatched-descriptor",
        ),
        (
            plain.clone(),
            format!(
                "{}, {bad}, {}",
                route(&good),
                per_route("rl", "vh_rate_limits: include")
            ),
            "unmatched-descriptor",
        ),
        (
            plain.clone(),
            format!("{}, {}", route(bad), per_route("rl", &good)),
            "ignored-actions",
        ),
        (filter("rl", &good), route(bad), "ignored-actions"),
        (
            filter("rl", bad),
            format!("{}, {}", route(""), per_route("rl", &good)),
            "",
        ),
        (
            plain.clone(),
            format!("{}, {}", route(&good), per_route("rl", "domain: nowhere")),
            "unknown-domain",
        ),
        (
            plain.clone(),
            format!("{}, {off}", route(&good)),
            "never-calls",
        ),
        (
            filter("rl", "stage: 1"),
            route(&good),
            "ignored-actions never-calls",
        ),
        (
            plain.clone(),
            format!("routes: [{{direct_response: {{status: 200}}}}], {good}"),
            "ignored-actions never-calls",
        ),
        (format!("{plain}, {plain}"), route(&good), "double-charge"),
        (two("second"), route(&good), ""),
        (
            plain.clone(),
            format!(
                "{}, {}",
                route(&good),
                per_route("another", "domain: other")
            ),
            "ignored-actions",
        ),
        (
            plain.clone(),
            route(&good).replace("[{match", "[{match: {prefix: /}, route: {}}, {match"),
            "ignored-actions never-calls",
        ),
        (
            plain.clone(),
            route(&good.replace("]}]", "], hits_addend: {number: 5}}]")),
            "ignored-hits",
        ),
    ];
    let rules = rules(&[PER_ADDRESS]) + "---\ndomain: other";
    for (filters, host, expected) in cases {
        assert_eq!(
            failures(&[&manager(&filters, &host)], &rules),
            expected,
            "{filters} {host}"
        );
    }
    let beside = format!("routes: [{{route: {{{good}}}}}, {{route: {{cluster: app}}}}]");
    assert!(findings(&[&manager(&plain, &beside)], &rules).contains(&"?unlimited-route".into()));
}

#[test]
fn an_input_that_a_client_can_leave_out_or_respell_is_found() {
    let header = |name: &str| {
        format!("{{request_headers: {{header_name: '{name}', descriptor_key: user}}}}")
    };
    let jwt = |requires: &str| {
        format!(
            "{{typed_config: {{'@type': {TYPES}.http.jwt_authn.v3.JwtAuthentication, providers: {{a: {{claim_to_headers: [{{header_name: X-User}}]}}}}, rules: [{{requires: {requires}}}]}}}},"
        )
    };
    let lua = format!("{{typed_config: {{'@type': {TYPES}.http.lua.v3.Lua}}}},");
    let expression = |text: &str| {
        format!(
            "{{extension: {{name: e, typed_config: {{descriptor_key: user, text: \"{text}\"}}}}}}"
        )
    };
    let cases = [
        (String::new(), header("x-user"), "skippable"),
        (jwt("{provider_name: a}"), header("x-user"), ""),
        (jwt("{allow_missing: {}}"), header("x-user"), "skippable"),
        (lua, header("x-user"), ""),
        (String::new(), header(":method"), ""),
        (String::new(), header(":path"), "raw-path"),
        (String::new(), header(":authority"), "host-spelling"),
        (
            String::new(),
            header("X-Forwarded-For"),
            "forged-address skippable",
        ),
        (
            String::new(),
            "{query_parameters: {query_parameter_name: q, descriptor_key: user}}".into(),
            "skippable",
        ),
        (
            String::new(),
            expression("request.headers['x-user']"),
            "skippable",
        ),
        (
            String::new(),
            expression("request.url_path"),
            "path-spelling",
        ),
    ];
    for (earlier, action, expected) in cases {
        let config = manager(
            &(earlier + &filter("rl", "")),
            &route(&format!("rate_limits: [{{actions: [{action}]}}]")),
        );
        assert_eq!(failures(&[&config], &per_hour(1)), expected, "{config}");
    }
    let beside = format!(
        "rate_limits: [{{actions: [{}]}}, {}",
        header("x-user"),
        &BY_ADDRESS[1..]
    );
    let both = per_hour(1) + &format!("  - {{{PER_ADDRESS}}}");
    assert_eq!(
        failures(&[&manager(&filter("rl", ""), &route(&beside))], &both),
        ""
    );
}

#[test]
fn costs_that_can_be_dodged_are_found() {
    let config = |fields: &str| {
        let limits = format!(
            "rate_limits: [{{actions: [{{generic_key: {{descriptor_key: user, descriptor_value: a}}}}], {fields}}}]"
        );
        manager(&filter("rl", &limits), &route(""))
    };
    for (fields, rules, id, is_found) in [
        (
            "hits_addend: {format: '%REQ(x-cost)%'}",
            per_hour(9),
            "forged-cost",
            true,
        ),
        (
            "hits_addend: {number: 2}, apply_on_stream_done: true",
            per_hour(9),
            "?reports-afterwards",
            true,
        ),
        ("hits_addend: {number: 2}", per_hour(9), "?unmarked", true),
        (
            "hits_addend: {number: 2}",
            per_user("unit: hour, requests_per_unit: 9, charge: admitted"),
            "?unmarked",
            false,
        ),
    ] {
        assert_eq!(
            findings(&[&config(fields)], &rules).contains(&id.into()),
            is_found,
            "{fields}"
        );
    }
}

#[test]
fn ext_authz_needs_an_authz_block_whose_descriptors_match() {
    let (config, rules) = (
        repo_text("envoy/ext_authz.yaml"),
        repo_text("config/edge.yaml"),
    );
    assert_eq!(failures(&[&config], &per_hour(1)), "unknown-domain");
    let misspelt = edit(&rules, "key: remote_address", "key: remote_addr");
    assert_eq!(
        failures(&[&config], &misspelt),
        "unmatched-descriptor unreached-rule"
    );
    let open = edit(
        &config,
        "failure_mode_allow: false",
        "failure_mode_allow: true",
    );
    assert_eq!(findings(&[&open], &rules), ["?fails-open"]);
}
