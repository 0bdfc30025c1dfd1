//! Reads one file into checked documents. What takes several files to see is left to `compile`.

use std::collections::HashMap;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::authz::AuthzPart;
use super::fields::{Fields, Report, choose};
use super::limits::read_effect;
use super::patterns::check_regex;
use super::schema::{AUTHZ, DESCRIPTOR, DOCUMENT, FORMS, POLICIES};
use super::{Effect, Form, Location, Problem, Selector, parse_network, yaml};
use crate::model::{Algorithm, FailurePolicy};

/// One file, or whatever stands for one in another source of rules.
#[derive(Debug)]
pub struct RuleFile {
    pub name: Arc<str>,
    pub digest: [u8; 32],
    pub problems: Vec<Problem>,
    pub notes: Vec<Problem>,
    pub(super) documents: Vec<Document>,
}

#[derive(Debug)]
pub(super) struct Document {
    pub line: u32,
    pub domain: Arc<str>,
    pub on_store_failure: Option<FailurePolicy>,
    /// Each with its line and descriptor key.
    pub forms: Vec<(u32, Arc<str>, Form)>,
    /// `None` where the field is absent, as it is in a file that was cut short.
    pub descriptors: Option<Box<[Branch]>>,
    pub authz: Option<Box<AuthzPart>>,
}

/// One item of a `descriptors` list.
#[derive(Debug)]
pub(super) struct Branch {
    pub line: u32,
    pub key: Arc<str>,
    pub selector: Selector,
    pub share_threshold: bool,
    pub log_value: bool,
    pub value_to_metric: bool,
    pub effect: Option<Arc<Effect>>,
    pub children: Box<[Branch]>,
}

impl RuleFile {
    pub fn parse(name: &str, bytes: &[u8], default_algorithm: Algorithm) -> Self {
        let report = Report::new(name, default_algorithm);
        let documents = read_documents(&report, bytes).unwrap_or_else(|error| {
            report.problem::<()>(error.line, error.message);
            Vec::new()
        });
        let Report {
            file: name,
            problems,
            notes,
            ..
        } = report;
        let digest = Sha256::digest(bytes).into();
        Self {
            name,
            digest,
            problems: problems.into_inner(),
            notes: notes.into_inner(),
            documents,
        }
    }

    pub fn unreadable(name: &str, message: String) -> Self {
        let problems = vec![Problem::in_file(name, message)];
        Self {
            name: name.into(),
            digest: [0; 32],
            problems,
            notes: Vec::new(),
            documents: Vec::new(),
        }
    }

    pub fn location(&self, line: u32) -> Location {
        Location {
            file: self.name.clone(),
            line,
        }
    }

    /// A document that names its domain and stops. envoyproxy/ratelimit loads one, so it is valid.
    pub fn bare_domains(&self) -> impl Iterator<Item = (u32, &str)> {
        let bare = self
            .documents
            .iter()
            .filter(|document| document.descriptors.is_none());
        bare.map(|document| (document.line, &*document.domain))
    }
}

fn read_documents(report: &Report, bytes: &[u8]) -> Result<Vec<Document>, yaml::Error> {
    let text = yaml::decode(bytes)?;
    let nodes = yaml::parse(&text)?;
    if nodes.is_empty() {
        report.problem::<()>(0, "the file is empty: it needs `domain` and `descriptors`");
    }
    Ok(nodes
        .iter()
        .filter_map(|node| read_document(&report.fields(node, &DOCUMENT)?))
        .collect())
}

fn read_document(fields: &Fields) -> Option<Document> {
    let descriptors = fields.has("descriptors").then(|| read_branches(fields));
    let on_store_failure = fields.choice("on_store_failure", &POLICIES);
    let authz = fields
        .one("authz", &AUTHZ)
        .map(|authz| Box::new(AuthzPart::read(&authz)));
    let forms = read_forms(fields);
    let domain = fields.need("domain", Fields::text)?.into();
    Some(Document {
        line: fields.node.line,
        domain,
        on_store_failure,
        forms,
        descriptors,
        authz,
    })
}

fn read_forms(document: &Fields) -> Vec<(u32, Arc<str>, Form)> {
    let Some(node) = document.get("normalize") else {
        return Vec::new();
    };
    if !matches!(node.value, yaml::Value::Map(_)) {
        document.refuse(
            "normalize",
            "`normalize` must give each key its form, as in `{path: path, user: case}`",
        );
    }
    let mut forms = Vec::new();
    for (key, form) in node.fields() {
        match choose("form", form.text().unwrap_or_default(), &FORMS) {
            Ok(form) => forms.push((key.line, key.text().unwrap_or_default().into(), form)),
            Err(message) => drop(document.report.problem::<()>(key.line, message)),
        }
    }
    forms
}

fn read_branches(parent: &Fields) -> Box<[Branch]> {
    let branches: Box<[_]> = parent
        .many("descriptors", &DESCRIPTOR)
        .filter_map(|fields| read_branch(&fields))
        .collect();
    let mut lines = HashMap::new();
    for Branch {
        key,
        selector,
        line,
        ..
    } in &branches
    {
        if let Some(first) = lines.insert((key, selector), line) {
            let path = format!("{key}{selector}");
            parent.report.problem::<()>(
                *line,
                format!("{path:?} is already in this list, at line {first}"),
            );
        }
    }
    branches
}

fn read_branch(fields: &Fields) -> Option<Branch> {
    let (key, selector) = (fields.need("key", Fields::text), read_selector(fields));
    let children = read_branches(fields);
    let effect = read_effect(fields);
    if effect.is_none() && !children.is_empty() && fields.flag("shadow_mode") {
        fields.note(
            "shadow_mode",
            "`shadow_mode` is not inherited: the limits below this descriptor are enforced",
        );
    }
    if effect.is_none() && children.is_empty() && fields.is_blank("rate_limit") {
        fields.note(
            "rate_limit",
            "`rate_limit` is blank, so this descriptor has no limit",
        );
    }
    // A leaf with no limit exempts its value from the rule for the bare key.
    let mut effect = effect.or_else(|| children.is_empty().then(Effect::default));
    match (fields.get("metadata").map(yaml::Node::to_json), &mut effect) {
        (Some(serde_json::Value::Object(metadata)), Some(effect)) => effect.metadata = metadata,
        (Some(serde_json::Value::Object(_)) | None, _) => {}
        (Some(_), _) => fields.refuse("metadata", "`metadata` must be a map"),
    }
    let share_threshold = fields.flag("share_threshold");
    let (log_value, value_to_metric) = (fields.flag("log_value"), fields.flag("value_to_metric"));
    let (key, selector) = (key?, selector?);
    if share_threshold
        && matches!(selector, Selector::Any | Selector::Exact(_))
        && !key.contains('*')
    {
        fields.refuse(
            "share_threshold",
            "`share_threshold` needs a `value` with `*`, a `regex` or a `cidr`",
        );
    }
    let (line, effect) = (fields.node.line, effect.map(Arc::new));
    Some(Branch {
        line,
        key: key.into(),
        selector,
        share_threshold,
        log_value,
        value_to_metric,
        effect,
        children,
    })
}

fn read_selector(fields: &Fields) -> Option<Selector> {
    for name in ["regex", "cidr"] {
        // Were it read as absent, an allow list that is still to be filled in would allow everyone.
        let is_empty = |node: &yaml::Node| {
            node.items().is_empty()
                && node.fields().is_empty()
                && node.text().is_none_or(str::is_empty)
        };
        if fields.is_blank(name) || fields.get(name).is_some_and(is_empty) {
            return fields.problem(name, format!("`{name}` is empty"));
        }
    }
    if fields.is_blank("value") {
        fields.note(
            "value",
            "`value` is blank, so this matches every value: put one that starts with `#` in quotes",
        );
    }
    if fields.text("key") == Some("remote_address")
        && fields.text("value").is_some_and(|value| {
            value
                .parse::<ipnet::IpNet>()
                .is_ok_and(|network| network.addr().is_ipv4())
        })
    {
        fields.note(
            "value",
            "`value` matches this very text: for the addresses in a network, use `cidr`",
        );
    }
    match (
        fields.text("value"),
        fields.has("regex"),
        fields.has("cidr"),
    ) {
        (None, false, false) => Some(Selector::Any),
        (Some(glob), false, false) if glob.contains('*') => Some(Selector::Glob(glob.into())),
        (Some(value), false, false) => Some(Selector::Exact(value.into())),
        (None, true, false) => Some(Selector::Regex(fields.each("regex", check_regex).into())),
        (None, false, true) => Some(Selector::Cidr(fields.each("cidr", parse_network).into())),
        _ => fields.problem("value", "use only one of `value`, `regex` and `cidr`"),
    }
}
