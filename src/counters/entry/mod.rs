//! All that this replica knows of one key, and owes Redis for it. Every transition is pure, with
//! the time passed in: `local.rs` decides without Redis, `replies.rs` takes what Redis answers,
//! and `writes.rs` hands over what is unsent.

mod aside;
mod debt;
mod estimate;
mod local;
mod mirror;
mod outline;
mod pending;
mod rate;
mod recent;
mod replies;
mod share;
mod slots;
mod terms;
mod unsent;
mod writes;

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::Arc;

use self::aside::Aside;
pub(super) use self::debt::Debt;
use self::estimate::Estimate;
use self::mirror::Mirror;
pub(super) use self::pending::Due;
use self::pending::{Outage, Pending};
use self::share::Share;
pub(super) use self::terms::{Mode, Terms};
use self::unsent::Deferred;
pub(super) use self::writes::Write;
use super::redis::ServerState;
use super::table::{Value, Worth};
use crate::model::{Action, Check, Limit, Millis, Reading};

/// This replica's time, and the state of the key's server.
#[derive(Clone, Copy)]
pub(super) struct Now {
    pub local: Millis,
    pub server: ServerState,
}

impl Now {
    fn on_server(self) -> Millis {
        self.server.time(self.local)
    }
}

pub(super) struct Entry {
    limit: Arc<Limit>,
    mirror: Mirror,
    share: Share,
    aside: Aside,
    pending: Option<Box<Pending>>,
    expires_at: Millis,
    /// The server that showed the mirror, and its count of evictions then.
    server_id: u32,
    evictions: u16,
    /// As Redis last showed it, out of `u8::MAX`.
    fullness: u8,
    restore: Restore,
}

/// Whether Redis must be given the mirror back.
#[derive(Clone, Copy, PartialEq)]
enum Restore {
    Unneeded,
    Due,
    Sent,
}

/// What a call should know of a key before it asks Redis.
#[derive(Clone, Copy, Default)]
pub(super) struct Advice {
    /// What Redis would answer, if the call is denied.
    pub recent: Option<Reading>,
    pub is_mirrored: bool,
    /// The reading alone will do, with no snapshot.
    pub is_well_known: bool,
    pub is_nearly_spent: bool,
    /// Redis must be written to first, or it would give away places that are taken.
    pub must_write: bool,
    /// Redis answers, but may not yet have the other replicas' hits from an outage.
    pub is_catching_up: bool,
}

impl Entry {
    pub fn new(limit: &Limit) -> Self {
        Self {
            limit: intern(limit),
            mirror: Mirror::default(),
            share: Share::default(),
            aside: Aside::default(),
            pending: None,
            expires_at: 0,
            server_id: 0,
            evictions: 0,
            fullness: 0,
            restore: Restore::Unneeded,
        }
    }

    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    pub fn advise(&self, check: &Check, replicas: impl FnOnce() -> u32, now: Now) -> Advice {
        let recent = self.aside.recent().filter(|_| *self.limit == check.limit);
        let mut advice = Advice {
            recent: recent.and_then(|recent| recent.recall(check, now.local)),
            is_mirrored: !self.mirror.is_empty(),
            is_well_known: false,
            is_nearly_spent: self.fullness >= u8::MAX / 4 * 3,
            must_write: self.must_restore(now),
            is_catching_up: false,
        };
        if let Some(pending) = &self.pending {
            advice.is_catching_up = pending.is_catching_up(now.local);
            advice.must_write |= pending.unsent.has_any_due(now.local);
        } else if let Action::Spend { cost, .. } = check.action
            && !self.has_evidence_of_loss(now)
        {
            let weight = || self.share.weight(&check.limit, replicas(), 0);
            advice.is_well_known =
                self.mirror
                    .can_follow(&check.limit, cost, weight, now.on_server());
        }
        advice
    }

    /// The counter was reset at the server's time `at`.
    pub fn forget(&mut self, at: Millis, now: Now) {
        self.mirror = Mirror::default();
        self.aside.forget_recent();
        (self.fullness, self.restore) = (0, Restore::Unneeded);
        if let Some(pending) = &mut self.pending {
            pending
                .unsent
                .forget_until(at.saturating_add_signed(-now.server.clock_offset));
            (pending.estimate, pending.outage) = (None, Outage::None);
        }
    }

    /// When the oldest hit that Redis has not confirmed was admitted.
    pub fn owed_since(&self) -> Option<Millis> {
        let pending = self.pending.as_ref()?;
        pending
            .unsent
            .oldest()
            .into_iter()
            .chain(pending.writing_since)
            .min()
    }

    /// To be called after each transition. Returns when to write, if that is sooner than arranged.
    pub fn schedule(&mut self, now: Millis) -> Option<Due> {
        self.drop_finished(now);
        self.pending.as_mut()?.schedule()
    }

    fn drop_finished(&mut self, now: Millis) {
        let Some(pending) = &mut self.pending else {
            return;
        };
        pending.unsent.expire(&self.limit, now);
        if pending.is_finished() && self.restore != Restore::Due {
            self.pending = None;
        }
    }

    /// Editing the amount keeps the key, and so the usage.
    fn adopt(&mut self, check: &Check) {
        // A lease has its counter's window, but not the amount of today's rules.
        if *self.limit == check.limit || check.demand().is_none() {
            return;
        }
        let is_edit = (self.limit.amount, self.limit.capacity())
            != (check.limit.amount, check.limit.capacity());
        if let Some(Pending {
            estimate: estimate @ Some(Estimate::Slots(_)),
            ..
        }) = self.pending.as_deref_mut()
            && is_edit
        {
            *estimate = None;
        }
        self.limit = intern(&check.limit);
        self.aside.forget_recent();
    }

    fn defer(&mut self, deferred: Deferred, due: Due, now: Now) {
        let pending = self.pending.get_or_insert_default();
        pending.unsent.defer(&self.limit, deferred, now);
        pending.due = pending.due.max(due);
    }

    fn owes_redis(&self) -> bool {
        self.pending.as_deref().is_some_and(Pending::owes_redis)
    }

    fn keep_until(&mut self, time: Millis) {
        self.expires_at = self.expires_at.max(time);
    }
}

impl Value for Entry {
    fn heap_bytes(&self) -> usize {
        let mut bytes = self.mirror.heap_bytes() + self.aside.heap_bytes();
        if let Some(pending) = &self.pending {
            bytes += size_of::<Pending>() + pending.unsent.heap_bytes();
            bytes += pending.estimate.as_ref().map_or(0, Estimate::heap_bytes);
        }
        bytes
    }

    fn expire(&mut self, now: Millis) -> bool {
        if self
            .aside
            .recent()
            .is_some_and(|recent| recent.is_stale(now))
        {
            self.aside.forget_recent();
        }
        self.drop_finished(now);
        self.expires_at > now || self.owes_redis()
    }

    fn worth(&self, now: Millis) -> Worth {
        if self.owes_redis() {
            return Worth::Unsent;
        }
        if self.fullness == u8::MAX {
            return Worth::Spent {
                until: self.expires_at,
            };
        }
        // The longer it has been idle, the more of its usage has run out.
        let life_left = self.expires_at.saturating_sub(now) as f32 / self.limit.retention() as f32;
        Worth::PartlyUsed((f32::from(self.fullness) * 256.0 * life_left.min(1.0)) as u16)
    }

    fn compact(&mut self) {
        if let Some(pending) = &mut self.pending {
            pending.unsent.compact();
            if let Some(Estimate::Rate(estimate)) = &mut pending.estimate {
                estimate.counter.compact();
            }
        }
    }
}

/// Many keys have the same limit, which is too large to keep a copy of for each.
fn intern(limit: &Limit) -> Arc<Limit> {
    const SLOTS: usize = 256;
    thread_local! {
        static RECENT: RefCell<[Option<Arc<Limit>>; SLOTS]> = const { RefCell::new([const { None }; SLOTS]) };
    }
    let index = foldhash::fast::FixedState::default().hash_one(limit) as usize % SLOTS;
    RECENT.with_borrow_mut(|recent| match &recent[index] {
        Some(known) if **known == *limit => known.clone(),
        _ => recent[index].insert(Arc::new(*limit)).clone(),
    })
}
