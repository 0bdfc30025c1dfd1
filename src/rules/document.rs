//! Checks one document. What takes several to see is left to `compile`.

use std::collections::HashMap;
use std::sync::Arc;

use super::authz::AuthzPart;
use super::format::{self, Descriptor};
use super::limits::LimitChecker;
use super::overrides::WrittenOverride;
use super::patterns::check_regex;
use super::pools::WrittenPool;
use super::{Defaults, Effect, Form, Selector, parse_network};
use crate::finding::Id;
use crate::model::{FailurePolicy, printable};
use crate::yaml::{List, Report};

#[derive(Debug)]
pub(super) struct Document {
    pub line: u32,
    pub domain: Arc<str>,
    pub on_store_failure: Option<FailurePolicy>,
    /// For a domain none of whose documents names one.
    pub default_policy: FailurePolicy,
    /// Each with its line and descriptor key.
    pub forms: Vec<(u32, Arc<str>, Form)>,
    /// `None` where the field is absent, as it is in a file that was cut short.
    pub descriptors: Option<Box<[Branch]>>,
    pub pools: Vec<WrittenPool>,
    pub overrides: Vec<WrittenOverride>,
    pub authz: Option<Box<AuthzPart>>,
}

/// One item of a `descriptors` list.
#[derive(Debug)]
pub(super) struct Branch {
    pub line: u32,
    pub key: Arc<str>,
    pub selector: Selector,
    pub share_threshold: bool,
    pub log_value: bool,
    pub value_to_metric: bool,
    pub effect: Option<Arc<Effect>>,
    pub children: Box<[Branch]>,
}

impl Document {
    pub fn check(
        written: &format::Document,
        line: u32,
        report: &Report,
        defaults: Defaults,
    ) -> Option<Self> {
        let checker = LimitChecker { report, defaults };
        let descriptors = &written.descriptors;
        let descriptors = descriptors
            .is_given()
            .then(|| branches(descriptors, checker));
        let authz = written.authz.value.as_ref();
        let authz = authz.map(|authz| Box::new(AuthzPart::check(authz, report, defaults)));
        let forms = written.normalize.value.iter().flat_map(|forms| &forms.0);
        let forms = forms.filter_map(|(key, form)| Some((form.line, (*key).into(), form.value?)));
        let overrides = written.overrides.items();
        let overrides =
            overrides.filter_map(|(line, each)| WrittenOverride::check(each, line, report));
        let pools = written.pools.value.iter().flat_map(|pools| &pools.0);
        let pools = pools
            .map(|(name, pool)| WrittenPool::check(name, pool.line, pool.value.as_ref(), checker));
        Some(Self {
            line,
            pools: pools.collect(),
            overrides: overrides.collect(),
            domain: (*report.need(&written.domain, "document", "domain")?).into(),
            on_store_failure: written.on_store_failure.value,
            default_policy: defaults.on_store_failure,
            forms: forms.collect(),
            descriptors,
            authz,
        })
    }
}

fn branches(list: &List<Descriptor>, checker: LimitChecker) -> Box<[Branch]> {
    let report = checker.report;
    let check = |(line, written): (u32, &Descriptor)| {
        let known = report.problems.borrow().len();
        let branch = branch(written, line, checker);
        // With no line, only its key and value say which descriptor is meant.
        for problem in report.problems.borrow_mut()[known..]
            .iter_mut()
            .filter(|_| line == 0)
        {
            let name = [written.key.value, written.value.value]
                .into_iter()
                .flatten();
            let name = printable(name.collect::<Vec<_>>().join("=").as_bytes());
            problem.message = format!("in `{name}`: {}", problem.message);
        }
        branch
    };
    let branches: Box<[_]> = list.items().filter_map(check).collect();
    let mut lines = HashMap::new();
    for Branch {
        key,
        selector,
        line,
        ..
    } in &branches
    {
        let place = match lines.insert((key, selector), line) {
            None => continue,
            Some(0) => String::new(),
            Some(first) => format!(", at line {first}"),
        };
        let path = format!("{key}{selector}");
        report.refuse(*line, format!("{path:?} is already in this list{place}"));
    }
    branches
}

fn branch(written: &Descriptor, line: u32, checker: LimitChecker) -> Option<Branch> {
    let report = checker.report;
    let key = report.need(&written.key, "descriptor", "key");
    let selector = selector(written, report);
    let children = branches(&written.descriptors, checker);
    let mut effect = checker.effect(written);
    if effect.is_none() && children.is_empty() {
        if !written.rate_limit.is_absent() {
            let note = "`rate_limit` is blank, so this descriptor has no limit";
            report.note(Id::Blank, written.rate_limit.line, note);
        }
        // A leaf with no limit exempts its value from the rule for the bare key.
        effect = Some(Effect::default());
    }
    if effect.is_none() && written.shadow_mode.is_true() {
        let note = "`shadow_mode` is not inherited: the limits below this descriptor are enforced";
        report.note(Id::NoEffect, written.shadow_mode.line, note);
    }
    if let (Some(effect), Some(metadata)) = (&mut effect, &written.metadata.value) {
        effect.metadata = metadata.0.clone();
    }
    let (key, selector) = (*key?, selector?);
    let share_threshold = written.share_threshold.is_true();
    if share_threshold
        && matches!(selector, Selector::Any | Selector::Exact(_))
        && !key.contains('*')
    {
        let message = "`share_threshold` needs a `value` with `*`, a `regex` or a `cidr`";
        report.refuse(written.share_threshold.line, message);
    }
    Some(Branch {
        line,
        key: key.into(),
        selector,
        share_threshold,
        log_value: written.log_value.is_true(),
        value_to_metric: written.value_to_metric.is_true(),
        effect: effect.map(Arc::new),
        children,
    })
}

fn selector(written: &Descriptor, report: &Report) -> Option<Selector> {
    let Descriptor {
        key,
        value,
        regex,
        cidr,
        ..
    } = written;
    for (name, field) in [("regex", regex), ("cidr", cidr)] {
        // Were it read as absent, an allow list that is still to be filled in would allow everyone.
        if !field.is_absent() && field.value.as_ref().is_none_or(|texts| texts.0.is_empty()) {
            return report.none(field.line, format!("`{name}` is empty"));
        }
    }
    if value.is_null() {
        let note =
            "`value` is blank, so this matches every value: put one that starts with `#` in quotes";
        report.note(Id::Blank, value.line, note);
    }
    let is_network = |text: &str| text.parse::<ipnet::Ipv4Net>().is_ok();
    if key.value == Some("remote_address") && value.value.is_some_and(is_network) {
        let note = "`value` matches this very text: for the addresses in a network, use `cidr`";
        report.note(Id::NoEffect, value.line, note);
    }
    match (value.value, regex.is_given(), cidr.is_given()) {
        (None, false, false) => Some(Selector::Any),
        (Some(glob), false, false) if glob.contains('*') => Some(Selector::Glob(glob.into())),
        (Some(value), false, false) => Some(Selector::Exact(value.into())),
        (None, true, false) => Some(Selector::Regex(
            report.parse_each(regex, check_regex).into(),
        )),
        (None, false, true) => Some(Selector::Cidr(
            report.parse_each(cidr, parse_network).into(),
        )),
        _ => report.none(value.line, "use only one of `value`, `regex` and `cidr`"),
    }
}
