//! What the targets in `fuzz/` run. Each panics where Weir breaks a promise.

use std::sync::{Arc, LazyLock};

pub use crate::counters::fuzzing::stored_counter;
use crate::engine;
use crate::model::{Algorithm, Decision, Descriptor, Entry, Lease, Request, Role, Secret};
use crate::offline::Simulator;
use crate::rules::{self, Commands, Defaults, RuleFile, Rules};
use crate::server::fuzzing::answer_request;
pub use crate::server::fuzzing::authority_mask;

static SHIPPED: LazyLock<Rules> = LazyLock::new(|| {
    let files = [
        &include_bytes!("../config/api.yaml")[..],
        include_bytes!("../config/edge.yaml"),
    ];
    let parse = |bytes| Arc::new(RuleFile::parse("shipped", bytes, Defaults::default()));
    rules::compile(&files.map(parse)).expect("the shipped rules are good")
});

/// Whatever can be decoded, in any of the APIs, gets an answer.
pub fn requests(input: &[u8]) {
    answer_request(input, &SHIPPED, |request| decide(&SHIPPED, request));
}

/// A token that can be read keeps its meaning when it is written again, and a forged one is not believed.
pub fn lease(input: &[u8]) {
    use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
    let encoded = BASE64_URL_SAFE_NO_PAD.encode(input);
    for token in [
        input.to_vec(),
        format!("weir1.{encoded}").into(),
        format!("weir2.{encoded}").into(),
    ] {
        let entry = Entry {
            key: Lease::NAME.into(),
            value: token.into(),
        };
        let descriptor = Descriptor {
            entries: vec![entry],
            ..Descriptor::default()
        };
        let Some((mut lease, _)) = Lease::returned_by(&descriptor) else {
            continue;
        };
        let secret = Secret::new(rand::random());
        assert!(!lease.is_signed_with(&secret));
        lease.sign(&secret);
        let (again, _) =
            Lease::returned_by(&lease.descriptor()).expect("Weir reads what it writes");
        assert!(again.is_signed_with(&secret) && again.slots == lease.slots);
    }
}

/// A file either has problems that can be shown, or gives rules that can decide.
pub fn rule_file(input: &[u8]) {
    let files = RuleFile::find_all("input", input, Defaults::default());
    let rules = match rules::compile(&Vec::from_iter(files.into_iter().map(Arc::new))) {
        Ok(rules) => rules,
        Err(problems) => return assert!(!problems.to_string().is_empty()),
    };
    for domain in rules.domains() {
        domain.root.walk(&mut |path, _| {
            let entry = |node: &&rules::Node| Entry {
                key: node.key.to_string().into(),
                value: match &node.selector {
                    rules::Selector::Exact(text) | rules::Selector::Glob(text) => {
                        text.to_string().into()
                    }
                    _ => "10.0.0.1".into(),
                },
            };
            let descriptor = Descriptor {
                entries: path.iter().map(entry).collect(),
                ..Descriptor::default()
            };
            decide(
                &rules,
                &Request::new(domain.name.to_string(), vec![descriptor]),
            );
        });
    }
}

/// Twice, so that the counters are in use.
fn decide(rules: &Rules, request: &Request) -> Decision {
    let simulator = Simulator::new(Algorithm::SlidingWindow, Role::Enforced);
    simulator.advance_to(1_800_000_000_000);
    let commands = Commands {
        table: None,
        now: &|| simulator.now(),
    };
    let once = || {
        let plan = engine::plan(rules, commands, request, simulator.settings, || {
            simulator.new_lease()
        });
        let (decision, _) = simulator.decide(&mut plan?);
        assert_eq!(decision.statuses.len(), request.descriptors.len());
        Some(decision)
    };
    once();
    once().unwrap_or_default()
}
