//! A call that has been decided, as observers see it.

use arc_swap::ArcSwap;

use super::Label;
use super::caller::Caller;
use crate::engine::{BLOCKED, Part, Plan};
use crate::model::{
    Clock, Count, Decision, Descriptor, Outcome, Refusal, Request, Secret, Status, Verdict,
    printable,
};
use crate::overrides::{Condition, EntryHash, MAX_ENTRIES};
use crate::rules::Match;

pub struct Decided<'a, 'r> {
    pub request: &'a Request,
    pub plan: &'a Plan<'r>,
    pub counts: &'a [Count],
    pub decision: &'a Decision,
    /// What refuses the call if no limit does: a bad credential.
    pub fallback: Option<&'a Refusal>,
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

/// What refused a descriptor, or would have but for shadow mode.
#[derive(Clone, Copy)]
pub(super) struct Objection<'a> {
    pub verdict: Verdict,
    /// A block and a `reject` have none.
    pub part: Option<&'a Part<'a>>,
}

impl Objection<'_> {
    pub fn in_words(&self) -> String {
        match self.part {
            Some(
                part @ Part {
                    name: Some(name),
                    limit,
                    ..
                },
            ) if part.is_share() => format!("{name}: its share of a pool of {limit}"),
            Some(Part {
                name: Some(name),
                limit,
                ..
            }) => format!("{name}: {limit}"),
            Some(part) => part.limit.to_string(),
            None if self.verdict == Verdict::Blocked => BLOCKED.into(),
            None => "(reject)".into(),
        }
    }
}

impl<'r> Decided<'_, 'r> {
    pub(super) fn objection(&self, index: usize) -> Option<Objection<'_>> {
        let item = &self.plan.items[index];
        let (verdict, part) = match self.decision.statuses[index].objection {
            _ if item.block.is_some() => (Verdict::Blocked, None),
            Some((part, verdict)) => (verdict, self.plan.parts.get(usize::from(part))),
            None => item.reject.map(|_| (Verdict::Unauthenticated, None))?,
        };
        Some(Objection { verdict, part })
    }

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
            self.found.display(self.descriptor, &self.secret.load()),
        );
        Label {
            domain: printable(&request.domain),
            rule,
            descriptor,
        }
    }

    pub fn caller(&self, request: &Request) -> Caller {
        /// Escapes can make `printable` several times longer than what it shows.
        const LONGEST: usize = 220;
        let cut = |text: String| text[..text.floor_char_boundary(LONGEST)].into();
        let secret = self.secret.load();
        let entries = self
            .found
            .shown(self.descriptor, &secret)
            .take(MAX_ENTRIES)
            .map(|(entry, shown)| Condition {
                key: cut(printable(&entry.key)),
                hash: EntryHash::new(&entry.key, &entry.value),
                shown: cut(shown),
            });
        Caller {
            domain: printable(&request.domain),
            rule: self.found.rule.label.to_string(),
            entries: entries.collect(),
        }
    }

    pub fn is_refused(&self) -> bool {
        self.status.outcome >= Outcome::Shadow
    }
}
