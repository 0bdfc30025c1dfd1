//! Reading rule files: as people save them, with their mistakes, and at their limits of size.

use std::fs;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use weir::{Problems, Role, Rule, RuleFile, Rules};

use crate::support::process::repo_text;
use crate::support::weir::{command, run};
use crate::support::{per_hour, per_user, rules};

fn load(files: &[&[u8]]) -> Result<Rules, Problems> {
    let rule_files = files.iter().zip('a'..).map(|(bytes, name)| {
        RuleFile::parse(&format!("{name}.yaml"), bytes, weir::Defaults::default()).into()
    });
    weir::compile(&rule_files.collect::<Vec<_>>())
}

/// Each rule's label and limits.
fn meaning(files: &[&[u8]]) -> Vec<String> {
    let rules = load(files).unwrap_or_else(|problems| panic!("{problems}"));
    let describe = |rule: &Rule| {
        let shadow = |role| {
            if role == Role::Shadow {
                " (shadow)"
            } else {
                ""
            }
        };
        let limits = rule
            .effect
            .limits
            .iter()
            .map(|limit| format!(" {}{}", limit.limit, shadow(limit.role)));
        format!(
            "{} {}:{}",
            rule.domain,
            rule.label,
            limits.collect::<String>()
        )
    };
    rules.written().map(describe).collect()
}

fn problems(text: &str) -> String {
    load(&[text.as_bytes()]).expect_err(text).to_string()
}

fn notes(text: &str) -> String {
    let notes = load(&[text.as_bytes()]).unwrap().notes;
    notes.iter().map(|note| format!("{note}\n")).collect()
}

const CLEAN: &str = "\
domain: api
descriptors:
  - key: code
    value: \"007\"
    shadow_mode: true
    rate_limit:
      unit: minute
      requests_per_unit: 1000000
";

#[test]
fn a_file_as_people_save_it_means_the_same_as_a_clean_one() {
    let utf16 = |text: &str| {
        text.encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>()
    };
    let mut variants = vec![
        format!("\u{FEFF}{CLEAN}").into_bytes(),
        utf16(&format!("\u{FEFF}{CLEAN}")),
        format!("# Limits\n---\n{CLEAN}...\n---\n").into_bytes(),
        CLEAN.trim_end().into(),
        CLEAN
            .replace("    shadow_mode: true\n", "")
            .replace("      unit", "      shadow_mode: true\n      unit")
            .into(),
        CLEAN
            .replace(
                "domain",
                "x-base: &base {unit: minute, requests_per_unit: 1}\ndomain",
            )
            .replace("  unit: minute", "  <<: *base")
            .into(),
    ];
    let edits = [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", " \t\n"),
        ("\n", "\n\t\n"),
        ("\n", "\n\t# it\u{92}s\u{2028} a comment\n"),
        ("- key: code\n   ", "-\tkey: code\n   "),
        ("domain", "%YAML 1.2\n---\ndomain"),
        ("domain: api", "domain: api\n...\ndomain: api"),
        ("domain: api", "domain: api\n\u{FEFF}---\ndomain: api"),
        ("\"007\"", "007"),
        ("true", "yes"),
        ("true", "On"),
        ("minute", "MINUTE"),
        ("minute", "minutes"),
        ("unit: minute", "window: 60s"),
        ("unit: minute", "window: 1 Minute"),
        ("1000000", "'1000000'"),
        ("1000000", "1_000_000"),
        ("1000000", "1e+06"),
    ];
    variants.extend(edits.map(|(from, to)| CLEAN.replace(from, to).into_bytes()));
    for variant in variants {
        assert_eq!(
            meaning(&[&variant]),
            ["api code=007: 1000000 per minute (shadow)"],
            "{}",
            variant.escape_ascii()
        );
    }
}

#[test]
fn a_value_keeps_its_spelling() {
    let text = rules(&[
        "key: a, value: 200",
        "key: a, value: true",
        "key: a, value: 1.10",
        "key: a, value: ''",
        "key: b, value: null",
    ]);
    assert_eq!(
        meaning(&[text.as_bytes()]),
        [
            "api a=200:",
            "api a=true:",
            "api a=1.10:",
            "api a:",
            "api b:"
        ]
    );
}

#[test]
fn no_scalar_is_taken_for_a_number_or_a_flag() {
    let values = "0 -0 +5 -5 0x1F 0o7 0b1 1. .5 -.5 1e3 1E+3 .inf -.INF .nan True FALSE false 1_000 1:30 ::1 :path ?a 1.0.0 99999999999999999999 -9999999999999999999";
    for value in values.split(' ') {
        let json = format!(r#"{{"domain":"api","descriptors":[{{"key":"a","value":{value}}}]}}"#);
        let block = format!("domain: api\ndescriptors:\n- key: a\n  value:\n    {value}");
        let aliased = format!("x-a: &v {value}\n{}", rules(&["key: a, value: *v"]));
        for text in [
            rules(&[&format!("key: a, value: {value}")]),
            json,
            block,
            aliased,
        ] {
            assert_eq!(
                meaning(&[text.as_bytes()]),
                [format!("api a={value}:")],
                "{text}"
            );
        }
        let quoted = rules(&[&format!("key: a, value: 'is {value}, [{value}]'")]);
        assert_eq!(
            meaning(&[quoted.as_bytes()]),
            [format!("api a=is {value}, [{value}]:")]
        );
    }
    let text = rules(&[
        "key: a, cidr: [::1/128,::/0]",
        "key: b, value:, rate_limit:",
    ]);
    assert_eq!(
        meaning(&[text.as_bytes()]),
        ["api a@::1/128|::/0:", "api b:"]
    );
}

#[test]
fn an_alias_is_the_latest_anchor_of_its_name() {
    for name in ["plan", "plan.é"] {
        let mut text = String::from("domain: api\ndescriptors:\n");
        let mut expected = Vec::new();
        for amount in 1..4 {
            text += &format!(
                "- {{key: a{amount}, rate_limit: &{name} {{unit: hour, requests_per_unit: {amount}}}}}\n"
            );
            text += &format!(
                "# rate_limit: &{name} {{}}\n- {{key: b{amount}, rate_limit: *{name} }}\n"
            );
            expected.extend(["a", "b"].map(|key| format!("api {key}{amount}: {amount} per hour")));
        }
        assert_eq!(meaning(&[text.as_bytes()]), expected);
    }
}

#[test]
fn what_looks_like_yaml_inside_a_value_stays_as_it_is() {
    let values = [
        "a,&b=1",
        "[&?]q",
        "text/html,*/*",
        "Tom, &Jerry.com",
        "a: !!int 1.5",
        "- {b:}",
        "a # b\u{92}",
        "\u{2028}\u{85}\u{1B}",
    ];
    let limit = "{unit: hour, requests_per_unit: 1}";
    for value in values {
        let text = rules(&[
            &format!("key: a, value: '{value}', rate_limit: &b {limit}"),
            &format!(
                "key: b, value: '{value}', name: 'a #1', rate_limit: !!map &b {}",
                limit.replace('1', "2")
            ),
            "key: \"c\", value:, rate_limit: *b",
            &format!("key: d, rate_limit: &unused.name {limit}"),
        ]);
        let rules =
            load(&[text.as_bytes()]).unwrap_or_else(|problems| panic!("{value}: {problems}"));
        let limit_of = |key: &str| {
            let entries = vec![weir::Entry {
                key: key.to_owned().into(),
                value: value.into(),
            }];
            let descriptor = weir::Descriptor {
                entries,
                ..Default::default()
            };
            rules
                .find(rules.domain(b"api"), &descriptor)
                .rule
                .describe()
        };
        assert_eq!(
            ["a", "b", "c"].map(limit_of),
            ["1 per hour", "2 per hour", "2 per hour"],
            "{value}"
        );
    }
}

#[test]
fn a_problem_has_the_line_of_its_own_value() {
    for (ending, line) in [
        (
            "  regex:\n  - \"a\\\\d\" # it's\n  - 'b''c'\n  - \"(c\\\\d\"\n",
            7,
        ),
        ("  cidr:\n  - ::1\n  - 10\n", 6),
        ("  value: 'a\n- key: b\n- key: c\n", 4),
        ("  value: b\n- *none\n", 5),
    ] {
        let found = problems(&format!("domain: api\ndescriptors:\n- key: a\n{ending}"));
        assert!(found.starts_with(&format!("a.yaml:{line}: ")), "{found}");
    }
}

#[test]
fn what_is_plainly_not_meant_gets_a_note() {
    let (minute, hour) = (
        "{unit: minute, requests_per_unit: 1}",
        "{unit: hour, requests_per_unit: 9}",
    );
    let both = format!("key: a, rate_limits: [{minute}, {hour}]");
    let nested =
        format!("key: a, rate_limit: {minute}, descriptors: [{{key: b, rate_limit: {hour}}}]");
    let own = format!("key: a, value: x, rate_limit: {minute}");
    let cases = [
        (
            vec!["key: a, value: Blue\u{A0}Harbour"],
            "a.yaml:3: note: `value` has a no-break space",
        ),
        (vec!["key: a\u{200B}"], "`key` has an invisible character"),
        (
            vec!["key: a, value: $OFFICE_IP"],
            "\"$OFFICE_IP\", which is taken as it stands",
        ),
        (vec!["key: a, value: '${ip}'"], "expands no variables"),
        (
            vec![&both, &own],
            "a.yaml:4: note: `a=x` takes the place of `a` (a.yaml:3), and so is not held to its 9 per hour",
        ),
        (vec![&nested, &own], "the place of `a,b`"),
    ];
    for (descriptors, note) in cases {
        let found = notes(&rules(&descriptors));
        assert!(found.contains(note), "{found}");
    }
    let other_window = format!("key: a, rate_limit: {hour}");
    for meant in [
        &[&both, "key: a, value: x"][..],
        &[&nested, "key: a, value: x, rate_limit: {unlimited: true}"],
        &[&other_window, &own],
        &["key: a, value: /odata/$batch", "key: b, regex: '^(a|b)$'"],
    ] {
        assert_eq!(notes(&rules(meant)), "");
    }
}

#[test]
fn a_generated_file_with_every_default_written_out_loads() {
    let flags = "shadow_mode: false, quota_mode: false, detailed_metric: false, value_to_metric: false, share_threshold: false";
    let limit = "{requests_per_unit: 5, unit: SECOND, unlimited: false, name: '', replaces: []}";
    let leaf = format!("{{key: ip, value: '', rate_limit: {limit}, descriptors: [], {flags}}}");
    let exempt = "key: x, rate_limit: {unlimited: true, unit: UNKNOWN, requests_per_unit: 0}";
    let text = format!(
        "name: listener\n{}---\ndomain: bare",
        rules(&[
            &format!("key: r, rate_limit: null, descriptors: [{leaf}]"),
            exempt
        ])
    );
    assert_eq!(
        meaning(&[text.as_bytes()]),
        ["api r,ip: 5 per second", "api x:"]
    );
}

#[test]
fn a_shadow_limit_does_not_rename_its_rule() {
    let limits = "[{name: trial, unit: hour, requests_per_unit: 1, shadow_mode: true}, {name: own, unit: hour, requests_per_unit: 2}]";
    assert_eq!(
        meaning(&[rules(&[&format!("key: a, rate_limits: {limits}")]).as_bytes()]),
        ["api own: 2 per hour 1 per hour (shadow)"]
    );
}

#[test]
fn files_and_documents_add_to_one_domain() {
    let tenant = |name| {
        rules(&[&format!(
            "key: plan, descriptors: [{{key: tenant, value: {name}}}]"
        )])
    };
    let (first, second) = (format!("{}---\n{}", tenant("a"), tenant("b")), tenant("c"));
    assert_eq!(
        meaning(&[first.as_bytes(), second.as_bytes()]),
        [
            "api plan,tenant=a:",
            "api plan,tenant=b:",
            "api plan,tenant=c:"
        ]
    );

    let clash = load(&[per_hour(1).as_bytes(), per_hour(2).as_bytes()]).unwrap_err();
    assert_eq!(
        clash.to_string(),
        "b.yaml:3: `user` already has a rule, at a.yaml:3"
    );
    let policies = load(&[
        b"domain: a\non_store_failure: deny",
        b"domain: a\non_store_failure: allow",
    ])
    .unwrap_err();
    assert!(
        policies
            .to_string()
            .contains("different `on_store_failure` at a.yaml:1")
    );
}

#[test]
fn a_mistake_in_a_limit_is_named() {
    let cases = [
        ("unit: hour", "missing `requests_per_unit`"),
        ("requests_per_unit: 1", "missing `unit`"),
        (
            "unit: hour, request_per_unit: 1",
            "did you mean `requests_per_unit`?",
        ),
        (
            "unit: minuet, requests_per_unit: 1",
            "did you mean `minute`?",
        ),
        (
            "unit: hour, window: 1h, requests_per_unit: 1",
            "`unit` or `window`, not both",
        ),
        ("window: 30, requests_per_unit: 1", "a number with a unit"),
        ("window: 5M, requests_per_unit: 1", "minutes or months"),
        ("window: 0s, requests_per_unit: 1", "at least 1ms"),
        ("window: 400d, requests_per_unit: 1", "at most 366 days"),
        ("unit: hour, requests_per_unit: -1", "a whole number"),
        ("unit: hour, requests_per_unit: 1.5", "a whole number"),
        ("unit: hour, requests_per_unit: 1.000", "a whole number"),
        (
            "unit: hour, requests_per_unit: 4294967296",
            "at most 4294967295",
        ),
        (
            "unit: hour, requests_per_unit: 1, burst: 5",
            "`burst` needs `algorithm: token_bucket`",
        ),
        ("unit: hour, requests_per_unit: 1, cost: 0", "at least 1"),
        (
            "unit: hour, requests_per_unit: 1, algorithm: token_buckit",
            "did you mean `token_bucket`?",
        ),
        (
            "unit: hour, requests_per_unit: 0, algorithm: token_bucket, burst: 1",
            "ten years",
        ),
        (
            "unit: hour, requests_per_unit: 1, penalty: {after: 3}",
            "missing `block`",
        ),
        (
            "unit: hour, requests_per_unit: 1, name: a, replaces: [{name: a}]",
            "cannot replace itself",
        ),
        (
            "unit: hour, requests_per_unit: 1, descriptors: []",
            "check its indentation",
        ),
        (
            "unit: hour, requests_per_unit: 1, consistency: eventual, penalty: {after: 1, block: 1m}",
            "cannot be `eventual`",
        ),
        ("unit: hour, unlimited: true", "contradicts `unlimited`"),
        (
            "algorithm: concurrency, max_in_flight: 1, unit: hour",
            "does not apply to `concurrency`",
        ),
        (
            "algorithm: concurrency, max_in_flight: 1, consistency: eventual",
            "`eventual` is for",
        ),
        ("algorithm: concurrency", "missing `max_in_flight`"),
    ];
    for (limit, cause) in cases {
        let found = problems(&per_user(limit));
        assert!(
            found.starts_with("a.yaml:3: ") && found.contains(cause),
            "{limit}: {found}"
        );
    }
}

#[test]
fn a_mistake_in_a_descriptor_is_named() {
    let cases = [
        ("value: a", "missing `key`"),
        ("key: a, unit: hour", "`unit` belongs in the limit"),
        ("key: a, value: [x, y]", "must be one value"),
        ("key: a, value: x, cidr: 10.0.0.0/8", "only one of"),
        ("key: a, cidr: 10.0.0.0/33", "not a network"),
        ("key: a, cidr: null", "`cidr` is empty"),
        ("key: a, regex: ''", "`regex` is empty"),
        ("key: a, value: !admin ", "starts with `!` in quotes"),
        (
            "key: a, value: *.example.com ",
            "starts with `*` or `&` in quotes",
        ),
        ("key: a, cidr: []", "`cidr` is empty"),
        ("key: a, regex: '(a'", "not a valid regex: unclosed group"),
        ("key: a, regex: '(a{1000}){100000}'", "compile to more than"),
        ("key: a, share_threshold: true", "needs a `value` with `*`"),
        ("key: a, shadow_mode: maybe", "true or false"),
        ("key: a, key: b", "set twice"),
        ("key: a, rate_limits: {unit: hour}", "must be a list"),
    ];
    for (descriptor, cause) in cases {
        let found = problems(&rules(&[descriptor]));
        assert!(
            found.starts_with("a.yaml:3: ") && found.contains(cause),
            "{descriptor}: {found}"
        );
    }
    assert!(
        problems(&rules(&["key: a", "key: a"]))
            .starts_with("a.yaml:4: \"a\" is already in this list, at line 3")
    );
    assert!(problems(&CLEAN.replacen(": ", ":\u{A0}", 1)).contains("line 1 has a no-break space"));
    for bytes in [
        &b"domain: a\n# caf\xE9\n"[..],
        b"domain: a\n\0descriptors: []",
    ] {
        assert!(
            load(&[bytes])
                .unwrap_err()
                .to_string()
                .starts_with("a.yaml:2: this is not UTF-8")
        );
    }
}

#[test]
fn a_slip_that_envoyproxy_ratelimit_loads_gets_a_note() {
    let cases = [
        ("key: a, value: ", "matches every value"),
        ("key: a, rate_limit: ", "has no limit"),
        ("key: remote_address, value: 10.0.0.0/8", "use `cidr`"),
        (
            "key: a, rate_limit: {unlimited: true, requests_per_unit: 5}",
            "no effect beside `unlimited`",
        ),
        (
            "key: a, rate_limit: {unlimited: true, replaces: [{name: nothing}]}",
            "no limit has that name",
        ),
        (
            "key: a, shadow_mode: true, descriptors: [{key: b}]",
            "not inherited",
        ),
    ];
    for (descriptor, cause) in cases {
        let notes = notes(&rules(&[descriptor]));
        assert!(
            notes.starts_with("a.yaml:3: ") && notes.contains(cause),
            "{descriptor}: {notes}"
        );
    }
}

#[test]
fn nesting_and_aliases_have_limits_above_real_use() {
    let deep = format!("domain: {}", "[".repeat(5_000_000));
    assert!(problems(&deep).contains("nested more than 64 deep"));
    let in_strings = format!("name: '{}'\n{CLEAN}", "[".repeat(5000));
    assert_eq!(meaning(&[in_strings.as_bytes()]).len(), 1);
    let chain: String = (1..100)
        .map(|n| format!("x-{n}: &a{n} [*a{}]\n", n - 1))
        .collect();
    assert!(problems(&format!("x-0: &a0 []\n{chain}")).contains("nested more than 64 deep"));
    let bomb: String = (1..30)
        .map(|n| format!("x-{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)))
        .collect();
    assert!(problems(&format!("x-0: &a0 [x]\n{bomb}")).contains("aliases expand to too much"));

    let tenants: String = (0..5000)
        .map(|n| format!("- {{key: tenant, value: t{n}, rate_limit: *plan}}\n"))
        .collect();
    let text = format!(
        "x-plan: &plan {{unit: hour, requests_per_unit: 1}}\ndomain: api\ndescriptors:\n{tenants}"
    );
    assert_eq!(meaning(&[text.as_bytes()]).len(), 5000);
}

#[test]
fn no_damage_to_a_file_makes_the_loader_panic() {
    let original = repo_text("config/api.yaml").into_bytes();
    let mut refused = 0;
    for seed in 0..1000 {
        let (random, mut bytes) = (&mut SmallRng::seed_from_u64(seed), original.clone());
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..bytes.len());
            let marks = b"{}[]:,-&*!|>'\"#%\n\t \xFF0";
            bytes.splice(
                at..(at + random.random_range(0..20)).min(bytes.len()),
                [marks[random.random_range(0..marks.len())]],
            );
        }
        refused += usize::from(load(&[&bytes]).is_err());
    }
    assert!((300..1000).contains(&refused), "{refused}");
}

#[test]
fn check_reports_every_problem_by_file_and_line() {
    let folder = tempfile::TempDir::new().unwrap();
    fs::write(
        folder.path().join("a.yaml"),
        CLEAN.replace("minute", "minuet").replace("value", "vaule"),
    )
    .unwrap();
    fs::write(
        folder.path().join("b.yml"),
        "domain: b\ndescriptors:\n\t- key: a\n",
    )
    .unwrap();
    let (code, output) = run(command()
        .current_dir(&folder)
        .args(["check", "a.yaml", "b.yml"]));
    let places: Vec<_> = output
        .lines()
        .map(|line| line.split(": ").next().unwrap())
        .collect();
    assert_eq!(
        (code, places),
        (1, vec!["a.yaml:4", "a.yaml:7", "b.yml:3"]),
        "{output}"
    );

    let (code, output) = run(command().args(["check", "config"]));
    assert!(code == 0 && output.starts_with("OK: "), "{output}");
}

#[test]
fn the_published_schema_is_the_one_that_the_code_generates() {
    assert!(
        run(command().arg("schema")).1 == repo_text("docs/rules.schema.json"),
        "run: weir schema > docs/rules.schema.json"
    );
}

#[test]
fn a_word_in_metadata_is_no_flag() {
    let rules =
        load(&[b"domain: api\ndescriptors: [{key: a, metadata: {country: NO, beta: true}}]"])
            .unwrap();
    let metadata = serde_json::json!(rules.written().next().unwrap().effect.metadata);
    assert_eq!(metadata, serde_json::json!({"country": "NO", "beta": true}));
}

#[test]
fn anonymous_callers_must_meet_a_limit_under_the_account_that_they_get() {
    let with_value = |value| {
        format!("domain: api\nauthz: {{anonymous: allow, descriptors: [[account]]}}
descriptors: [{{key: account, value: '{value}', rate_limit: {{unit: hour, requests_per_unit: 1}}}}]")
    };
    assert!(problems(&with_value("acme")).contains("no rule limits anonymous callers"));
    let notes = |value| load(&[with_value(value).as_bytes()]).unwrap().notes;
    assert!(
        notes("anonymous")[0]
            .to_string()
            .contains("write `anonymous:*`")
    );
    assert!(notes("anonymous:*").is_empty());
}
