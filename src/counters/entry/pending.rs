//! The part of an entry that exists only while this replica and Redis differ.

use super::Now;
use super::estimate::Estimate;
use super::unsent::Unsent;
use crate::algorithm::Hit;
use crate::model::{Limit, Millis};

#[derive(Default)]
pub(super) struct Pending {
    pub unsent: Unsent,
    /// Hits that are neither unsent nor confirmed: their call or write has yet to end.
    pub in_flight: u64,
    /// When this replica last charged the key by itself.
    pub charged_at: Millis,
    pub writes_in_flight: u32,
    /// When the oldest hit in those writes was admitted.
    pub writing_since: Option<Millis>,
    /// Built on demand from the mirror and the above.
    pub estimate: Option<Estimate>,
    pub outage: Outage,
    pub due: Due,
    pub queued: Queued,
}

impl Pending {
    pub fn owes_redis(&self) -> bool {
        !self.unsent.is_empty() || self.in_flight > 0 || self.writes_in_flight > 0
    }

    pub fn first_unconfirmed_hit(&self) -> Option<Millis> {
        let unsent = self.unsent.hits.first().map(|hit| hit.at);
        let in_flight = (self.in_flight > 0).then_some(self.charged_at);
        unsent.into_iter().chain(in_flight).min()
    }

    /// Whether nothing would be lost with it.
    pub fn is_finished(&self) -> bool {
        // Releases change a count of slots in ways that nothing unsent records.
        let counts_slots = matches!(self.estimate, Some(Estimate::Slots(_)));
        !(self.owes_redis() || counts_slots && self.outage == Outage::Ongoing)
    }

    /// Returns when to write, if that is sooner than arranged.
    pub fn schedule(&mut self) -> Option<Due> {
        let arranged = match self.queued {
            Queued::No => Due::Never,
            Queued::For(due) => due,
            Queued::Postponed => Due::Soon,
        };
        // One urgent write at a time: the next takes whatever has come meanwhile.
        if self.due <= arranged || self.due == Due::Now && self.writes_in_flight > 0 {
            return None;
        }
        self.queued = Queued::For(self.due);
        Some(self.due)
    }

    /// Whether the estimate may hold other replicas' hits that Redis does not.
    pub fn is_catching_up(&self, now: Millis) -> bool {
        let is_recent = match self.outage {
            Outage::None => false,
            Outage::Ongoing => true,
            Outage::CatchingUp { until } => now < until,
        };
        let is_shared = |estimate: &Estimate| estimate.weight() > 1.0;
        is_recent && self.estimate.as_ref().is_some_and(is_shared)
    }

    /// A bucket has drained through an outage too: once, and not once for each replica. So this
    /// replica owes no more than its part of the estimated level.
    pub fn drain_unsent_bucket(&mut self, limit: &Limit, now: Now) {
        if let (Outage::Ongoing, Some(Estimate::Rate(estimate))) = (self.outage, &mut self.estimate)
            && let Some(own) = estimate.own_level(limit, now.on_server())
        {
            let cost = own.cost.min(self.unsent.cost());
            let at = now.local.saturating_sub(now.on_server() - own.at);
            self.unsent.hits = (cost > 0)
                .then_some(Hit::new(cost, at))
                .into_iter()
                .collect();
        }
    }
}

/// Whether other replicas may have admitted hits that Redis has not heard of.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Outage {
    #[default]
    None,
    Ongoing,
    /// Redis answers again, and they have until then to write.
    CatchingUp {
        until: Millis,
    },
}

/// When to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Due {
    #[default]
    Never,
    AtNextSync,
    Soon,
    Now,
}

/// Which list of keys to write this one is on.
#[derive(Clone, Copy, Default)]
pub(super) enum Queued {
    #[default]
    No,
    For(Due),
    /// None, until the sweep finds its server answering.
    Postponed,
}
