//! The audit log: one JSON object on each line, written by a thread of its own.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;

use super::Label;
use super::decided::{Decided, Observed};
use super::lines::LineQueue;
use super::trail::{self, Returned, Trail};
use crate::model::{Count, Millis, Outcome, Role, StreamEnd, Verdict};
use crate::overrides::Override;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// Lines that may wait for a slow disk or reader. Past it they are dropped, and counted.
const QUEUE: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum AuditScope {
    /// Descriptors that were denied, or would be but for shadow mode
    Denials,
    /// Every descriptor, with what `weir replay` needs
    All,
}

pub struct Audit {
    scope: AuditScope,
    lines: LineQueue,
    /// The store's time of the latest call. What has no such time must not sort before it.
    latest: AtomicU64,
}

#[derive(Serialize)]
struct Line<'a, T> {
    time: String,
    event: &'a str,
    #[serde(flatten)]
    fields: T,
}

#[derive(Serialize)]
struct DecisionFields<'a> {
    #[serde(flatten)]
    label: Label,
    verdict: &'a str,
    outcome: &'a str,
    mode: &'a str,
    /// Which one refused the descriptor.
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    consistency: Option<&'a str>,
    rules_version: &'a str,
    request_id: Option<&'a str>,
    #[serde(flatten)]
    trail: Option<Trail<'a>>,
}

impl Audit {
    /// `-` is standard output.
    pub fn open(path: &Path, scope: AuditScope) -> io::Result<Self> {
        if path == "-" {
            return Ok(Self::to(io::stdout(), scope));
        }
        Ok(Self::to(
            File::options()
                .create(true)
                .append(true)
                .mode(0o640)
                .open(path)?,
            scope,
        ))
    }

    fn to(output: impl Write + Send + 'static, scope: AuditScope) -> Self {
        let lines = LineQueue::start("audit log", output, QUEUE, "weir_audit_dropped_total");
        Self {
            scope,
            lines,
            latest: 0.into(),
        }
    }

    /// Never blocks.
    pub fn write(&self, event: &str, fields: impl Serialize) {
        let mut line = Vec::new();
        append(&mut line, event, fields);
        self.lines.push(line);
    }

    /// Its lines stay together, and are kept or dropped together.
    pub(super) fn write_call(&self, decided: &Decided, is_all_shadow: bool) {
        let Decided {
            request,
            plan,
            counts,
            decision,
            ..
        } = *decided;
        let is_wanted =
            |observed: &Observed| self.scope == AuditScope::All || observed.is_refused();
        let mut wanted = decided.descriptors().filter(is_wanted).peekable();
        if wanted.peek().is_none() {
            return;
        }
        let secret = decided.secret.load();
        let call = (self.scope == AuditScope::All).then(|| {
            // A denial took place when its own limit says.
            let stored = counts
                .iter()
                .filter_map(Count::reading)
                .map(|reading| (!reading.fits(), reading.at))
                .max()
                .map(|(_, at)| at);
            self.latest.fetch_max(stored.unwrap_or(0), Relaxed);
            let at = stored.unwrap_or_else(|| self.not_before_latest(decided.clock.now()));
            trail::Call::new(request, plan, decision, at, &secret)
        });
        let (domain, mut lines) = (plan.rules.domain(&request.domain), Vec::new());
        for observed in wanted {
            let Observed {
                descriptor,
                found,
                index,
                ..
            } = observed;
            let trail = call.as_ref().map(|call| {
                let entries = trail::entries(domain, found, descriptor, &secret);
                Trail::new(call, descriptor, entries, plan, counts, index)
            });
            append(
                &mut lines,
                "decision",
                decision_fields(decided, &observed, is_all_shadow, trail),
            );
        }
        self.lines.push(lines);
    }

    /// `before` and `after` say how things stand with what the override is about.
    pub fn write_override(
        &self,
        subject: &Override,
        is_lifted: bool,
        reason: Option<&str>,
        [before, after]: [&str; 2],
    ) {
        let event = match (is_lifted, subject.is_block()) {
            (true, _) => "lift",
            (_, true) => "block",
            _ => "override",
        };
        let mut fields = serde_json::json!(subject.summary());
        (fields["reason"], fields["before"], fields["after"]) =
            (reason.into(), before.into(), after.into());
        self.write(event, fields);
    }

    pub fn write_return(&self, lease: u64, StreamEnd { cost, status }: StreamEnd, at: Millis) {
        if self.scope == AuditScope::All {
            let returned = Returned {
                lease,
                at,
                cost,
                status,
            };
            self.write("lease_returned", serde_json::json!({"returned": returned}));
        }
    }

    pub fn not_before_latest(&self, now: Millis) -> Millis {
        now.max(self.latest.load(Relaxed))
    }

    pub async fn flush(&self) {
        let lines = self.lines.clone();
        let _ = tokio::task::spawn_blocking(move || lines.flush(FLUSH_TIMEOUT)).await;
    }
}

fn append(lines: &mut Vec<u8>, event: &str, fields: impl Serialize) {
    let time = format!("{:.3}", jiff::Timestamp::now());
    let _ = serde_json::to_writer(
        &mut *lines,
        &Line {
            time,
            event,
            fields,
        },
    );
    lines.push(b'\n');
}

fn decision_fields<'a>(
    decided: &Decided<'a, '_>,
    observed: &Observed,
    is_all_shadow: bool,
    trail: Option<Trail<'a>>,
) -> DecisionFields<'a> {
    let (outcome, limits) = (observed.status.outcome, &observed.found.rule.effect.limits);
    let only_shadows = !limits.is_empty() && limits.iter().all(|limit| limit.role == Role::Shadow);
    let is_shadow = is_all_shadow || only_shadows || outcome == Outcome::Shadow;
    let objection = decided.objection(observed.index);
    let limit = objection
        .and_then(|objection| objection.part)
        .map(|part| part.limit);
    DecisionFields {
        limit: objection.map(|objection| objection.in_words()),
        consistency: limit.map(|limit| if limit.eventual { "eventual" } else { "strict" }),
        label: observed.label(decided.request),
        verdict: if observed.is_refused() {
            objection
                .map_or(Verdict::OverLimit, |objection| objection.verdict)
                .name()
        } else {
            "allowed"
        },
        outcome: outcome.name(),
        mode: if is_shadow {
            Role::Shadow
        } else {
            Role::Enforced
        }
        .name(),
        rules_version: &decided.plan.rules.version,
        request_id: decided.request.id(),
        trail,
    }
}
