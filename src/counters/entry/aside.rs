//! What few keys need. A concurrency limit has no recent readings, so one pointer does for both.

use super::recent::RecentReading;
use super::slots::SlotHistory;

#[derive(Default)]
pub(super) struct Aside(Option<Box<Kind>>);

enum Kind {
    /// For a key in a denied call.
    Recent(RecentReading),
    /// For a concurrency limit.
    Slots(SlotHistory),
}

impl Aside {
    pub fn recent(&self) -> Option<&RecentReading> {
        match self.0.as_deref()? {
            Kind::Recent(recent) => Some(recent),
            Kind::Slots(_) => None,
        }
    }

    pub fn set_recent(&mut self, recent: RecentReading) {
        self.set(Kind::Recent(recent));
    }

    pub fn forget_recent(&mut self) {
        self.0.take_if(|kind| matches!(**kind, Kind::Recent(_)));
    }

    pub fn slots(&self) -> Option<SlotHistory> {
        match self.0.as_deref()? {
            Kind::Slots(history) => Some(*history),
            Kind::Recent(_) => None,
        }
    }

    pub fn set_slots(&mut self, history: SlotHistory) {
        self.set(Kind::Slots(history));
    }

    fn set(&mut self, kind: Kind) {
        match &mut self.0 {
            Some(known) => **known = kind,
            None => self.0 = Some(Box::new(kind)),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |_| size_of::<Kind>())
    }
}
