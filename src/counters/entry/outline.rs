//! A log of hits in a fixed, small space: the time of the first, and of the last in each eighth
//! of the rest. No hit seems older than it is, so a place may seem to free late, and never early.

use crate::algorithm::Hit;
use crate::model::Millis;

pub(super) const PARTS: u64 = 8;

/// Ages are in ticks, back from a time that the owner keeps.
#[derive(Clone, Copy, Default)]
pub(super) struct Outline {
    total: u64,
    /// Oldest first.
    ages: [u32; PARTS as usize + 1],
    /// The cost of the latest hit, which tells old hits from new in the next log.
    last_cost: u32,
}

pub(super) fn narrow(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Outline {
    /// `hits` is oldest first.
    pub fn new(hits: &[Hit], at: Millis, tick: Millis) -> Self {
        let Some(last) = hits.last() else {
            return Self::default();
        };
        let age = |hit: &Hit| narrow(at.saturating_sub(hit.at) / tick);
        let mut outline = Self {
            total: hits.iter().map(|hit| hit.cost).sum(),
            ages: [age(last); _],
            last_cost: narrow(last.cost),
        };
        let (mut part, mut sum) = (0, 0);
        for hit in hits {
            sum += hit.cost;
            while part < PARTS && outline.rank(part) <= sum {
                outline.ages[part as usize] = age(hit);
                part += 1;
            }
        }
        outline
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// Oldest first, each at a time of its own.
    pub fn hits(&self, at: Millis, tick: Millis) -> impl Iterator<Item = Hit> {
        let mut counted = 0;
        (0..=PARTS).filter_map(move |part| {
            let age = self.ages[part as usize];
            if self.ages.get(part as usize + 1) == Some(&age) {
                return None;
            }
            let cost = self.rank(part) - counted;
            counted += cost;
            (cost > 0).then(|| Hit::new(cost, at - u64::from(age) * tick))
        })
    }

    pub fn last_hit(&self, at: Millis, tick: Millis) -> Option<Hit> {
        let age = u64::from(self.ages[PARTS as usize]);
        (self.total > 0).then(|| Hit::new(self.last_cost.into(), at - age * tick))
    }

    /// How much of the total there is up to the end of a part.
    fn rank(&self, part: u64) -> u64 {
        match self.total() {
            0 => 0,
            total => 1 + ((total - 1) * part).div_ceil(PARTS),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn it_frees_no_place_early_and_at_most_an_eighth_late() {
        let random = &mut SmallRng::seed_from_u64(0);
        for _ in 0..2000 {
            let (mut hits, mut at) = (Vec::new(), 0);
            for _ in 0..random.random_range(1..40) {
                at += random.random_range(1..5);
                hits.push(Hit::new(1 << random.random_range(0..6), at));
            }
            let outline = Outline::new(&hits, 200, 1);
            for time in 0..200 {
                let is_later = |hit: &Hit| hit.at > time;
                let truly: u64 = hits
                    .iter()
                    .copied()
                    .filter(is_later)
                    .map(|hit| hit.cost)
                    .sum();
                let shown: u64 = outline
                    .hits(200, 1)
                    .filter(is_later)
                    .map(|hit| hit.cost)
                    .sum();
                assert!(
                    (truly..=truly + outline.total() / PARTS).contains(&shown),
                    "{hits:?}"
                );
            }
        }
    }
}
