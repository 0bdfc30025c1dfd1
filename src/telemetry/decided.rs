//! A call that has been decided, as observers see it.

use arc_swap::ArcSwap;

use super::Label;
use crate::engine::Plan;
use crate::model::{Clock, Count, Decision, Descriptor, Outcome, Request, Secret, Status};
use crate::rules::{Match, printable};

pub struct Decided<'a, 'r> {
    pub request: &'a Request,
    pub plan: &'a Plan<'r>,
    pub counts: &'a [Count],
    pub decision: &'a Decision,
    /// Few calls need these.
    pub secret: &'a ArcSwap<Secret>,
    pub clock: &'a Clock,
}

/// One descriptor of a call.
pub(super) struct Observed<'a, 'r> {
    pub index: usize,
    pub descriptor: &'a Descriptor,
    pub found: &'a Match<'r>,
    pub status: &'a Status,
    secret: &'a ArcSwap<Secret>,
}

impl<'r> Decided<'_, 'r> {
    /// To return a lease is no decision.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = Observed<'_, 'r>> {
        let items = self.plan.items.iter().enumerate();
        items
            .filter(|(_, item)| !item.returns_lease)
            .map(|(index, item)| Observed {
                index,
                descriptor: &self.request.descriptors[index],
                found: &item.found,
                status: &self.decision.statuses[index],
                secret: self.secret,
            })
    }
}

impl Observed<'_, '_> {
    pub fn label(&self, request: &Request) -> Label {
        let (rule, descriptor) = (
            self.found.rule.label.to_string(),
            self.found
                .display(self.descriptor, Some(&self.secret.load())),
        );
        Label {
            domain: printable(&request.domain),
            rule,
            descriptor,
        }
    }

    pub fn is_refused(&self) -> bool {
        self.status.outcome >= Outcome::Shadow
    }
}
