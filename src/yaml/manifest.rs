//! The files that Kubernetes manifests hold.

use base64::prelude::*;

use super::{Node, Problem, Tree};

/// One entry of a ConfigMap or a Secret.
pub struct HeldFile<'a> {
    pub name: &'a str,
    pub bytes: Vec<u8>,
    node: Node<'a>,
}

impl HeldFile<'_> {
    pub fn parse(&self) -> Result<Tree, Problem> {
        self.node.parse_within(&self.bytes)
    }

    pub fn contains(&self, text: &str) -> bool {
        memchr::memmem::find(&self.bytes, text.as_bytes()).is_some()
    }
}

/// `None` if the document is no manifest.
pub fn kind(document: Node<'_>) -> Option<&str> {
    document.get("apiVersion")?;
    document.get("kind")?.text()
}

/// In the order in which a folder that they are mounted in would list them.
pub fn held_files(manifest: Node<'_>) -> Vec<HeldFile<'_>> {
    let (plain, encoded) = match manifest.get("kind").and_then(Node::text) {
        Some("Secret") => ("stringData", "data"),
        // The items of a ConfigMapList need not say what they are.
        Some("ConfigMap") | None => ("data", "binaryData"),
        Some(_) => {
            let items = manifest.get("items").into_iter().flat_map(Node::items);
            return items.flat_map(held_files).collect();
        }
    };
    let mut files = Vec::new();
    for field in [plain, encoded] {
        for (name, node) in manifest.get(field).into_iter().flat_map(Node::fields) {
            let (name, text) = (
                name.text().unwrap_or_default(),
                node.text().unwrap_or_default(),
            );
            let bytes = if field == plain {
                text.into()
            } else {
                BASE64_STANDARD
                    .decode(text.replace(char::is_whitespace, ""))
                    .unwrap_or_default()
            };
            files.push(HeldFile { name, bytes, node });
        }
    }
    files.sort_by_key(|file| file.name);
    files
}
