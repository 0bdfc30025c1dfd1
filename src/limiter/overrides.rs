//! For operators: override a limit, block a caller, and lift either.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::order::{Order, invalid, parse_entries};
use super::refused::fingerprint;
use super::{Limiter, Refused};
use crate::model::Millis;
use crate::overrides::{Change, Condition, Override, OverrideSummary, show};
use crate::rules::{Domain, refuse_networks, safe_name};

/// One override that was set or lifted, and how things stood before and stand now.
#[derive(Debug, Serialize, Deserialize)]
pub struct Changed {
    #[serde(flatten)]
    pub subject: OverrideSummary,
    pub before: String,
    pub after: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl Limiter {
    pub async fn set_override(&self, order: &Order) -> Result<Changed, Refused> {
        if order.limit.is_none() || order.change()? == Change::default() {
            return invalid(
                "an override needs a `limit`, and an `amount`, `burst`, `weight`, `time_zone` or `reset_day` for it",
            );
        }
        self.impose(order).await
    }

    pub async fn block(&self, order: &Order) -> Result<Changed, Refused> {
        if order.limit.is_some() || order.change()? != Change::default() {
            return invalid(
                "a block changes no limit, so it takes only `for`, `until` and `reason`",
            );
        }
        self.impose(order).await
    }

    async fn impose(&self, order: &Order) -> Result<Changed, Refused> {
        let active = self.rules.active();
        let domain = order.domain_in(&active.rules)?;
        self.counters
            .refresh_overrides()
            .await
            .map_err(Refused::by_redis)?;
        let subject = Override {
            domain: domain.name.clone(),
            limit: order.limit.as_deref().map(safe_name),
            change: order.change()?,
            until: Some(order.end(self.counters.shared_time())?),
            reason: order.reason()?.map(Box::from),
            location: None,
            conditions: self.conditions(domain, &order.descriptor).await?,
        };
        domain.vet(&subject).or_else(invalid)?;
        let before = self.standing(domain, &subject);
        if !self
            .counters
            .set_override(subject.clone())
            .await
            .map_err(Refused::by_redis)?
        {
            return invalid(
                "there is no room for more overrides. One that was lifted keeps its room until it would have ended",
            );
        }
        Ok(self.record_change(domain, &subject, false, order.reason()?, before))
    }

    /// Those from commands that have exactly these entries.
    pub async fn lift(&self, order: &Order) -> Result<Vec<Changed>, Refused> {
        let (active, reason) = (self.rules.active(), order.reason()?);
        let domain = order.domain_in(&active.rules)?;
        self.counters
            .refresh_overrides()
            .await
            .map_err(Refused::by_redis)?;
        let conditions = self.conditions(domain, &order.descriptor).await?;
        let hashes: Vec<_> = conditions.iter().map(|condition| condition.hash).collect();
        let name = order.limit.as_deref().map(safe_name);
        let mut subjects = self
            .counters
            .overrides()
            .find_hashed(&domain.name, &hashes, || self.counters.shared_time());
        subjects.retain(|each| {
            each.conditions.len() == hashes.len()
                && (name.is_none() && !order.block || each.limit == name)
        });
        if subjects.is_empty() {
            return Err(Refused::NotFound(
                self.why_nothing_to_lift(domain, &conditions),
            ));
        }
        let before: Vec<_> = subjects
            .iter()
            .map(|each| self.standing(domain, each))
            .collect();
        self.counters
            .lift_overrides(&subjects)
            .await
            .map_err(Refused::by_redis)?;
        let record =
            |(each, before): (&Arc<_>, _)| self.record_change(domain, each, true, reason, before);
        Ok(subjects.iter().zip(before).map(record).collect())
    }

    fn why_nothing_to_lift(&self, domain: &Domain, conditions: &[Condition]) -> String {
        let is_near = |each: &Arc<Override>| {
            let shares_entry = |own: &Condition| {
                conditions
                    .iter()
                    .any(|condition| condition.hash == own.hash)
            };
            each.domain == domain.name && each.conditions.iter().any(shares_entry)
        };
        let hint = self
            .overrides_in_force()
            .into_iter()
            .find(is_near)
            .map(|near| match &near.location {
                Some(location) => {
                    format!(": the one at {location} ends only with an edit of that file")
                }
                None => format!(
                    ": there is one for {}, {}",
                    show(&near.conditions),
                    near.limit.as_deref().unwrap_or("a block")
                ),
            });
        format!(
            "no command has set such an override or block{}",
            hint.unwrap_or_default()
        )
    }

    /// For this replica's domains, in no order.
    pub(super) fn overrides_in_force(&self) -> Vec<Arc<Override>> {
        let (rules, now) = (&self.rules.active().rules, self.counters.shared_time());
        let mut all = self.counters.overrides().all();
        all.append(&mut rules.overrides());
        all.retain(|each| each.is_in_force(now) && rules.domain(each.domain.as_bytes()).is_some());
        all
    }

    /// In an outage, those that are known stand. A replica that knows none may never have heard.
    pub async fn all_overrides(&self) -> Result<Vec<Arc<Override>>, Refused> {
        let refreshed = self.counters.refresh_overrides().await;
        let mut all = self.overrides_in_force();
        if all.is_empty() {
            refreshed.map_err(Refused::by_redis)?;
        }
        all.sort_by_cached_key(listing_order);
        Ok(all)
    }

    /// How many are in force, and the first `most`.
    pub fn overrides(&self, most: usize) -> (usize, Vec<OverrideSummary>) {
        let mut all = self.overrides_in_force();
        let count = all.len();
        if count > most {
            all.select_nth_unstable_by_key(most, listing_order);
            all.truncate(most);
        }
        all.sort_by_key(listing_order);
        (count, all.iter().map(|each| each.summary()).collect())
    }

    async fn conditions(&self, domain: &Domain, text: &str) -> Result<Box<[Condition]>, Refused> {
        let mut conditions = Vec::<Condition>::new();
        let entries = parse_entries(text)?;
        refuse_networks(&entries).or_else(invalid)?;
        for entry in &entries {
            let condition = match fingerprint(&entry.value) {
                None => domain.condition(entry, |value| format!("#{}", self.counters.secret().load().fingerprint(value))),
                Some(shown) => self.resolve(entry).await.ok_or_else(|| {
                    Refused::NotFound(format!("no replica knows the fingerprint {shown} for that key: give the value itself"))
                })?,
            };
            if conditions.iter().all(|known| known.hash != condition.hash) {
                conditions.push(condition);
            }
        }
        Ok(conditions.into())
    }

    fn standing(&self, domain: &Domain, subject: &Override) -> String {
        self.with_commands(|commands| domain.standing_of(subject, commands))
    }

    fn record_change(
        &self,
        domain: &Domain,
        subject: &Override,
        is_lifted: bool,
        reason: Option<&str>,
        before: String,
    ) -> Changed {
        let changed = Changed {
            subject: subject.summary(),
            before,
            after: self.standing(domain, subject),
            warning: if is_lifted {
                None
            } else {
                domain.unknown_key(subject)
            },
        };
        let Changed {
            subject:
                OverrideSummary {
                    domain,
                    descriptor,
                    limit,
                    ..
                },
            before,
            after,
            ..
        } = &changed;
        tracing::info!(
            domain,
            descriptor,
            limit,
            before,
            after,
            reason,
            "override changed"
        );
        if let Some(audit) = &self.observer.audit {
            audit.write_override(subject, is_lifted, reason, [before, after]);
        }
        changed
    }
}

/// Blocks first, and then by when they end.
fn listing_order(each: &Arc<Override>) -> (bool, Millis, u64) {
    let end = each.until.unwrap_or(Millis::MAX);
    (!each.is_block(), end, each.conditions[0].hash.short())
}
