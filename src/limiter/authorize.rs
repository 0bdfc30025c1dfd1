//! Requests whose descriptors Weir builds itself. The limits of the caller's own address apply
//! first, so that guessing keys ends in 429.

use std::sync::Arc;

use serde_json::json;

use super::Limiter;
use crate::authz::{AuthzRequest, Caller, HttpRequest};
use crate::model::{Decision, Refusal, Request, Role, Verdict};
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
        let fallback = (call.authz.caller == Caller::Refused).then(|| Refusal {
            verdict: Verdict::Unauthenticated,
            rule: RULE.into(),
            rules_version: call.active.rules.version.clone(),
            retry_after: None,
            shadow: false,
        });
        let mut decision = self
            .decide_by(&call.active, &call.request, fallback.as_ref())
            .await;
        if let Some(refusal) = fallback
            && decision.denial().is_none()
        {
            self.record_bad_credential(call, &refusal);
            decision.refusal = Some(refusal);
        }
        decision
    }

    fn record_bad_credential(&self, call: &Identified, refusal: &Refusal) {
        metrics::counter!("weir_unauthenticated_total").increment(1);
        if let Some(audit) = &self.observer.audit {
            let fields = json!({
                "domain": call.authz.domain,
                "rule": refusal.rule,
                "verdict": refusal.verdict.name(),
                "mode": Role::Enforced.name(),
                "rules_version": refusal.rules_version,
                "request_id": call.request.id(),
            });
            audit.write("decision", fields);
        }
    }
}
