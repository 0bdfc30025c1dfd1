//! The docs say what the code does.

use std::fs;
use std::path::PathBuf;

use regex_automata::meta::Regex;

use crate::support::per_hour;
use crate::support::process::{repo, repo_text};
use crate::support::redis::RedisServer;
use crate::support::weir::{Weir, check_rules, command, run};

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(repo("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|end| end == "md"));
    docs.chain([repo("README.md")])
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// The first group of each match.
fn find_all<'a>(pattern: &str, text: &'a str) -> Vec<&'a str> {
    let found: Vec<_> = Regex::new(pattern)
        .unwrap()
        .captures_iter(text)
        .map(|found| &text[found.get_group(1).unwrap().range()])
        .collect();
    found
}

fn assert_all_named(names: Vec<&str>, page: &str, at_least: usize) {
    let text = repo_text(page);
    let is_named = |name: &str| {
        Regex::new(&format!(r"`{name}[^\w-]"))
            .unwrap()
            .is_match(&text)
    };
    let missing: Vec<_> = names.iter().filter(|name| !is_named(name)).collect();
    assert!(
        names.len() >= at_least && missing.is_empty(),
        "{page} lacks {missing:?} of {}",
        names.len()
    );
}

#[test]
fn every_rule_example_loads() {
    let pages = pages();
    let blocks = pages
        .iter()
        .flat_map(|(_, text)| find_all("(?s)```yaml\n(.*?)```", text));
    let examples: Vec<_> = blocks
        .filter(|block| block.starts_with("domain:") || block.starts_with("- key:"))
        .collect();
    assert!(examples.len() >= 8);
    for example in examples {
        let rules = if example.starts_with('-') {
            format!("domain: api\ndescriptors:\n{example}")
        } else {
            example.into()
        };
        let (code, output) = check_rules(&rules);
        assert!(code == 0 && output.starts_with("OK"), "{example}\n{output}");
    }
}

#[test]
fn every_link_leads_to_a_file() {
    for (path, text) in pages() {
        for link in find_all(r"\]\(([^)#:]+)[)#]", &text) {
            assert!(
                path.with_file_name(link).exists(),
                "{} links to {link}",
                path.display()
            );
        }
    }
}

#[test]
fn every_flag_field_and_variable_is_documented() {
    assert_all_named(
        find_all(
            r"(?m)^ +(--[a-z-]+) ?<?",
            &run(command().args(["serve", "-h"])).1,
        ),
        "docs/settings.md",
        30,
    );
    let schema =
        serde_json::from_str::<serde_json::Value>(&run(command().arg("schema")).1).unwrap();
    let fields = |shape: &str| {
        schema["definitions"].get(shape).unwrap_or(&schema)["properties"]
            .as_object()
            .unwrap()
            .keys()
            .map(String::as_str)
    };
    assert_all_named(
        ["document", "descriptor", "limit"]
            .into_iter()
            .flat_map(fields)
            .collect(),
        "docs/rules.md",
        30,
    );
    assert_all_named(
        ["authz_block", "api_keys_block", "key", "jwt_block"]
            .into_iter()
            .flat_map(fields)
            .collect(),
        "docs/authz.md",
        12,
    );
    assert_all_named(
        find_all(
            // Not the last part of a name, which `name` completes.
            r#"(?:[^e]\(|[ \[])"([A-Z]+_[A-Z_]+[A-Z])""#,
            &(repo_text("src/cli/compat/settings.rs") + &repo_text("src/cli/compat/redis.rs")),
        ),
        "docs/migrating.md",
        40,
    );
}

#[test]
fn every_finding_is_documented() {
    let refusal = run(command().args(["check", "--allow", "?"])).1;
    let ids = find_all(r"(?s)possible values: (.*?)\]", &refusal)[0];
    assert_all_named(
        ids.split(',').map(str::trim).collect(),
        "docs/checking.md",
        35,
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_metric_is_documented() {
    let redis = RedisServer::start().await;
    let weir = Weir::start(&per_hour(1), &["--redis", &redis.url()]).await;
    weir.ask("user=ann").await;
    let page = weir.get("/metrics").await.1;
    assert_all_named(
        find_all(r"# TYPE (weir_\w+)", &page),
        "docs/observability.md",
        20,
    );
}
