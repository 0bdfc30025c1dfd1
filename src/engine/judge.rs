//! From counts to the decision.

use std::cmp::Reverse;
use std::time::Duration;

use serde_json::{Map, Value};

use super::plan::{Part, Plan};
use crate::model::{
    Charge, Check, Count, Decision, Few, Millis, Outcome, Refusal, Role, Standing, Status, Usage,
    Verdict, admits,
};
use crate::rules::Rules;

/// The breaker probes ten times a second, so the next second is as good as any.
const RETRY_WHEN_UNAVAILABLE: Millis = 1000;

/// Stands for the rule, where a block refuses a call.
pub const BLOCKED: &str = "(blocked)";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Undecided {
    /// The call is past the limits of size.
    TooLarge,
    /// There is no memory to spare for it, or it did not arrive in time.
    Overloaded,
}

impl Undecided {
    /// The name of the one that counts these.
    pub fn metric(self) -> &'static str {
        match self {
            Self::TooLarge => "weir_oversized_calls_total",
            Self::Overloaded => "weir_shed_calls_total",
        }
    }
}

/// One limit, and how it came out.
#[derive(Clone, Copy)]
struct Counted<'a> {
    index: u16,
    part: &'a Part<'a>,
    check: &'a Check,
    count: &'a Count,
}

/// The decision, and how long to hold it.
pub fn judge(plan: &Plan, counts: &[Count]) -> (Decision, Duration) {
    let roles = plan.checks.iter().map(|check| check.role);
    let admitted = !plan.is_rejected()
        && !plan.is_blocked
        && admits(roles.zip(counts.iter().map(Count::fits)));
    let limits = plan.parts.iter().zip(0..).map(|(part, index)| Counted {
        index,
        part,
        check: &plan.checks[part.check],
        count: &counts[part.check],
    });
    let limits: Few<_> = limits.collect();
    let mut decision = Decision {
        statuses: statuses(plan, &limits),
        ..Decision::default()
    };
    let counting = || limits.iter().filter(|each| each.part.role != Role::Shadow);

    let mut hold = 0;
    if admitted {
        let passed =
            || counting().filter(|each| each.count.fits() && each.check.demand().is_some());
        decision.headline = passed()
            .min_by_key(|each| each.tightness())
            .and_then(Counted::usage);
        decision.refusal = refusal(
            plan,
            limits.iter().filter(|each| each.part.role == Role::Shadow),
            true,
        )
        .0;
        hold = passed()
            .filter_map(|each| each.count.reading())
            .map(|reading| reading.wait)
            .max()
            .unwrap_or(0);
    } else {
        // Of quotas that are all over, the call needs only the first to come back.
        let quota = counting()
            .filter(|each| each.part.role == Role::Quota)
            .min_by_key(|each| (each.can_never_fit(), each.severity()));
        let enforced = counting().filter(|each| each.part.role == Role::Enforced);
        (decision.refusal, decision.headline) = refusal(plan, enforced.chain(quota), false);
    }
    for (item, status) in plan.items.iter().zip(&decision.statuses) {
        let metadata = &item.found.rule.effect.metadata;
        if !metadata.is_empty() && gives_metadata(plan, status) {
            merge(&mut decision.metadata, metadata);
        }
    }
    (decision, Duration::from_millis(hold))
}

/// The answer to a call that Weir will not decide. An error could let it through.
pub fn refuse(rules: &Rules, reason: Undecided, descriptors: usize) -> Decision {
    let (verdict, rule, retry_after) = match reason {
        Undecided::TooLarge => (Verdict::TooLarge, "(size)", None),
        Undecided::Overloaded => (
            Verdict::Unavailable,
            "(overload)",
            Some(RETRY_WHEN_UNAVAILABLE),
        ),
    };
    let refusal = Refusal {
        verdict,
        rule: rule.into(),
        rules_version: rules.version.clone(),
        retry_after,
        shadow: false,
    };
    Decision {
        statuses: vec![Outcome::Denied.into(); descriptors].into(),
        refusal: Some(refusal),
        ..Decision::default()
    }
}

fn statuses(plan: &Plan, all: &[Counted]) -> Few<Status> {
    let uncounted =
        plan.items.iter().map(
            |item| match item.reject.into_iter().chain(item.block).min() {
                Some(Role::Shadow) => Outcome::Shadow,
                Some(_) => Outcome::Denied,
                None if item.found.rule.effect.unlimited => Outcome::Unlimited,
                None if item.found.matched || item.returns_lease => Outcome::Allowed,
                None => Outcome::Unmatched,
            },
        );
    let mut statuses: Few<Status> = uncounted.map(Status::from).collect();
    for limits in all.chunk_by(|a, b| a.part.item == b.part.item) {
        let status = &mut statuses[limits[0].part.item];
        for each in limits {
            status.outcome = status.outcome.max(each.outcome());
            status.is_over |= !each.count.fits() && !each.part.is_written_as_shadow;
            status.charged = status.charged.max(each.charged());
            status.new_counters +=
                u8::from(each.count.reading().is_some_and(|reading| reading.created));
        }
        let shown = limits
            .iter()
            .min_by_key(|each| (each.part.role == Role::Shadow, each.tightness()));
        status.usage = shown.and_then(Counted::usage);
        if status.outcome >= Outcome::Shadow {
            let unfit = limits.iter().filter(|each| !each.count.fits());
            let gravest =
                unfit.max_by_key(|each| (each.part.role != Role::Shadow, each.severity()));
            status.objection = gravest.and_then(|each| Some((each.index, each.verdict()?)));
        }
    }
    if plan.is_blocked {
        for (item, status) in plan.items.iter().zip(&mut statuses) {
            // Envoy makes headers of it, which must not promise room.
            status
                .usage
                .take_if(|_| item.block.is_some() && status.objection.is_none());
            status.is_over |= item.block.is_some();
        }
    }
    statuses
}

/// The gravest objection among these limits, the blocks and the `reject` rules, with the longest
/// wait of them all.
fn refusal<'a>(
    plan: &Plan,
    limits: impl Iterator<Item = &'a Counted<'a>>,
    shadow: bool,
) -> (Option<Refusal>, Option<Usage>) {
    let refusal = |verdict, rule, retry_after| {
        Some(Refusal {
            verdict,
            rule,
            rules_version: plan.rules.version.clone(),
            retry_after,
            shadow,
        })
    };
    let holds = |role: Option<Role>| role.is_some_and(|role| shadow == (role == Role::Shadow));
    if let Some(item) = plan.items.iter().find(|item| holds(item.reject)) {
        return (
            refusal(
                Verdict::Unauthenticated,
                item.found.rule.label.clone(),
                None,
            ),
            None,
        );
    }
    let limits: Few<_> = limits.collect();
    let waits = limits.iter().map(|each| each.wait(plan));
    if plan.items.iter().any(|item| holds(item.block)) {
        let overrides = plan
            .items
            .iter()
            .filter_map(|item| item.found.overrides.as_ref());
        let blocks =
            overrides.filter_map(|overrides| Some(overrides.time_left(overrides.block()?)));
        return (
            refusal(
                Verdict::Blocked,
                BLOCKED.into(),
                longest(blocks.chain(waits)),
            ),
            None,
        );
    }
    let Some(gravest) = limits.iter().max_by_key(|each| each.severity()) else {
        return (None, None);
    };
    let Some(verdict) = gravest.verdict() else {
        return (None, None);
    };
    let slowest = limits
        .iter()
        .max_by_key(|each| (each.retry_after(), !each.count.fits()));
    let rule = gravest
        .part
        .name
        .unwrap_or(&plan.items[gravest.part.item].found.rule.label);
    (
        refusal(verdict, rule.clone(), longest(waits)),
        slowest
            .unwrap_or(gravest)
            .usage()
            .filter(|_| verdict != Verdict::Unavailable),
    )
}

/// A wait of `None` has no end.
fn longest(mut waits: impl Iterator<Item = Option<Millis>>) -> Option<Millis> {
    waits.try_fold(0, |longest, wait| Some(wait?.max(longest)))
}

fn gives_metadata(plan: &Plan, status: &Status) -> bool {
    let has_limit = status.usage.is_some() || status.outcome == Outcome::FailedOpen;
    !status.outcome.denies() && (!plan.as_ratelimit || has_limit && !status.is_over)
}

/// The first rule to set a field wins, and maps are merged.
fn merge(into: &mut Map<String, Value>, from: &Map<String, Value>) {
    for (name, value) in from {
        match (into.get_mut(name), value) {
            (Some(Value::Object(into)), Value::Object(from)) => merge(into, from),
            (Some(_), _) => {}
            (None, _) => {
                into.insert(name.clone(), value.clone());
            }
        }
    }
}

impl Counted<'_> {
    fn outcome(&self) -> Outcome {
        match (self.count, self.count.fits()) {
            (_, false) if self.part.role == Role::Shadow => Outcome::Shadow,
            (Count::Stored(_), true) => Outcome::Allowed,
            (Count::Stored(_), false) => Outcome::Denied,
            (Count::Local(_), true) => Outcome::LocalAllowed,
            (Count::Local(_), false) => Outcome::LocalDenied,
            (Count::FailedOpen, _) => Outcome::FailedOpen,
            (Count::FailedClosed, _) => Outcome::FailedClosed,
        }
    }

    fn charged(&self) -> u64 {
        if self
            .count
            .reading()
            .is_some_and(|reading| reading.charge != Charge::Nothing)
        {
            self.part.cost
        } else {
            0
        }
    }

    fn can_never_fit(&self) -> bool {
        !self.count.fits() && self.check.demand() > Some(self.check.limit.capacity())
    }

    fn verdict(&self) -> Option<Verdict> {
        match self.count.reading().map(|reading| reading.standing) {
            _ if self.count.fits() => None,
            None => Some(Verdict::Unavailable),
            Some(Standing::Blocked) => Some(Verdict::Blocked),
            // A limit of 0 is a plain "no".
            Some(_) if self.check.limit.capacity() > 0 && self.can_never_fit() => {
                Some(Verdict::TooLarge)
            }
            Some(_) if self.part.is_share() => Some(Verdict::OverShare),
            Some(_) => Some(Verdict::OverLimit),
        }
    }

    fn retry_after(&self) -> Millis {
        match self.count.reading() {
            // Decided apart from the limit that denied the call, and its charge has filled it.
            Some(reading)
                if reading.charge == Charge::Regardless
                    && reading.wait == 0
                    && self.check.demand() > Some(reading.remaining) =>
            {
                reading.reset.saturating_sub(self.check.limit.max_delay())
            }
            Some(reading) => reading.retry_after(&self.check.limit),
            None if self.count.fits() => 0,
            None => RETRY_WHEN_UNAVAILABLE,
        }
    }

    /// `None` where no wait would help. The end of an override may come before the counter has room.
    fn wait(&self, plan: &Plan) -> Option<Millis> {
        let found = &plan.items[self.part.item].found;
        let lowered_for = self.part.name.and_then(|name| found.lowered_for(name));
        let by_counter = (!self.can_never_fit()).then(|| self.retry_after());
        by_counter.into_iter().chain(lowered_for).min()
    }

    fn severity(&self) -> (Option<Verdict>, Millis) {
        (self.verdict(), self.retry_after())
    }

    /// Least for the limit that is most in the client's way.
    fn tightness(&self) -> (Reverse<Millis>, u64, Reverse<Millis>) {
        let (remaining, reset) = self
            .count
            .reading()
            .map_or((u64::MAX, 0), |reading| (reading.remaining, reading.reset));
        (Reverse(self.retry_after()), remaining, Reverse(reset))
    }

    fn usage(&self) -> Option<Usage> {
        let reading = self.count.reading()?;
        let reset = match self.retry_after() {
            0 => reading.reset.saturating_sub(if reading.remaining == 0 {
                self.check.limit.max_delay()
            } else {
                0
            }),
            wait => wait,
        };
        Some(Usage {
            limit: if self.part.is_share() {
                self.check.limit
            } else {
                self.part.limit
            },
            name: self.part.name.cloned(),
            remaining: reading.remaining,
            reset,
        })
    }
}
