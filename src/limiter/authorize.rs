//! Requests whose descriptors Weir builds itself. The limits of the caller's own address apply
//! first, so that guessing keys ends in 429.

use std::sync::Arc;

use serde_json::json;

use super::Limiter;
use crate::authz::{AuthzRequest, Caller, HttpRequest};
use crate::model::{Decision, Refusal, Request, Verdict};
use crate::source::Active;
use crate::throttle::Throttle;

const RULE: &str = "(authentication)";

/// An HTTP request, as one version of the rules has read it.
pub struct Identified {
    pub authz: AuthzRequest,
    pub request: Request,
    active: Arc<Active>,
}

impl Limiter {
    /// `request` brings the timing and origin. `None` if no domain's `authz` applies.
    pub(crate) fn identify(&self, http: &HttpRequest, mut request: Request) -> Option<Identified> {
        let active = self.rules.active();
        let mut authz = match http.to_authz_request(&active.rules) {
            Ok(authz) => authz,
            Err(reason) => {
                static NO_DOMAIN: Throttle = Throttle::new();
                if NO_DOMAIN.is_due() {
                    tracing::error!("refusing requests with 403: {reason}");
                }
                return None;
            }
        };
        request.domain = authz.domain.as_bytes().to_vec().into();
        request.descriptors = std::mem::take(&mut authz.descriptors);
        request.is_marked = true;
        Some(Identified {
            authz,
            request,
            active,
        })
    }

    /// As `decide`.
    pub(crate) async fn authorize(&self, call: &Identified) -> Decision {
        let mut decision = self.decide_by(&call.active, &call.request).await;
        if call.authz.caller == Caller::Refused && decision.denial().is_none() {
            decision.refusal = Some(self.refuse_credential(call));
        }
        decision
    }

    fn refuse_credential(&self, call: &Identified) -> Refusal {
        let (verdict, rules_version) =
            (Verdict::Unauthenticated, call.active.rules.version.clone());
        metrics::counter!("weir_unauthenticated_total").increment(1);
        if let Some(audit) = &self.observer.audit {
            let fields = json!({
                "domain": call.authz.domain,
                "rule": RULE,
                "verdict": verdict.name(),
                "mode": "enforced",
                "rules_version": rules_version,
                "request_id": call.request.id(),
            });
            audit.write("decision", fields);
        }
        Refusal {
            verdict,
            rule: RULE.into(),
            rules_version,
            retry_after: None,
            shadow: false,
        }
    }
}
