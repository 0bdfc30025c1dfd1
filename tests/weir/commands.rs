//! The commands that need no running Weir.

use serde_json::{Value, json};

use crate::support::process::repo_text;
use crate::support::weir::*;
use crate::support::{per_hour, per_user};

fn explain(domain: &str, descriptor: &str) -> Value {
    serde_json::from_str(&run(command().args(["explain", domain, descriptor, "--json"])).1).unwrap()
}

#[test]
fn explain_names_the_rule_its_limits_and_its_counter() {
    let found = explain("api", "path=/login,user=ann");
    assert_eq!(
        (
            &found["matched"],
            &found["rule"]["file"],
            &found["limits"][0]["limit"]
        ),
        (
            &json!(true),
            &json!("config/api.yaml"),
            &json!("5 per minute")
        )
    );
    let line = found["rule"]["line"].as_u64().unwrap() as usize;
    assert!(
        repo_text("config/api.yaml")
            .lines()
            .nth(line)
            .unwrap()
            .contains("name: login")
    );
    assert_ne!(
        found["limits"][0]["counter"],
        explain("api", "path=/login,user=bob")["limits"][0]["counter"]
    );
}

#[test]
fn explain_says_where_matching_stopped_and_what_is_nearest() {
    let cases = [
        (
            "path=/login,usr=ann",
            "level 2: no rule has the key \"usr\": did you mean \"user\"?",
            "path=/login,user",
        ),
        (
            "plan=por,user=ann",
            "level 1: no rule for \"plan\" takes this value: did you mean \"pro\"?",
            "plan=pro,user",
        ),
        (
            "plan=pro",
            "level 2: the descriptor ends, but the rules go on",
            "plan=pro,user",
        ),
        (
            "user=ann,path=/",
            "level 2: the rule ends after 1 of 2 entries",
            "user",
        ),
    ];
    for (descriptor, summary, nearest) in cases {
        let found = explain("api", descriptor);
        assert!(
            found["summary"].as_str().unwrap().contains(summary)
                && found["rule"]["path"] == nearest
                && found["matched"] == false,
            "{found}"
        );
    }
    assert!(
        explain("apl", "a=b")["summary"]
            .as_str()
            .unwrap()
            .contains("did you mean \"api\"?")
    );
}

#[tokio::test]
async fn init_makes_a_folder_that_serves_and_overwrites_nothing() {
    let folder = folder_with(&[]);
    let weir = |args: &[&str]| run(command().current_dir(&folder).args(args));
    assert!(weir(&[]).1.contains("weir init"));
    assert_eq!(weir(&["init"]).0, 0);
    for file in [
        "config/api.yaml",
        "envoy/envoy.yaml",
        "config/edge.yaml",
        "envoy/ext_authz.yaml",
        "config/llm.yaml",
        "envoy/llm.yaml",
        "config/login.yaml",
        "envoy/login.yaml",
    ] {
        assert!(std::fs::read_to_string(folder.path().join(file)).unwrap() == repo_text(file));
    }
    std::fs::write(folder.path().join("config/api.yaml"), per_hour(7)).unwrap();
    assert_eq!(weir(&["init"]).0, 1);

    let mut weir = Weir::start_in(folder, &[]).await;
    assert_eq!(weir.limit("user=ann").await, Some(7));
    let address = format!("0.0.0.0:{}", weir.http_port);
    assert_eq!(weir.run(&["health", "--http", &address]).0, 0);
    weir.process.kill();
    assert_eq!(weir.run(&["health", "--http", &address]).0, 1);
}

#[test]
fn check_notes_long_limits_that_slide_by_default() {
    for (fields, args, notes) in [
        ("", &[][..], 1),
        (", algorithm: sliding_window", &[], 0),
        ("", &["--default-algorithm", "fixed_window"], 0),
    ] {
        let folder = folder_with(&[(
            "config/a.yaml",
            &per_user(&format!("unit: day, requests_per_unit: 1{fields}")),
        )]);
        let (code, output) = run(command()
            .current_dir(&folder)
            .args(["check", "--json"])
            .args(args));
        assert_eq!(
            (
                code,
                serde_json::from_str::<Value>(&output).unwrap()["notes"]
                    .as_array()
                    .unwrap()
                    .len()
            ),
            (0, notes)
        );
    }
}

#[test]
fn every_command_has_examples_and_completions() {
    let (help, completions) = (
        run(command().arg("--help")).1,
        run(command().args(["completions", "bash"])).1,
    );
    let commands = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let commands: Vec<_> = commands
        .take_while(|name| *name != "help")
        .filter(|name| !name.is_empty())
        .collect();
    assert!(commands.contains(&"explain"));
    for name in commands {
        assert!(
            run(command().args([name, "--help"]))
                .1
                .contains(&format!("Examples:\n  weir {name}"))
                && completions.contains(name),
            "{name}"
        );
    }
}

#[test]
fn no_command_shows_a_password_or_key_that_was_given_to_it() {
    let commands: [&[&str]; 5] = [
        &["check"],
        &["check", "--help"],
        &["explain", "a", "b=c"],
        &["explain", "--help"],
        &["serve"],
    ];
    for (rules, args) in [
        "etcd:/root:hunter2@host:1/a",
        "etcd://root:x;hunter2@host:1/a",
    ]
    .iter()
    .flat_map(|rules| commands.map(|args| (rules, args)))
    {
        let (_, output) = run(command().env("WEIR_RULES", rules).args(args));
        assert!(
            !output.is_empty() && !output.contains("hunter2"),
            "{output}"
        );
    }
    let (code, output) =
        run(command().args(["explain", "edge", "--path", "/", "-H", "x-api-key hunter2"]));
    assert!(code == 1 && !output.contains("hunter2"), "{output}");
}

#[test]
fn check_can_read_a_folder_as_envoyproxy_ratelimit_does() {
    let folder = folder_with(&[
        ("config/a.yaml", &per_hour(1)),
        ("config/team/rules", "domian: api"),
    ]);
    assert_eq!(
        [&["check"][..], &["check", "--all-files"]]
            .map(|args| run(command().current_dir(&folder).args(args)).0),
        [0, 1]
    );
}
