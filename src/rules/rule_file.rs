//! One file of rules, from its bytes to its documents.

use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::document::Document;
use super::{Defaults, Location, Problem, format, nearest};
use crate::finding::Finding;
use crate::yaml::manifest::{self, HeldFile};
use crate::yaml::{Node, Report, Tree};

/// One file, or whatever stands for one in another source of rules.
#[derive(Debug)]
pub struct RuleFile {
    pub name: Arc<str>,
    pub digest: [u8; 32],
    pub problems: Vec<Problem>,
    pub notes: Vec<Finding>,
    pub(super) documents: Vec<Document>,
}

impl RuleFile {
    pub fn parse(name: &str, bytes: &[u8], defaults: Defaults) -> Self {
        match Tree::parse(name, bytes) {
            Ok(tree) => Self::read(name, bytes, tree.documents(), defaults),
            Err(problem) => Self::broken(problem, bytes),
        }
    }

    /// The file's own rules, and those that its Kubernetes manifests hold. There may be none.
    pub fn find_all(name: &str, bytes: &[u8], defaults: Defaults) -> Vec<Self> {
        let tree = match Tree::parse(name, bytes) {
            Ok(tree) => tree,
            Err(problem) => return vec![Self::broken(problem, bytes)],
        };
        let (manifests, own): (Vec<_>, Vec<_>) = tree
            .documents()
            .partition(|document| manifest::kind(*document).is_some());
        let mut files = Vec::new();
        if manifests.is_empty() || !own.is_empty() {
            files.push(Self::read(name, bytes, own.into_iter(), defaults));
        }
        let held = manifests.into_iter().flat_map(manifest::held_files);
        files.extend(held.filter_map(|held| Self::if_rules(&held, defaults)));
        files
    }

    /// A ConfigMap may hold anything.
    fn if_rules(held: &HeldFile, defaults: Defaults) -> Option<Self> {
        let has_rules = |document: Node| {
            let mut names = document.fields().filter_map(|(name, _)| name.text());
            let is_ours = |name: &str| {
                name.starts_with("x-")
                    || nearest(
                        name,
                        [
                            "domain",
                            "descriptors",
                            "authz",
                            "normalize",
                            "overrides",
                            "pools",
                            "on_store_failure",
                            "name",
                        ],
                    )
                    .is_some()
            };
            document.get("descriptors").is_some()
                || document.get("domain").is_some()
                    && names.clone().count() > 1
                    && names.all(is_ours)
        };
        if !held.contains("domain") && !held.contains("descriptors") {
            return None;
        }
        match held.parse() {
            Ok(tree) => tree
                .documents()
                .any(has_rules)
                .then(|| Self::read(&tree.file, &held.bytes, tree.documents(), defaults)),
            Err(problem) => held
                .contains("descriptors:")
                .then(|| Self::broken(problem, &held.bytes)),
        }
    }

    /// For a source that is no text. `bytes` stand for its version.
    pub fn from_document(
        name: &str,
        bytes: &[u8],
        document: &format::Document,
        defaults: Defaults,
    ) -> Self {
        let report = Report::new(name);
        let document = Document::check(document, 0, &report, defaults);
        Self::new(report, bytes, Vec::from_iter(document))
    }

    pub fn unreadable(name: &str, message: String) -> Self {
        Self::broken(Problem::in_file(name, message), &[])
    }

    fn broken(problem: Problem, bytes: &[u8]) -> Self {
        let report = Report::new(&problem.location.file);
        report.refuse(problem.location.line, problem.message);
        Self::new(report, bytes, Vec::new())
    }

    fn read<'a>(
        name: &str,
        bytes: &[u8],
        nodes: impl Iterator<Item = Node<'a>>,
        defaults: Defaults,
    ) -> Self {
        let (report, mut nodes) = (Report::new(name), nodes.peekable());
        if nodes.peek().is_none() {
            report.refuse(0, "the file is empty: it needs `domain` and `descriptors`");
        }
        let read = |node: Node| {
            if let Some(mistake) = other_kind(node) {
                return report.none(node.line(), mistake);
            }
            Document::check(&report.read(node)?, node.line(), &report, defaults)
        };
        let documents = nodes.filter_map(read).collect();
        Self::new(report, bytes, documents)
    }

    fn new(report: Report, bytes: &[u8], documents: Vec<Document>) -> Self {
        Self {
            name: report.file,
            digest: Sha256::digest(bytes).into(),
            problems: report.problems.into_inner(),
            notes: report.notes.into_inner(),
            documents,
        }
    }

    pub fn location(&self, line: u32) -> Location {
        Location {
            file: self.name.clone(),
            line,
        }
    }

    /// The documents that have no `descriptors`, each by its line and domain.
    pub fn bare_domains(&self) -> impl Iterator<Item = (u32, &str)> {
        let bare = self
            .documents
            .iter()
            .filter(|document| document.descriptors.is_none());
        bare.map(|document| (document.line, &*document.domain))
    }
}

/// Says so in one line, where each of its fields would get one.
fn other_kind(document: Node) -> Option<String> {
    if let Some(kind) = manifest::kind(document) {
        return Some(format!(
            "this is a Kubernetes {kind:?}, and not a rule file: mount the ConfigMap, and give Weir that folder"
        ));
    }
    if document.get("tests").is_some() && document.get("descriptors").is_none() {
        return Some(
            "this is a file for `weir test`, and not a rule file: move it out of the folders that rules are read from".into(),
        );
    }
    let is_envoys = |name| document.get(name).is_some();
    (is_envoys("static_resources") || is_envoys("dynamic_resources")).then(|| {
        "this is an Envoy config, and not a rule file: `weir check` takes it with --envoy".into()
    })
}
