//! The `overrides` of rule files, and what any override must have to fit a domain's limits.

use std::num::NonZeroU32;
use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexSet;
use ipnet::IpNet;

use super::explain::suggest;
use super::limits::{calendar, count, safe_name};
use super::named_limits::{NamedLimit, NamedLimits};
use super::{Commands, Domain, Location, Problem, SUBSCRIBER_PREFIX, format};
use crate::model::{Descriptor, Entry, Few, Millis, parse_time, printable};
use crate::overrides::{
    Applying, Change, Condition, EntryHash, MAX_ENTRIES, Override, Table, time_in_words,
};
use crate::yaml::Report;

/// As a document has it. Its values wait for the domain's forms.
#[derive(Debug)]
pub(super) struct WrittenOverride {
    pub line: u32,
    entries: Vec<Entry>,
    limit: Option<Arc<str>>,
    change: Change,
    until: Option<Millis>,
    reason: Option<Box<str>>,
}

impl WrittenOverride {
    pub fn check(written: &format::Override, line: u32, report: &Report) -> Option<Self> {
        report.need(&written.entries, "override", "match");
        let descriptors = report.parse_each(&written.entries, str::parse::<Descriptor>);
        let calendar = calendar(&written.time_zone, &written.reset_day, report);
        let change = Change {
            amount: written
                .requests_per_unit
                .value
                .or(written.max_in_flight.value),
            burst: count(&written.burst),
            weight: count(&written.weight).and_then(NonZeroU32::new),
            time_zone: calendar.time_zone,
            reset_day: calendar.reset_day,
        };
        let parse = |text| {
            parse_time(text)
                .map_err(|message| report.refuse(written.until.line, message))
                .ok()
        };
        let until = written.until.value.and_then(parse);
        let is_change = change != Change::default() || written.time_zone.is_given();
        let mistake = match (written.block.is_true(), written.limit.is_given(), is_change) {
            _ if written.requests_per_unit.is_given() && written.max_in_flight.is_given() => {
                "use `requests_per_unit` or `max_in_flight`, not both"
            }
            // Were it read as absent, a boost would last for ever.
            _ if written.until.is_blank() => "`until` is blank",
            (true, false, false) | (false, true, true) => "",
            (true, ..) => {
                "a block changes no limit, so it takes only `match`, `until` and `reason`"
            }
            (false, false, _) => "this override is missing `limit` (or `block: true`)",
            (false, true, false) => "this override changes nothing: give it `requests_per_unit`",
        };
        if !mistake.is_empty() {
            return report.none(line, mistake);
        }
        let entries: Vec<_> = descriptors
            .into_iter()
            .flat_map(|descriptor| descriptor.entries)
            .collect();
        if let Err(mistake) = refuse_networks(&entries) {
            return report.none(line, mistake);
        }
        Some(Self {
            line,
            entries,
            limit: written.limit.value.map(safe_name),
            change,
            until,
            reason: written.reason.value.map(Box::from),
        })
    }
}

/// Values are compared whole, so it would match no address. A subscriber's /64 is one caller's value.
pub fn refuse_networks(entries: &[Entry]) -> Result<(), &'static str> {
    let network = |entry: &Entry| str::from_utf8(&entry.value).ok()?.parse::<IpNet>().ok();
    let mut networks = entries.iter().filter_map(network);
    if networks.any(|network| network.prefix_len() != SUBSCRIBER_PREFIX) {
        return Err("this takes one address. For a network, write a rule with `cidr`");
    }
    Ok(())
}

impl Domain {
    /// `entries` are in their normal forms.
    pub fn overrides_of(&self, entries: &[Entry], commands: Commands) -> Option<Box<Applying>> {
        self.applying(commands, |table| {
            table.find(&self.name, entries, commands.now)
        })
    }

    fn applying(
        &self,
        commands: Commands,
        find: impl Fn(&Table) -> Few<Arc<Override>>,
    ) -> Option<Box<Applying>> {
        let from_files = self.overrides.as_ref().map(&find).unwrap_or_default();
        let from_commands = commands.table.map(&find).unwrap_or_default();
        (!from_files.is_empty() || !from_commands.is_empty()).then(|| {
            Box::new(Applying {
                from_files,
                from_commands,
                now: (commands.now)(),
            })
        })
    }

    /// In words, how things stand with the entries and the limit that an override is about.
    pub fn standing_of(&self, subject: &Override, commands: Commands) -> String {
        let hashes: Vec<_> = subject
            .conditions
            .iter()
            .map(|condition| condition.hash)
            .collect();
        let find = |table: &Table| table.find_hashed(&self.name, &hashes, commands.now);
        let applying = self.applying(commands, find).unwrap_or_default();
        let Some(name) = &subject.limit else {
            return match applying.block().map(|block| block.until) {
                None => "not blocked".into(),
                Some(None) => "blocked".into(),
                Some(Some(until)) => format!("blocked until {}", time_in_words(until)),
            };
        };
        let limits = self
            .named_limits()
            .reached_by(name, &subject.conditions)
            .unwrap_or_default();
        let words: IndexSet<_> = limits
            .into_iter()
            .map(|named| match named.weight {
                Some(weight) => format!("weight {}", applying.weight(name).unwrap_or(weight)),
                None => applying.change(name, named.limit).to_string(),
            })
            .collect();
        Vec::from_iter(words).join("; ")
    }

    pub fn condition(
        &self,
        Entry { key, value }: &Entry,
        show: impl Fn(&[u8]) -> String,
    ) -> Condition {
        let value = self.forms.of(key).apply(value);
        Condition {
            key: String::from_utf8_lossy(key).into(),
            hash: EntryHash::new(key, &value),
            shown: show(&value).into(),
        }
    }

    /// A block holds even for a key that no rule has, but that is more often a slip.
    pub fn unknown_key(&self, each: &Override) -> Option<String> {
        if !each.is_block() {
            return None;
        }
        let mut keys = IndexSet::new();
        self.root.walk(&mut |_, node| _ = keys.insert(&*node.key));
        let Condition { key, .. } = each
            .conditions
            .iter()
            .find(|condition| !keys.contains(&*condition.key))?;
        Some(format!(
            "no rule has the key {key:?}, so Envoy may never send it: {}",
            suggest(key, Vec::from_iter(keys))
        ))
    }

    /// Refuses one that could do nothing.
    pub fn vet(&self, each: &Override) -> Result<(), String> {
        if !(1..=MAX_ENTRIES).contains(&each.conditions.len()) {
            return Err(format!("an override has from 1 to {MAX_ENTRIES} entries"));
        }
        let Some(name) = &each.limit else {
            return Ok(());
        };
        let is_only_weight = Change {
            weight: None,
            ..each.change
        } == Change::default();
        for NamedLimit { limit, weight, .. } in
            self.named_limits().reached_by(name, &each.conditions)?
        {
            match (weight, each.change.misfit(*limit)) {
                (Some(_), _) if !is_only_weight => {
                    return Err(format!(
                        "{name:?} is a share of a pool, so only its `weight` can change"
                    ));
                }
                (None, Some(misfit)) => return Err(format!("{name:?} is {limit}: {misfit}")),
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn named_limits(&self) -> &NamedLimits {
        self.named.get_or_init(|| NamedLimits::new(&self.root))
    }

    /// `None` if there are none.
    pub(super) fn compile_overrides<'a>(
        &self,
        written: impl Iterator<Item = (Location, &'a WrittenOverride)>,
        problems: &mut Vec<Problem>,
    ) -> Option<Table> {
        let (mut all, mut locations) = (Vec::new(), HashMap::default());
        let mut unknown_names = HashMap::default();
        for (location, written) in written {
            let conditions = written
                .entries
                .iter()
                .map(|entry| self.condition(entry, printable));
            let each = Override {
                domain: self.name.clone(),
                conditions: conditions.collect(),
                limit: written.limit.clone(),
                change: written.change,
                until: written.until,
                reason: written.reason.clone(),
                location: Some(location.clone().into()),
            };
            // One may follow another, as a boost that ends does a contract.
            let earlier = locations.insert((each.id(), each.until), location.clone());
            let repeat = earlier.map(|at| format!("there is already such an override, at {at}"));
            let mistake = match &each.limit {
                // Its hint looks at every limit, and a renamed limit may have many overrides.
                Some(name) if !self.named_limits().has(name) => {
                    let explain = || self.named_limits().reached_by(name, &[]).err();
                    unknown_names
                        .entry(name.clone())
                        .or_insert_with(explain)
                        .clone()
                }
                _ => self.vet(&each).err(),
            };
            match mistake.or(repeat) {
                Some(message) => problems.push(Problem { location, message }),
                None => all.push(Arc::new(each)),
            }
        }
        let table = (!all.is_empty()).then(Table::default)?;
        table.update(&[], &all);
        Some(table)
    }
}
