//! A call that has eventual limits, or counters in more than one Redis.

use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::allowances::{Grant, Terms};
use super::count::{Count, Reply};
use super::home::home_index;
use super::{Home, Limiter};
use crate::model::{Answer, Check, Few, Millis, Role, Unanswered};
use crate::store::redis::Wait;

impl Limiter {
    /// Allowances answer what they can, and each Redis is asked for the rest of its own.
    pub(super) async fn ask_in_pieces(
        &self,
        checks: &[Check],
        wait: &Wait,
        now: Millis,
    ) -> Few<Reply> {
        let granted = |check| {
            self.grant(check, wait, now)
                .map(|Grant { reading, is_urgent }| Count::Granted { reading, is_urgent })
        };
        let mut replies: Few<Reply> = checks
            .iter()
            .map(|check| granted(check).ok_or(Unanswered::NotRun))
            .collect();
        let mut pieces = vec![Vec::new(); self.homes.len()];
        for index in (0..checks.len()).filter(|index| replies[*index].is_err()) {
            pieces[home_index(&self.homes, &checks[index].limit)].push(index);
        }
        let asking = self
            .homes
            .iter()
            .zip(&pieces)
            .filter(|(_, piece)| !piece.is_empty());
        let answers = join_all(asking.map(|(home, piece)| {
            self.ask(
                home,
                piece.iter().map(|index| checks[*index]).collect(),
                wait,
                now,
            )
        }));
        for (index, answer) in pieces
            .iter()
            .flatten()
            .zip(answers.await.into_iter().flatten())
        {
            replies[*index] = answer.map(Count::Stored);
        }
        replies
    }

    /// In a partition, or with Redis falling behind, an eventual limit is treated like any other.
    fn grant(&self, check: &Check, wait: &Wait, now: Millis) -> Option<Grant> {
        let Home { ledger, store } = self.home_of(&check.limit);
        if !check.limit.eventual || store.redis().health.is_down() || ledger.backlog.is_half_full()
        {
            return None;
        }
        let round_trip = ledger.round_trip();
        let missed_round_trip = (Instant::now() + round_trip * 3 / 2 > wait.deadline)
            .then_some(round_trip.as_millis() as Millis);
        self.shared.allowances.spend(
            check,
            Terms {
                replicas: ledger.replicas(),
                missed_round_trip,
                now,
            },
        )
    }

    async fn ask(
        &self,
        home: &Home,
        mut piece: Vec<Check>,
        wait: &Wait,
        now: Millis,
    ) -> Few<Answer> {
        // A quota in another piece may let the call pass.
        piece
            .iter_mut()
            .filter(|check| check.role == Role::Quota)
            .for_each(|check| check.role = Role::Shadow);
        // This replica's own hits go first down the same lanes, or Redis would give their places away.
        let debts = piece
            .iter()
            .filter(|check| check.limit.eventual)
            .flat_map(|check| home.ledger.backlog.take(check.key, now));
        let mut paying = Box::pin(self.shared.clone().deliver(home.clone(), debts.collect()));
        if (&mut paying).now_or_never().is_none() {
            self.errands.spawn(paying);
        }
        home.store.decide(&piece, wait).await
    }
}
