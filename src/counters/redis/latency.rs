//! How soon one connection answers, judged by its latest trips.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const SAMPLES: usize = 32;
/// The slowest few trips are taken for accidents, so that one slow reply changes nothing.
const IGNORED: usize = 3;
/// A shorter gap may be this process's own, such as a turn off the CPU.
const SHORTEST_SILENCE: Duration = Duration::from_millis(50);

/// What a caller can expect of a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// An answer before the deadline.
    Prompt,
    /// Answers are coming, but too late for this caller.
    Slow,
    /// An answer is overdue by longer than this caller can wait.
    Silent,
    /// The breaker is open.
    Down,
}

impl Outlook {
    pub fn is_answering(self) -> bool {
        matches!(self, Self::Prompt | Self::Slow)
    }
}

#[derive(Default)]
pub(super) struct Latency {
    /// Newest first.
    trips: VecDeque<Duration>,
    /// A trip seldom takes longer.
    usual: Duration,
    quickest: Duration,
    /// What each check adds to a trip.
    per_check: Duration,
    /// When each unanswered batch left, and its size in checks. Oldest first.
    in_flight: VecDeque<(Instant, usize)>,
    checks_in_flight: usize,
    last_reply: Option<Instant>,
}

impl Latency {
    pub fn batch_left(&mut self, checks: usize, now: Instant) {
        self.in_flight.push_back((now, checks));
        self.checks_in_flight += checks;
    }

    pub fn batch_returned(&mut self, full_size: usize, now: Instant) {
        let Some((left, checks)) = self.in_flight.pop_front() else {
            return;
        };
        self.checks_in_flight -= checks;
        // Only a batch that waited behind another shows the server's pace apart from its distance.
        if let Some(previous) = self.last_reply.replace(now)
            && checks >= full_size
            && left < previous
        {
            self.per_check = (self.per_check * 7 + (now - previous) / checks as u32) / 8;
        }
        self.trips.truncate(SAMPLES - 1);
        self.trips.push_front(now - left);

        let mut slowest = [Duration::ZERO; IGNORED + 1];
        self.quickest = Duration::MAX;
        for &trip in &self.trips {
            self.quickest = self.quickest.min(trip);
            if trip > slowest[0] {
                slowest[0] = trip;
                slowest.sort_unstable();
            }
        }
        self.usual = slowest[0];
    }

    pub fn quickest(&self) -> Duration {
        self.quickest
    }

    /// The latest trip was far from the usual, so more are needed to tell which is right.
    pub fn is_changing(&self) -> bool {
        let Some(&latest) = self.trips.front() else {
            return false;
        };
        let (less, more) = (latest.min(self.usual), latest.max(self.usual));
        more > 2 * less + Duration::from_millis(4)
    }

    /// `waiting` is the checks that have yet to leave.
    pub fn outlook(&self, waiting: usize, now: Instant, deadline: Instant) -> Outlook {
        let time_left = deadline.saturating_duration_since(now);
        if let Some(&(left, _)) = self.in_flight.front() {
            let silence = now.saturating_duration_since(left.max(self.last_reply.unwrap_or(left)));
            if silence > SHORTEST_SILENCE.max(time_left).max(2 * self.usual) {
                return Outlook::Silent;
            }
        }
        let backlog = self.per_check * (waiting + self.checks_in_flight) as u32;
        if self.usual.max(self.quickest + backlog) < time_left {
            Outlook::Prompt
        } else {
            Outlook::Slow
        }
    }
}
