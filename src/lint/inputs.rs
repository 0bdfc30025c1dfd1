//! Inputs that a client can leave out, or choose.

use super::message::Message;
use super::origin::{Origin, demands_token};
use super::template::{Action, Input, has_format};
use super::{CallSite, Sent};
use crate::finding::{Finding, Id};
use crate::rules::{EntryShape, Rule};

pub fn check(site: &CallSite) -> Vec<Finding> {
    let mut findings = Vec::new();
    let has_fallback = site.limited().any(counts_every_address);
    for sent in site.limited() {
        for action in &sent.template.actions {
            findings.extend(skippable(site, sent, action).filter(|_| !has_fallback));
            findings.extend(forged_address(site, action));
            findings.extend(forged_identity(site, action));
            if action
                .settings
                .text("descriptor_value")
                .is_some_and(has_format)
            {
                let message = "Envoy sends this text as it stands, for everyone, unless a runtime flag has it expanded";
                findings.push(Id::LiteralValue.note(action.settings.location(), message));
            }
        }
        findings.extend(forged_cost(site, sent));
    }
    findings
}

impl CallSite<'_> {
    /// A request without it is refused, or takes another route.
    fn demands(&self, header: &str) -> bool {
        let rejects = |sent: &&Sent| sent.rules.iter().any(|rule| rule.effect.reject.is_some());
        let looks_at_it = |sent: &Sent| {
            let mut matchers = sent.template.actions.iter().flat_map(Action::matchers);
            matchers.next().is_some_and(|(name, _)| name == header) && matchers.next().is_none()
        };
        let on_route = self
            .route
            .route
            .and_then(|route| route.path(&["match", "headers"]));
        let is_named = |matcher: Message| {
            matcher
                .text("name")
                .is_some_and(|name| name.eq_ignore_ascii_case(header))
        };
        self.sent.iter().filter(rejects).any(looks_at_it)
            || on_route.is_some_and(|matchers| matchers.items().any(is_named))
    }
}

fn counts_every_address(sent: &Sent) -> bool {
    let actions = || sent.template.actions.iter();
    let can_drop = |action: &Action| match &action.input {
        Input::Header(name) => !name.starts_with(':') && !action.is_optional(),
        Input::Query(_) | Input::QueryMatch => !action.is_optional(),
        _ => false,
    };
    actions().any(|action| action.input == Input::Address) && !actions().any(can_drop)
}

fn skippable(site: &CallSite, sent: &Sent, action: &Action) -> Option<Finding> {
    let of_header = |name: &str| {
        let origin = site.position().origin(name);
        let is_needed = !name.starts_with(':') && origin != Origin::Required && !site.demands(name);
        is_needed.then(|| (format!("{name:?}"), origin != Origin::Unknown))
    };
    let (input, is_certain) = match &action.input {
        Input::Header(name) => of_header(name)?,
        Input::Query(name) => (format!("the parameter {name:?}"), true),
        Input::Metadata
            if !action.settings.has("default_value") && !has_sure_metadata(site, action) =>
        {
            ("this metadata, as a string,".into(), false)
        }
        Input::HeaderMatch if action.settings.flag("expect_match") != Some(false) => {
            let is_for_absence = |matcher: Message| {
                matcher.is_set("invert_match")
                    || matcher.is_set("treat_missing_header_as_empty")
                    || matcher.flag("present_match") == Some(false)
            };
            let mut needed = action
                .matchers()
                .filter(|(_, matcher)| !is_for_absence(*matcher));
            (needed.find_map(|(name, _)| of_header(&name))?.0, false)
        }
        Input::QueryMatch => ("these parameters".into(), false),
        _ => return None,
    };
    if action.is_optional() && is_limited_without(sent, action) {
        return None;
    }
    let message = format!(
        "a request without {input} skips this limit, and none by `remote_address` takes its place"
    );
    Some(Finding {
        is_certain,
        ..Id::Skippable.note(action.settings.location(), message)
    })
}

/// A verified token is there, or a script has had the chance to refuse the request.
fn has_sure_metadata(site: &CallSite, action: &Action) -> bool {
    let namespace = action
        .settings
        .path(&["metadata_key", "key"])
        .and_then(Message::as_text);
    site.position().earlier_filters().any(|filter| {
        filter.kind.ends_with(".Lua")
            || namespace == Some("envoy.filters.http.jwt_authn")
                && filter.kind.ends_with(".JwtAuthentication")
                && demands_token(filter.config)
    })
}

fn is_limited_without(sent: &Sent, absent: &Action) -> bool {
    let others = sent
        .template
        .actions
        .iter()
        .filter(|action| action.settings != absent.settings);
    let shape: Vec<EntryShape> = others.filter_map(|action| action.shape.clone()).collect();
    let holds = |rule: &&Rule| !rule.effect.limits.is_empty() || rule.effect.reject.is_some();
    sent.domain.reach(&shape).iter().any(holds)
}

fn forged_address(site: &CallSite, action: &Action) -> Option<Finding> {
    let message = match &action.input {
        Input::Header(name)
            if is_address_header(name) && site.position().origin(name) == Origin::Client =>
        {
            format!("a client can put any address in {name:?}: use the `remote_address` action")
        }
        Input::Address => site.listener.forged_address()?.into(),
        _ => return None,
    };
    Some(Id::ForgedAddress.error(action.settings.location(), message))
}

fn is_address_header(name: &str) -> bool {
    matches!(name, "x-forwarded-for" | "x-real-ip")
}

fn forged_identity(site: &CallSite, action: &Action) -> Option<Finding> {
    let Input::Header(name) = &action.input else {
        return None;
    };
    let location = action.settings.location();
    if name.starts_with(':') || name.starts_with("x-envoy-") || is_address_header(name) {
        return None;
    }
    if site.position().origin(name) == Origin::Client {
        return Some(Id::ForgedIdentity.note(location, Origin::why_forged(name)));
    }
    let options = site.listener.manager?.get("common_http_protocol_options");
    let action = options.map(|options| {
        options.choice(
            "headers_with_underscores_action",
            &["ALLOW", "REJECT_REQUEST", "DROP_HEADER"],
        )
    });
    let message = format!(
        "CGI-style servers take a client's {:?} for this header: set `headers_with_underscores_action: DROP_HEADER`",
        name.replace('-', "_")
    );
    (name.contains('-') && action.is_none_or(|action| action == "ALLOW"))
        .then(|| Id::Underscores.note(location, message))
}

fn forged_cost(site: &CallSite, sent: &Sent) -> Option<Finding> {
    let format = sent.template.item.path(&["hits_addend", "format"])?;
    let command = format.as_text()?.trim().strip_suffix(")%")?;
    let header = command
        .strip_prefix("%REQ(")
        .or_else(|| command.strip_prefix("%REQUEST_HEADER("))?;
    let message = format!(
        "a client chooses its cost in {header:?}, and with no number there, Envoy drops the descriptor"
    );
    (site.position().origin(header) == Origin::Client
        && !header.eq_ignore_ascii_case("content-length"))
    .then(|| Id::ForgedCost.error(format.location(), message))
}
