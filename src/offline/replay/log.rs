//! Reads audit logs into events, in the order in which they were decided.

use std::borrow::Cow;
use std::io::{self, BufRead};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use serde::Deserialize;

use crate::model::{Descriptor, Entry, Few, Hits, Millis, Outcome, StreamEnd, Window};
use crate::rules::Form;
use crate::telemetry::trail;

/// Threads write their lines a little out of order. One that is later than this is taken as it comes.
const DISORDER: Millis = 2000;
/// The events that may wait for earlier ones.
const MAX_WAITING: usize = 1 << 16;
const BATCH: usize = 1 << 12;
/// Above any line that Weir writes for a call that Envoy makes.
const LONGEST_LINE: u64 = 16 << 20;

/// Boxed, since events are sorted and handed on several times.
pub type Batch = Vec<Box<Event>>;

pub struct Event {
    pub at: Millis,
    pub kind: Kind,
}

impl Event {
    /// Of one millisecond's calls, those that were denied came after those that filled the counter.
    pub fn order(&self) -> (Millis, bool) {
        (
            self.at,
            matches!(&self.kind, Kind::Call(call) if call.was_denied),
        )
    }
}

pub enum Kind {
    Call(Call),
    End { lease: u64, end: StreamEnd },
    Reset(Call),
}

#[derive(Default)]
pub struct Call {
    pub domain: Bytes,
    pub descriptors: Vec<Descriptor>,
    /// One for each descriptor.
    pub lines: Vec<Logged>,
    pub rules_version: Arc<str>,
    pub secret: Arc<str>,
    pub was_denied: bool,
    pub is_marked: bool,
    pub as_ratelimit: bool,
    pub budget: Option<Millis>,
    pub lease: Option<u64>,
}

pub struct Logged {
    /// Only where it denied the call.
    pub denying_rule: Option<Box<str>>,
    pub was_without_store: bool,
    pub entries: Few<Clue>,
    pub counters: Few<trail::Counter>,
    pub commands: Vec<trail::Command>,
}

/// What the log has of an entry, beside its key and value.
pub struct Clue {
    pub is_hidden: bool,
    pub is_shared: bool,
    pub form: Form,
    pub pattern: Option<Box<str>>,
}

#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct LineCounts {
    pub read: u64,
    /// Not JSON, cut short, or part of a call whose other lines are missing.
    pub unreadable: u64,
    /// Decisions that were logged without `--audit all`.
    pub without_calls: u64,
}

#[derive(Deserialize)]
struct Line<'a> {
    event: &'a str,
    #[serde(borrow, default)]
    domain: Cow<'a, str>,
    #[serde(borrow, default)]
    rule: Cow<'a, str>,
    #[serde(default)]
    outcome: &'a str,
    #[serde(default)]
    rules_version: &'a str,
    call: Option<trail::Call<'a>>,
    #[serde(default)]
    entries: Few<trail::Entry<'a>>,
    #[serde(default)]
    counters: Few<trail::Counter>,
    #[serde(default)]
    commands: Vec<trail::Command>,
    #[serde(default)]
    cost: Hits,
    own_limit: Option<trail::OwnLimit>,
    at: Option<Millis>,
    returned: Option<trail::Returned>,
}

/// Yields batches of events.
pub struct Log<R> {
    input: R,
    pub counts: LineCounts,
    pub bytes: u64,
    line: Vec<u8>,
    /// Calls that still lack lines, as after `sort`.
    partial: HashMap<u64, Call>,
    /// Each with its place in the order.
    waiting: Vec<((Millis, u64, bool), Box<Event>)>,
    changes: u64,
    texts: HashMap<Box<str>, Arc<str>>,
}

impl<R: BufRead> Log<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            counts: LineCounts::default(),
            bytes: 0,
            line: Vec::new(),
            partial: HashMap::default(),
            waiting: Vec::new(),
            changes: 0,
            texts: HashMap::default(),
        }
    }

    /// `None` at the end.
    pub fn next_batch(&mut self) -> io::Result<Option<Batch>> {
        let (mut is_at_end, enough) = (false, self.waiting.len() + BATCH);
        let mut line = std::mem::take(&mut self.line);
        while !is_at_end && self.waiting.len() < enough {
            line.clear();
            let length =
                io::Read::take(&mut self.input, LONGEST_LINE).read_until(b'\n', &mut line)?;
            self.bytes += length as u64;
            is_at_end = length == 0;
            self.take(&line);
        }
        self.line = line;
        if is_at_end {
            let left_over = self
                .partial
                .drain()
                .map(|(_, call)| call.lines.len() as u64);
            self.counts.unreadable += left_over.sum::<u64>();
        }
        let Some(newest) = self.waiting.last().map(|(_, event)| event.at) else {
            return Ok(None);
        };
        self.waiting.sort_by_key(|(place, _)| *place);
        let settled = self
            .waiting
            .partition_point(|(_, event)| is_at_end || event.at + DISORDER < newest);
        let settled = settled.max(self.waiting.len().saturating_sub(MAX_WAITING));
        Ok(Some(
            self.waiting
                .drain(..settled)
                .map(|(_, event)| event)
                .collect(),
        ))
    }

    fn take(&mut self, text: &[u8]) {
        // Copying and truncating can leave zeros at the start, and an editor a byte order mark.
        let Some(start) = text
            .iter()
            .position(|byte| !b"\0\r\n \xEF\xBB\xBF".contains(byte))
        else {
            return;
        };
        self.counts.read += 1;
        let parsed = str::from_utf8(&text[start..])
            .ok()
            .and_then(|text| serde_json::from_str::<Line>(text).ok());
        let Some(line) = parsed else {
            self.counts.unreadable += 1;
            return;
        };
        match (line.event, &line.call, line.at, &line.returned) {
            ("decision", Some(call), ..) => {
                let partial = (!self.partial.is_empty())
                    .then(|| self.partial.remove(&call.id))
                    .flatten();
                let mut whole = partial.unwrap_or_else(|| self.start_call(&line, call));
                whole.add(&line);
                if whole.lines.len() < call.lines {
                    self.partial.insert(call.id, whole);
                } else {
                    self.push(call.at, Kind::Call(whole));
                }
            }
            ("decision", None, ..) => {
                self.counts.without_calls += u64::from(!line.outcome.is_empty())
            }
            ("reset", _, Some(at), _) => {
                let mut reset = self.start_call(&line, &trail::Call::default());
                reset.add(&line);
                self.push(at, Kind::Reset(reset));
            }
            (_, _, _, Some(returned)) => self.push(
                returned.at,
                Kind::End {
                    lease: returned.lease,
                    end: returned.end(),
                },
            ),
            _ => {}
        }
    }

    /// No call moves past the end of a stream, or a reset, in its millisecond.
    fn push(&mut self, at: Millis, kind: Kind) {
        self.changes += u64::from(!matches!(kind, Kind::Call(_)));
        let event = Box::new(Event { at, kind });
        self.waiting
            .push(((at, self.changes, event.order().1), event));
    }

    fn start_call(&mut self, line: &Line, call: &trail::Call) -> Call {
        let mut shared = |text: &str| match self.texts.get(text) {
            Some(known) => known.clone(),
            None => self
                .texts
                .entry(text.into())
                .or_insert_with(|| text.into())
                .clone(),
        };
        Call {
            domain: Bytes::copy_from_slice(line.domain.as_bytes()),
            descriptors: Vec::with_capacity(call.lines.min(16)),
            lines: Vec::with_capacity(call.lines.min(16)),
            rules_version: shared(line.rules_version),
            secret: shared(&call.secret),
            was_denied: call.denied,
            is_marked: call.marked,
            as_ratelimit: call.as_ratelimit,
            budget: call.budget_ms,
            lease: call.lease,
        }
    }
}

impl Call {
    fn add(&mut self, line: &Line) {
        let entries = line.entries.iter().map(|entry| Entry {
            key: Bytes::copy_from_slice(entry.key.as_bytes()),
            value: Bytes::copy_from_slice(entry.value.as_bytes()),
        });
        let own_limit = |(amount, millis, months): trail::OwnLimit| {
            Some((amount, Window::from_parts(millis, months)?))
        };
        self.descriptors.push(Descriptor {
            entries: entries.collect(),
            hits: line.cost,
            limit: line.own_limit.and_then(own_limit),
        });
        let clues = line.entries.iter().map(|entry| Clue {
            is_hidden: entry.hidden,
            is_shared: entry.shared,
            form: entry.form,
            pattern: entry.pattern.as_deref().map(Box::from),
        });
        let outcome = Outcome::named(line.outcome);
        self.lines.push(Logged {
            denying_rule: outcome
                .is_some_and(Outcome::denies)
                .then(|| (*line.rule).into()),
            was_without_store: outcome.is_some_and(Outcome::is_without_store),
            entries: clues.collect(),
            counters: line.counters.clone(),
            commands: line.commands.clone(),
        });
    }
}
