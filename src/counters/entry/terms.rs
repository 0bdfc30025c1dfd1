//! The circumstances in which a check is decided without Redis.

use crate::counters::lease_returns::LeaseReturns;
use crate::model::FailurePolicy;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// An eventual limit, whose caller can wait for Redis once the allowance is gone.
    Allowance,
    /// Redis answers, but not in time for this call.
    Slow,
    /// Redis was asked, and has not answered in time. It may be slow, or gone.
    TimedOut,
    Outage,
    /// Redis is back, and the other replicas may still be writing to it.
    CatchingUp,
}

impl Mode {
    pub fn expects_replies(self) -> bool {
        matches!(self, Self::Allowance | Self::Slow | Self::TimedOut)
    }
}

/// How things stand for one check.
#[derive(Clone, Copy)]
pub struct Terms {
    pub mode: Mode,
    pub policy: FailurePolicy,
    /// Another check has denied the call.
    pub is_denied: bool,
    /// There is still time for a write's reply to bring a new share.
    pub may_wait: bool,
    pub replicas: u32,
    pub replica_id: u64,
    pub returns: LeaseReturns,
}

impl Terms {
    /// Whether a check that fits is charged.
    pub(super) fn may_admit(&self) -> bool {
        !self.is_denied && self.policy != FailurePolicy::Deny
    }

    pub(super) fn may_miss_releases(&self) -> bool {
        self.replicas > 1 && !self.returns.come_back_here()
    }
}
