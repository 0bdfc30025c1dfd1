//! Costs, and what Envoy sends when a stream ends.

use super::CallSite;
use super::message::Message;
use super::template::{Action, Input, Template};
use crate::finding::{Finding, Id};
use crate::model::{Request, SettlementTerms};

pub fn check(site: &CallSite) -> Vec<Finding> {
    let mut findings = costs(site);
    let limits = || {
        site.sent
            .iter()
            .flat_map(|sent| sent.rules.iter())
            .flat_map(|rule| &rule.effect.limits)
    };
    if !limits().any(|limit| limit.needs_lease()) {
        return findings;
    }
    let Some(returning) = site.call.templates().find(Template::returns_lease) else {
        let message = "a limit with `concurrency`, `reserve`, `refund_on` or `reset_on` applies, but no stream-done descriptor here returns its `lease`";
        findings.push(Id::LeaseNotReturned.error(site.call.lists[0].location(), message));
        return findings;
    };
    findings.extend(wrong_source(site, &returning.actions[0]));
    for action in returning.actions[1..]
        .iter()
        .filter(|action| may_give_nothing(action))
    {
        let message = "where this has no value, Envoy drops the descriptor and the lease with it: give it a default";
        findings.push(Id::LeaseLost.error(action.settings.location(), message));
    }
    if let Some(format) = returning.item.path(&["hits_addend", "format"]) {
        let message = "where this is no number, Envoy drops the descriptor and the lease with it: send a `cost` entry";
        findings.push(Id::LeaseLost.error(format.location(), message));
    }
    let wants = |is_wanted: fn(&SettlementTerms) -> bool, key: &str| {
        limits()
            .filter_map(|limit| limit.settlement.as_deref())
            .any(is_wanted)
            && returning.actions.iter().all(|action| action.key() != key)
    };
    if wants(
        |terms| !terms.refund_on.is_empty() || !terms.reset_on.is_empty(),
        "status",
    ) {
        let message = "this has no `status` entry, so `refund_on` and `reset_on` never apply";
        findings.push(Id::Unsettled.error(returning.item.location(), message));
    }
    if wants(|terms| terms.weight.is_some(), "cost") {
        let message = "this has no `cost` entry, so every call costs what it reserved";
        findings.push(Id::Unsettled.error(returning.item.location(), message));
    }
    findings
}

fn wrong_source(site: &CallSite, lease: &Action) -> Option<Finding> {
    let namespace = site
        .filter
        .config
        .text("metadata_namespace")
        .unwrap_or("envoy.filters.http.ratelimit");
    let source = lease.settings.get("metadata_key")?;
    let path: Vec<_> = source
        .list("path")
        .filter_map(|step| step.text("key"))
        .collect();
    let message = format!("the lease is under `lease` in the metadata {namespace:?}, and not here");
    (source.text("key") != Some(namespace) || path != ["lease"])
        .then(|| Id::LeaseNotReturned.error(source.location(), message))
}

fn may_give_nothing(action: &Action) -> bool {
    let is_unsure = match &action.input {
        Input::Metadata => action.settings.text("default_value").is_none(),
        Input::Header(name) => !name.starts_with(':'),
        Input::Query(_) | Input::HeaderMatch | Input::QueryMatch => true,
        // There is no response after a hang-up.
        _ => action.settings.text("text").is_some_and(|text| {
            (text.contains("response.") || text.contains("metadata.")) && !text.contains('?')
        }),
    };
    is_unsure && !action.is_optional()
}

fn costs(site: &CallSite) -> Vec<Finding> {
    let mut findings = Vec::new();
    let cost = |template: &Template<'_>| template.item.get("hits_addend").map(Message::location);
    if site.call.stage.is_some() {
        let message = "Envoy ignores `hits_addend` here: move these `rate_limits` into RateLimitPerRoute, under `typed_per_filter_config`";
        let costs = site
            .call
            .templates()
            .filter(|template| !template.returns_lease())
            .filter_map(|template| cost(&template));
        return costs
            .map(|location| Id::IgnoredHits.error(location, message))
            .collect();
    }
    let (reports, asks): (Vec<_>, Vec<_>) = site
        .limited()
        .map(|sent| &sent.template)
        .partition(|template| template.is_at_stream_end());
    let metadata = site.filter.config.find("initial_metadata");
    let is_marked = metadata.iter().flat_map(|all| all.items()).any(|header| {
        header.text("key") == Some(Request::MARK.0) && header.text("value") == Some(Request::MARK.1)
    });
    let is_refund = |template: &&Template| {
        template
            .item
            .get("hits_addend")
            .is_some_and(|hits| hits.is_set("is_negative_hits"))
    };
    for report in reports.iter().filter(|report| !is_refund(report)) {
        let location = report.item.location();
        findings.push(if is_marked {
            Id::ReportsAfterwards.error(location, "the filter sends `weir-leases`, so this cost is not recorded where it does not fit: use `reserve`")
        } else {
            Id::ReportsAfterwards.note(location, "calls made at once all pass before this cost is reported, and a hang-up is free: use `reserve`")
        });
    }
    let mut limits = site
        .sent
        .iter()
        .flat_map(|sent| sent.rules.iter())
        .flat_map(|rule| &rule.effect.limits);
    let all_have_costs = site.sent.iter().all(|sent| cost(&sent.template).is_some());
    if let Some(first) = asks
        .first()
        .filter(|_| reports.is_empty() && !is_marked && all_have_costs)
        && limits.any(|limit| !limit.takes_no_reports)
    {
        let message = "each descriptor has a cost, so a denied call may be taken for a report, and charged: send `weir-leases: 1`";
        findings.push(Id::Unmarked.note(first.item.location(), message));
    }
    findings
}
