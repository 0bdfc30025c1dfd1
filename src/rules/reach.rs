//! Which rules a kind of descriptor can match, before its values are known.

use bytes::Bytes;

use super::{Domain, Forms, Level, Node, Rule};
use crate::model::{Entry, printable};

/// What is known ahead of one entry.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EntryShape {
    pub key: String,
    /// With none, it may be anything.
    pub value: Option<String>,
    /// The entry may be left out, and the descriptor sent without it.
    pub optional: bool,
}

impl EntryShape {
    pub fn any(key: impl Into<String>) -> Self {
        Self {
            key: key.into(),
            value: None,
            optional: false,
        }
    }

    /// Says that this shape reaches no rule.
    pub fn unmatched(shape: &[Self]) -> String {
        let entries = shape
            .iter()
            .map(|entry| format!("{}={}", entry.key, entry.value.as_deref().unwrap_or("…")));
        let shown = printable(entries.collect::<Vec<_>>().join(",").as_bytes());
        format!("the descriptor `{shown}` matches no rule")
    }

    fn choices<'r>(&self, level: &'r Level, forms: &Forms) -> Vec<&'r Node> {
        let sent = self.value.as_deref().unwrap_or_default().as_bytes();
        let entry = Entry {
            key: Bytes::from(self.key.clone()),
            value: forms.of(self.key.as_bytes()).apply(sent).into(),
        };
        let others = level
            .nodes
            .iter()
            .filter(|node| self.value.is_none() && *node.key == self.key);
        level
            .find_sent(&entry, sent)
            .unwrap_or_default()
            .into_iter()
            .chain(others)
            .collect()
    }
}

impl Domain {
    pub fn reach(&self, shape: &[EntryShape]) -> Vec<&Rule> {
        // `None` is the root.
        let mut reached: Vec<Option<&Node>> = vec![None];
        for entry in shape {
            let levels = reached
                .iter()
                .filter_map(|node| node.map_or(Some(&self.root), |node| node.children.as_deref()));
            let next: Vec<_> = levels
                .flat_map(|level| entry.choices(level, &self.forms))
                .map(Some)
                .collect();
            reached.retain(|_| entry.optional);
            reached.extend(next);
            reached.sort_by_key(|node| node.map(std::ptr::from_ref));
            reached.dedup_by_key(|node| node.map(std::ptr::from_ref));
        }
        reached
            .into_iter()
            .flatten()
            .filter_map(|node| node.rule.as_deref())
            .collect()
    }
}
