//! This replica's share of one key's traffic. Every replica works out its own from the same
//! stream of hits, so the shares add up to one.

use crate::model::{Limit, Millis};

/// After this many calls with no hit from another replica, the key is taken to be this one's alone.
const ALONE: u8 = 12;
/// One reply is little evidence however much it confirms: the others' hits may be on their way.
const MOST_FOR_ONE_REPLY: f32 = 4.0;
/// Calls after which the measured share is wholly trusted. Until then it leans to an equal one.
const TRUSTED: f32 = 128.0;
/// Calls that the measure covers, and that it keeps when a key stops being this replica's alone.
const HISTORY: f32 = 512.0;
const HISTORY_AFTER_CHANGE: f32 = 16.0;
/// Calls that the measure of the key's pace covers.
const PACE_HISTORY: f32 = 32.0;
/// A silence as long as this many of the replica's own calls means that the caller has stopped.
const STOPPED: f32 = 12.0;

#[derive(Default)]
pub(super) struct Share {
    /// Recent hits, in cost.
    own: f32,
    all: f32,
    /// Own hits that Redis has confirmed since it last showed the counter.
    confirmed: f32,
    usual_cost: f32,
    /// The time from one call to the next, on any replica, while the limit has room. 0 if unknown.
    usual_gap: f32,
    /// These are in calls, and saturate.
    seen: u8,
    alone_for: u8,
    absent_for: u8,
    /// Since Redis last showed the counter.
    was_denied: bool,
}

impl Share {
    pub fn note_call(&mut self, cost: u64) {
        let step = if self.usual_cost == 0.0 {
            1.0
        } else {
            1.0 / 16.0
        };
        self.usual_cost += (cost as f32 - self.usual_cost) * step;
    }

    pub fn note_denial(&mut self) {
        self.was_denied = true;
    }

    pub fn confirm(&mut self, cost: u64) {
        self.confirmed += cost as f32;
    }

    /// Redis has shown the counter again, with this many new hits, if that can be told.
    /// `is_complete` says that the other replicas have had time to write theirs.
    pub fn observe(&mut self, new_hits: Option<u64>, is_complete: bool) {
        let was_denied = std::mem::take(&mut self.was_denied);
        let own = std::mem::take(&mut self.confirmed);
        let Some(all) = new_hits.map(|hits| hits as f32) else {
            return;
        };
        let call = self.usual_cost.max(1.0);
        if all > own {
            if self.alone_for >= ALONE {
                self.keep_at_most(HISTORY_AFTER_CHANGE * call);
            }
            self.alone_for = 0;
        } else if is_complete {
            let calls = (own / call).ceil().min(MOST_FOR_ONE_REPLY);
            self.alone_for = self.alone_for.saturating_add(calls as u8);
        }
        self.own += own;
        self.all += all;
        let calls = (all / call).round() as u8;
        self.seen = self.seen.saturating_add(calls);
        if own > 0.0 {
            self.absent_for = 0;
        } else if was_denied {
            self.absent_for = self.absent_for.saturating_add(calls);
        }
        self.keep_at_most(HISTORY * call);
    }

    /// The limit had room throughout `span`, and all replicas admitted these hits in it.
    pub fn note_pace(&mut self, hits: u64, span: Millis) {
        let earlier = f32::from(self.seen).min(PACE_HISTORY);
        let calls = hits as f32 / self.usual_cost.max(1.0);
        self.usual_gap = (self.usual_gap * earlier + span as f32) / (earlier + calls).max(1.0);
    }

    /// What the other replicas have probably admitted, in a time when this one had no call.
    pub fn hits_elsewhere(&self, span: Millis, weight: f32) -> u64 {
        let calls = span as f32 / self.usual_gap;
        if self.usual_gap == 0.0 || calls > STOPPED * weight {
            return 0;
        }
        (calls * (1.0 - 1.0 / weight) * self.usual_cost.max(1.0)) as u64
    }

    /// All replicas' hits for each one of this replica's, if the others have had `unseen` more.
    pub fn weight(&self, limit: &Limit, replicas: u32, unseen: u64) -> f32 {
        if replicas == 1 || self.alone_for >= ALONE {
            return 1.0;
        }
        if self.is_absent(replicas) {
            return HISTORY;
        }
        if self.all == 0.0 {
            return replicas as f32;
        }
        let calls_in_limit = limit.amount as f32 / self.usual_cost.max(1.0);
        let trust = (f32::from(self.seen) / calls_in_limit.clamp(1.0, TRUSTED)).min(1.0);
        let measured = self.own / (self.all + unseen as f32);
        let share = trust * measured + (1.0 - trust) / replicas as f32;
        1.0 / share.clamp(1.0 / HISTORY, 1.0)
    }

    /// Its calls keep being denied while another replica's pass, which may by now take the key for its own.
    pub fn is_absent(&self, replicas: u32) -> bool {
        replicas > 1 && u32::from(self.absent_for) >= u32::from(ALONE).max(4 * replicas)
    }

    fn keep_at_most(&mut self, hits: f32) {
        if self.all > hits {
            self.own *= hits / self.all;
            self.all = hits;
        }
    }
}
