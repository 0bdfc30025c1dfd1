use std::fmt;
use std::sync::Arc;

use ipnet::IpNet;
use serde_json::{Map, Value};

use super::{Location, Pooling};
use crate::model::{Algorithm, FailurePolicy, Limit, Role, SettlementTerms};

/// Where matching ends.
#[derive(Debug)]
pub struct Rule {
    /// Its index in `Rules::all`.
    pub id: usize,
    pub domain: Arc<str>,
    /// Such as `path=/login,user`.
    pub path: Arc<str>,
    /// Its one limit's name, or else its path.
    pub label: Arc<str>,
    pub location: Location,
    pub effect: Arc<Effect>,
}

impl Rule {
    /// It is in a file, and no stand-in for unmatched or overridden descriptors.
    pub fn is_written(&self) -> bool {
        !self.location.file.is_empty()
    }

    pub fn needs_lease(&self) -> bool {
        self.effect.limits.iter().any(RuleLimit::needs_lease)
    }
}

/// What a rule does to the descriptors that match it.
#[derive(Clone, Debug, Default)]
pub struct Effect {
    pub limits: Box<[RuleLimit]>,
    pub unlimited: bool,
    /// Refuse as unauthenticated, in this role.
    pub reject: Option<Role>,
    pub replaces: Box<[Replacement]>,
    pub metadata: Map<String, Value>,
    pub detailed_metric: bool,
}

/// A limit to leave out of the call.
#[derive(Clone, Debug)]
pub struct Replacement {
    pub name: Arc<str>,
    /// The limit that takes its place is in shadow mode.
    pub is_by_shadow: bool,
}

#[derive(Clone, Debug)]
pub struct RuleLimit {
    pub limit: Limit,
    /// Safe to put in a header.
    pub name: Option<Arc<str>>,
    /// The keys of the entries that its counters go by. With none, the whole descriptor.
    pub count_by: Option<Box<[Arc<str>]>>,
    pub pooling: Option<Pooling>,
    pub has_own_algorithm: bool,
    pub cost: u32,
    /// The hits of a call that states none.
    pub reserve: Option<u32>,
    pub settlement: Option<Box<SettlementTerms>>,
    pub charge_always: bool,
    /// It says when it is charged, or settles by lease, so no call on it is a report after the response.
    pub takes_no_reports: bool,
    pub role: Role,
    /// With none, the domain's.
    pub on_store_failure: Option<FailurePolicy>,
    /// How many limits of the rule come before this one with the same algorithm and window.
    pub ordinal: u8,
}

impl RuleLimit {
    /// It works only where Envoy says when a stream has ended.
    pub fn needs_lease(&self) -> bool {
        self.limit.algorithm == Algorithm::Concurrency || self.settlement.is_some()
    }
}

impl From<Limit> for RuleLimit {
    fn from(limit: Limit) -> Self {
        Self {
            limit,
            name: None,
            count_by: None,
            pooling: None,
            has_own_algorithm: false,
            cost: 1,
            reserve: None,
            settlement: None,
            charge_always: false,
            takes_no_reports: false,
            role: Role::Enforced,
            on_store_failure: None,
            ordinal: 0,
        }
    }
}

/// Which values of its key a rule applies to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Selector {
    Any,
    Exact(Arc<str>),
    Glob(Arc<str>),
    Regex(Arc<[String]>),
    Cidr(Arc<[IpNet]>),
}

/// What follows the key in a rule's path. With `share_threshold` it is part of the counter's key.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Any => Ok(()),
            Self::Exact(value) | Self::Glob(value) => write!(f, "={value}"),
            Self::Regex(patterns) => write!(f, "~{}", patterns.join("|")),
            Self::Cidr(networks) => {
                write!(
                    f,
                    "@{}",
                    networks
                        .iter()
                        .map(IpNet::to_string)
                        .collect::<Vec<_>>()
                        .join("|")
                )
            }
        }
    }
}
