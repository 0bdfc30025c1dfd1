//! The counter as it probably stands, for either kind of limit.

use super::mirror::Mirror;
use super::pending::Pending;
use super::rate::RateEstimate;
use super::slots::SlotEstimate;
use super::unsent::Unsent;
use super::{Now, Terms};
use crate::model::{Algorithm, Check, Limit, Millis, Reading};

pub(super) enum Estimate {
    Rate(RateEstimate),
    Slots(SlotEstimate),
}

pub(super) struct Assessment {
    pub reading: Reading,
    /// The check does not fit, but only for what other replicas are presumed to have taken.
    pub is_only_presumed: bool,
}

impl Estimate {
    pub fn new(
        limit: &Limit,
        mirror: &Mirror,
        pending: &Pending,
        weight: f32,
        terms: &Terms,
        now: Now,
    ) -> Self {
        match limit.algorithm {
            Algorithm::Concurrency => Self::Slots(SlotEstimate::new(
                limit, mirror, pending, weight, terms, now,
            )),
            _ => Self::Rate(RateEstimate::new(limit, mirror, pending, weight, now)),
        }
    }

    pub fn weight(&self) -> f32 {
        match self {
            Self::Rate(estimate) => estimate.weight,
            Self::Slots(estimate) => estimate.weight,
        }
    }

    pub fn keeps_credit(&self) -> bool {
        matches!(self, Self::Rate(estimate) if estimate.counter.credit().is_some())
    }

    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Rate(estimate) => estimate.counter.heap_bytes(),
            Self::Slots(estimate) => estimate.held.heap_bytes(),
        }
    }

    pub fn assess(
        &mut self,
        check: &Check,
        terms: &Terms,
        unsent: &mut Unsent,
        now: Now,
    ) -> Assessment {
        match self {
            Self::Rate(estimate) => estimate.assess(check, terms.mode, now.on_server()),
            Self::Slots(estimate) => estimate.assess(check, terms, unsent, now),
        }
    }

    pub fn settle(
        &mut self,
        check: &Check,
        terms: &Terms,
        reading: &mut Reading,
        unsent: &Unsent,
        now: Now,
    ) {
        match self {
            Self::Rate(estimate) => estimate.settle(check, terms, reading, unsent),
            Self::Slots(estimate) => estimate.settle(check, terms, reading, now),
        }
    }

    /// Undoes the charge that `settle` made.
    pub fn take_back(&mut self, check: &Check, now: Millis) {
        let Some(undo) = check.undo(now) else { return };
        match self {
            Self::Rate(estimate) => {
                estimate.counter.apply(&check.limit, undo, now);
                estimate.unpresume(&check.limit, check.demand().unwrap_or(0), now);
            }
            Self::Slots(estimate) => estimate.held.apply(&check.limit, undo, now),
        }
    }
}
