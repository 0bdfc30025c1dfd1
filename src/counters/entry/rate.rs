//! A rate limit's counter as it probably stands: the mirror, plus each hit that Redis has not
//! confirmed, times a weight for the hits that other replicas are presumed to admit beside it.

use super::estimate::Assessment;
use super::mirror::Mirror;
use super::pending::Pending;
use super::unsent::Unsent;
use super::{Mode, Now, Terms};
use crate::algorithm::{Counter, Hit};
use crate::model::{
    Action, Algorithm, Charging, Check, Limit, MAX_COST, Millis, Reading, Standing,
};

pub(super) struct RateEstimate {
    pub counter: Counter,
    pub weight: f32,
    /// The hits that the weight has added. It keeps their fractions.
    presumed: f64,
    /// Those of them that came between the mirror and the outage.
    pub unseen: u64,
}

impl RateEstimate {
    pub fn new(limit: &Limit, mirror: &Mirror, pending: &Pending, weight: f32, now: Now) -> Self {
        let time = now.on_server();
        let mut estimate = Self {
            counter: mirror.to_counter(limit, time),
            weight,
            presumed: 0.0,
            unseen: 0,
        };
        for deferred in &pending.unsent.actions {
            estimate.counter.apply(limit, deferred.action, time);
        }
        for hit in &pending.unsent.hits {
            let at = now.server.time(hit.at);
            let cost = hit.cost + estimate.presume(hit.cost as f64);
            estimate.record(limit, cost, at, time);
        }
        let cost = pending.in_flight + estimate.presume(pending.in_flight as f64);
        estimate.record(limit, cost, now.server.time(pending.charged_at), time);
        estimate
    }

    /// Whether there is room for the check, and for as much again from each replica that it stands for.
    pub fn has_room_for_all(&mut self, check: &Check, now: Millis) -> bool {
        let demand = check.demand().unwrap_or(0) as f64;
        let cost = (demand * f64::from(self.weight)).ceil() as u64;
        let action = Action::Spend {
            cost: cost.min(MAX_COST),
            charging: Charging::IfAdmitted,
            lease: 0,
        };
        self.counter.assess(&Check { action, ..*check }, now).fits()
    }

    pub fn assess(&mut self, check: &Check, mode: Mode, now: Millis) -> Assessment {
        let mut probe = self.with_slack(check);
        // A share that must last is rounded to the nearest call, and up to the first.
        if let Action::Spend { cost, .. } = &mut probe.action
            && self.presumed >= 1.0
            && !mode.expects_replies()
        {
            let others = *cost as f32 * (self.weight - 1.0);
            let most = check.limit.capacity().max(*cost);
            *cost = (*cost + (others / 2.0) as u64).min(most);
        }
        let reading = self.counter.assess(&probe, now);
        let mut is_only_presumed = false;
        if reading.standing == Standing::Over && self.presumed >= 1.0 {
            let needed = self.certain_usage(&check.limit) + check.demand().unwrap_or(0);
            is_only_presumed = needed <= check.limit.capacity();
        }
        Assessment {
            reading,
            is_only_presumed,
        }
    }

    pub fn settle(&mut self, check: &Check, terms: &Terms, reading: &mut Reading, unsent: &Unsent) {
        if let Action::Refund { cost, .. } = check.action {
            self.unpresume(&check.limit, cost.min(unsent.cost()), reading.at);
        }
        let lenient = self.with_slack(check);
        self.counter.settle(&lenient, reading, terms.may_admit());
        let slack = lenient.limit.max_delay() - check.limit.max_delay();
        reading.wait = reading.wait.saturating_sub(slack);
        if let Action::Record { cost, at } = check.action {
            let others = self.presume(cost as f64);
            self.record(&check.limit, others, at, reading.at);
        }
        if let Action::Spend { cost, .. } = check.action
            && reading.is_charged()
            && self.weight > 1.0
        {
            let others = self.presume(cost as f64);
            self.record(&check.limit, others, reading.at, reading.at);
            self.counter.read_remaining(&check.limit, reading);
        }
        // The weight is then a precaution, and no part of what the client has used.
        let is_leaky = matches!(check.limit.algorithm, Algorithm::LeakyBucket { .. });
        if terms.mode.expects_replies() && self.presumed >= 1.0 && reading.fits() && !is_leaky {
            let used = self.certain_usage(&check.limit);
            reading.remaining = check.limit.capacity().saturating_sub(used);
        }
    }

    /// Takes back what was presumed beside this many of the replica's own latest hits.
    pub fn unpresume(&mut self, limit: &Limit, own: u64, now: Millis) {
        let cost = self.presume(-(own as f64));
        if cost > 0 {
            self.counter
                .apply(limit, Action::Refund { cost, at: None }, now);
        }
    }

    /// For a bucket, this replica's part of the level.
    pub fn own_level(&mut self, limit: &Limit, now: Millis) -> Option<Hit> {
        self.counter.apply(limit, Action::PEEK, now);
        let all = self.counter.level_as_hit(limit)?;
        Some(Hit::new(
            (all.cost as f32 / self.weight).ceil() as u64,
            all.at,
        ))
    }

    /// Calls that are evenly spaced as a whole reach one replica unevenly. So a leaky bucket that
    /// is shared lets a little more wait, and passes those without holding them for longer.
    fn with_slack(&self, check: &Check) -> Check {
        const PART_OF_WINDOW: u64 = 25;
        let mut check = *check;
        if let Algorithm::LeakyBucket { max_delay } = &mut check.limit.algorithm
            && self.weight > 1.0
        {
            *max_delay += check.limit.window.millis() / PART_OF_WINDOW;
        }
        check
    }

    /// Takes in whatever Redis has shown beyond this estimate.
    pub fn raise_to(&mut self, limit: &Limit, mirror: &Mirror, now: Millis) {
        mirror.copy_flags(&mut self.counter, limit, now);
        let shown = mirror.to_counter(limit, now).used(limit);
        let missing = shown.saturating_sub(self.counter.used(limit));
        self.record(limit, missing, now, now);
    }

    /// For a replica with no share: another is taken to keep the bucket full.
    pub fn presume_full(&mut self, limit: &Limit, now: Millis) {
        let cost = self.presume(1.0);
        self.record(limit, cost, now, now);
    }

    /// Takes it that other replicas have admitted this much, as far as there is room.
    pub fn presume_unseen(&mut self, limit: &Limit, cost: u64, now: Millis) {
        let room = limit.capacity().saturating_sub(self.counter.used(limit));
        self.unseen = cost.min(room);
        self.presumed += self.unseen as f64;
        self.record(limit, self.unseen, now, now);
    }

    fn certain_usage(&mut self, limit: &Limit) -> u64 {
        self.counter
            .used(limit)
            .saturating_sub(self.presumed as u64)
    }

    /// Returns by how many whole hits that changes the presumption.
    fn presume(&mut self, own: f64) -> u64 {
        let before = self.presumed as u64;
        self.presumed = (self.presumed + own * f64::from(self.weight - 1.0)).max(0.0);
        (self.presumed as u64).abs_diff(before)
    }

    fn record(&mut self, limit: &Limit, cost: u64, at: Millis, now: Millis) {
        if cost > 0 {
            self.counter.apply(limit, Action::Record { cost, at }, now);
        }
    }
}
