//! Which server holds which keys.

use super::connect::Node;
use super::wire::TAGS;

#[derive(Debug, PartialEq)]
pub(super) struct Topology {
    /// The server for each hash tag. A cluster may have none for some.
    pub owners: Vec<Option<Node>>,
    pub grouping: Grouping,
    pub is_cluster: bool,
}

/// Which keys may share a script.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Grouping {
    Any,
    /// A cluster takes the keys of one slot, and so does an endpoint that hides one.
    SameTag,
    /// A proxy sends a script to the shard of its first key, and may know nothing of hash tags.
    SameKey,
}

impl Topology {
    pub fn single(node: Node, grouping: Grouping) -> Self {
        Self {
            owners: vec![Some(node); TAGS],
            grouping,
            is_cluster: false,
        }
    }

    /// Once for each tag that it owns.
    pub fn servers(&self) -> impl Iterator<Item = &Node> {
        self.owners.iter().flatten()
    }

    /// One endpoint stands for several shards.
    pub fn is_proxy(&self) -> bool {
        !self.is_cluster && self.grouping != Grouping::Any
    }
}
