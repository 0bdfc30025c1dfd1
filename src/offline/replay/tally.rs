//! What each limit, and each of its callers, made of the calls.

use foldhash::HashMap;
use serde::Serialize;

use crate::algorithm::Counter;
use crate::engine::Part;
use crate::model::{Action, Algorithm, Check, CounterKey, Limit, Millis, Role};
use crate::problem::Location;
use crate::rules::Rule;

/// Of the callers whose verdicts change, the report names this many for each limit.
const NAMED_CALLERS: usize = 100;

#[derive(Default)]
pub struct Tally<'r> {
    limits: Vec<Tallied<'r>>,
    by_rule: HashMap<(usize, Limit, Option<&'r str>), usize>,
    callers: HashMap<CounterKey, Caller>,
}

struct Tallied<'r> {
    rule: &'r Rule,
    name: &'r str,
    limit: Limit,
    role: Role,
    calls: u64,
    peak: u64,
}

/// One counter of a limit.
pub struct Caller {
    limit: usize,
    /// The use that it would have if this limit denied nothing.
    demand: Counter,
    peak: u64,
    changes: Option<Box<Changed>>,
    pub head_start: Option<super::head_start::HeadStart>,
}

#[derive(Clone, Default, Serialize)]
pub struct Changed {
    pub descriptor: String,
    pub newly_denied: u64,
    pub newly_allowed: u64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Change {
    pub calls: u64,
    pub callers: u64,
}

#[derive(Serialize)]
pub struct Spread {
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub max: u64,
}

#[derive(Serialize)]
pub struct LimitReport {
    pub domain: String,
    pub name: String,
    #[serde(flatten)]
    pub location: Location,
    pub limit: String,
    pub mode: &'static str,
    pub calls: u64,
    pub callers: usize,
    pub newly_denied: Change,
    pub newly_allowed: Change,
    /// Of each caller's highest use.
    pub peak_use: Spread,
    /// That would have denied nobody: for a token bucket, its burst. A leaky bucket has none.
    pub least_amount: Option<u64>,
    /// The most affected first.
    pub changed_callers: Vec<Changed>,
}

impl Caller {
    pub fn changes(&mut self, descriptor: impl FnOnce() -> String) -> &mut Changed {
        self.changes.get_or_insert_with(|| {
            Box::new(Changed {
                descriptor: descriptor(),
                ..Changed::default()
            })
        })
    }
}

impl<'r> Tally<'r> {
    /// Counts a call, and says whether it is the caller's first.
    pub fn count(
        &mut self,
        key: CounterKey,
        rule: &'r Rule,
        part: &Part<'r>,
    ) -> (&mut Caller, bool) {
        let mut is_new = false;
        let caller = self.callers.entry(key).or_insert_with(|| {
            is_new = true;
            let name = part.name.map(|name| &**name);
            let limit = *self
                .by_rule
                .entry((rule.id, part.limit, name))
                .or_insert_with(|| {
                    self.limits.push(Tallied {
                        rule,
                        name: name.unwrap_or(&rule.path),
                        limit: part.limit,
                        role: part.role,
                        calls: 0,
                        peak: 0,
                    });
                    self.limits.len() - 1
                });
            Caller {
                limit,
                demand: Counter::new(part.limit.algorithm),
                peak: 0,
                changes: None,
                head_start: None,
            }
        });
        self.limits[caller.limit].calls += 1;
        (caller, is_new)
    }

    pub fn caller(&mut self, key: CounterKey) -> Option<&mut Caller> {
        self.callers.get_mut(&key)
    }

    /// Does to a caller's demand what the check would, were there room for everything.
    pub fn apply(&mut self, check: &Check, now: Millis) {
        let Some(caller) = self.callers.get_mut(&check.key) else {
            return;
        };
        let tallied = &mut self.limits[caller.limit];
        let limit = match tallied.limit.algorithm {
            Algorithm::TokenBucket { .. } => Limit {
                algorithm: Algorithm::TokenBucket { burst: u32::MAX },
                ..tallied.limit
            },
            Algorithm::LeakyBucket { .. } => tallied.limit,
            // A sliding window's precision depends on its amount.
            _ => Limit {
                amount: tallied
                    .peak
                    .clamp(1, tallied.limit.algorithm.max_amount().max(u32::MAX.into())),
                ..tallied.limit
            },
        };
        let action = match check.action {
            Action::Spend { lease, .. } if limit.algorithm == Algorithm::Concurrency => {
                Action::Occupy { lease }
            }
            Action::Spend { cost, .. } => Action::Record { cost, at: now },
            Action::Watch { room } => Action::Peek { room },
            other => other,
        };
        caller.demand.apply(&limit, action, now);
        if check.demand().is_some() {
            let room = match action {
                Action::Peek { room } => room,
                _ => 0,
            };
            caller.peak = caller.peak.max(caller.demand.used(&limit) + room);
            tallied.peak = tallied.peak.max(caller.peak);
        }
    }

    /// In the order of the rules.
    pub fn report(self) -> Vec<LimitReport> {
        let mut callers: Vec<(Vec<u64>, Vec<Changed>)> =
            vec![Default::default(); self.limits.len()];
        for caller in self.callers.into_values() {
            let (peaks, changed) = &mut callers[caller.limit];
            peaks.push(caller.peak);
            changed.extend(caller.changes.map(|changes| *changes));
        }
        let limits = self.limits.into_iter().zip(callers);
        let mut reports: Vec<_> = limits
            .map(|(limit, (peaks, changed))| limit.report(peaks, changed))
            .collect();
        reports.sort_by(|a, b| a.location.cmp(&b.location));
        reports
    }
}

impl Tallied<'_> {
    fn report(self, mut peaks: Vec<u64>, mut changed: Vec<Changed>) -> LimitReport {
        peaks.sort_unstable();
        let percentile = |part: usize| peaks[(peaks.len() * part).div_ceil(100) - 1];
        let change = |calls: fn(&Changed) -> u64| Change {
            calls: changed.iter().map(calls).sum(),
            callers: changed.iter().filter(|caller| calls(caller) > 0).count() as u64,
        };
        let (newly_denied, newly_allowed) = (
            change(|caller| caller.newly_denied),
            change(|caller| caller.newly_allowed),
        );
        changed.sort_by(|a, b| {
            (b.newly_denied, b.newly_allowed, &a.descriptor).cmp(&(
                a.newly_denied,
                a.newly_allowed,
                &b.descriptor,
            ))
        });
        changed.truncate(NAMED_CALLERS);
        LimitReport {
            domain: self.rule.domain.to_string(),
            name: self.name.into(),
            location: self.rule.location.clone(),
            limit: self.limit.to_string(),
            mode: self.role.name(),
            calls: self.calls,
            callers: peaks.len(),
            newly_denied,
            newly_allowed,
            peak_use: Spread {
                p50: percentile(50),
                p90: percentile(90),
                p99: percentile(99),
                max: percentile(100),
            },
            least_amount: (!matches!(self.limit.algorithm, Algorithm::LeakyBucket { .. }))
                .then_some(self.peak),
            changed_callers: changed,
        }
    }
}
