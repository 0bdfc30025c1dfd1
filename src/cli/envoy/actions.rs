//! Reads Envoy's `rate_limits` into the shapes of the descriptors that they make.

use super::has_type;
use crate::model::Lease;
use crate::rules::EntryShape;
use crate::rules::yaml::Node;

/// One item of a `rate_limits` list.
pub struct Template<'a> {
    pub node: &'a Node<'a>,
    /// What holds the list: a route, a virtual host, a filter or a filter's per-route config.
    pub holder: &'a Node<'a>,
    /// The holder's own.
    pub domain: Option<&'a Node<'a>>,
    pub stage: &'a str,
    /// `None` if an action is unknown.
    pub shape: Option<Vec<EntryShape>>,
}

pub fn stage<'a>(node: &'a Node) -> &'a str {
    node.get("stage").and_then(Node::text).unwrap_or("0")
}

pub fn is_set(node: &Node, flag: &str) -> bool {
    node.get(flag).and_then(Node::flag) == Some(true)
}

pub fn templates<'a>(holder: &'a Node<'a>) -> Vec<Template<'a>> {
    if has_type(holder, ".LocalRateLimit") {
        return Vec::new();
    }
    let own = holder
        .get("rate_limits")
        .into_iter()
        .flat_map(Node::items)
        .map(|node| {
            let shape = actions(node)
                .map(|(kind, action)| entry(kind, action))
                .collect();
            let stage = stage(if has_type(holder, ".RateLimit") {
                holder
            } else {
                node
            });
            Template {
                node,
                holder,
                domain: holder.get("domain"),
                stage,
                shape,
            }
        });
    own.chain(holder.children().flat_map(templates)).collect()
}

fn actions<'a>(node: &'a Node<'a>) -> impl Iterator<Item = (&'a str, &'a Node<'a>)> {
    let fields = node
        .get("actions")
        .into_iter()
        .flat_map(Node::items)
        .flat_map(Node::fields);
    fields.map(|(kind, action)| (kind.text().unwrap_or_default(), action))
}

impl<'a> Template<'a> {
    /// Each one's kind, and its settings.
    pub fn actions(&self) -> impl Iterator<Item = (&'a str, &'a Node<'a>)> + use<'a> {
        actions(self.node)
    }

    /// Envoy reads `hits_addend` only in a list that belongs to the filter.
    pub fn reads_hits(&self) -> bool {
        self.holder.get("@type").is_some()
    }

    pub fn returns_lease(&self) -> bool {
        is_set(self.node, "apply_on_stream_done")
            && matches!(self.shape.as_deref(), Some([entry, ..]) if entry.key == Lease::NAME)
    }
}

fn entry(kind: &str, action: &Node) -> Option<EntryShape> {
    let action = action.get("typed_config").unwrap_or(action);
    let text = |name| action.get(name).and_then(Node::text).map(String::from);
    let (default_key, value) = match kind {
        "source_cluster" | "destination_cluster" | "remote_address" | "masked_remote_address" => {
            (Some(kind), None)
        }
        "request_headers" | "query_parameters" | "metadata" | "dynamic_metadata" => (None, None),
        "generic_key" => (Some(kind), text("descriptor_value")),
        "header_value_match" => (Some("header_match"), text("descriptor_value")),
        "query_parameter_value_match" => (Some("query_match"), text("descriptor_value")),
        "remote_address_match" => (Some(kind), text("descriptor_value")),
        "extension" => (None, None),
        _ => return None,
    };
    let key = text("descriptor_key").or(default_key.map(String::from))?;
    Some(EntryShape {
        key,
        value,
        optional: is_set(action, "skip_if_absent") || is_set(action, "skip_if_error"),
    })
}
