//! A split call charges each counter before it knows the verdict, and until such a charge is taken
//! back, it can deny other callers. So the checks that are likely to deny go first.

use super::{Part, Progress, Step};
use crate::model::Role;

impl Progress<'_> {
    /// Returns whether any parts are left for a second round.
    pub(super) fn hold_back_bystanders(&mut self) -> bool {
        if self.parts.len() < 2 || self.is_whole() {
            return false;
        }
        let is_enforced = |part: &Part| part.check.role == Role::Enforced;
        let is_suspect = |part: &Part| is_enforced(part) && part.advice.is_nearly_spent;
        let has_suspects = self.parts.iter().any(is_suspect);
        // A penalty would make such a denial last, so there it is always worth a second trip.
        let has_penalty = |part: &Part| part.check.limit.penalty.is_some();
        if !has_suspects && !self.parts.iter().any(has_penalty) {
            return false;
        }
        let is_candidate = |part: &Part| is_enforced(part) && is_suspect(part) == has_suspects;
        let candidates = self.parts.iter().filter(|part| is_candidate(part));
        let Some(tightest) = candidates.map(|part| part.check.limit.capacity()).min() else {
            return false;
        };

        let mut has_second_round = false;
        for part in &mut self.parts {
            let is_known_to_deny = part.advice.recent.is_some_and(|reading| !reading.fits());
            let is_tightest = is_candidate(part) && part.check.limit.capacity() == tightest;
            if !is_known_to_deny && !is_tightest {
                part.step = Step::Later;
                has_second_round = true;
            }
        }
        has_second_round
    }

    pub(super) fn begin_second_round(&mut self) {
        for index in 0..self.parts.len() {
            if let Step::Later = self.parts[index].step {
                self.parts[index].step = Step::Undecided;
                self.look_again(index);
            }
        }
    }
}
