//! ext_authz: the limits of the caller's own address apply first, so that guessing keys ends in 429.

use serde_json::json;

use super::Limiter;
use crate::authz::{AuthzRequest, Caller, HttpRequest};
use crate::model::{Decision, Refusal, Request, Verdict};
use crate::source::Active;
use crate::throttle::Throttle;

const RULE: &str = "(authentication)";

impl Limiter {
    /// `call` brings the timing and origin. There is no `AuthzRequest` if no domain's `authz` applies.
    /// The future has no need of `http`, which may be large.
    pub fn authorize<'a>(
        &'a self,
        http: &HttpRequest,
        call: Request,
    ) -> impl Future<Output = (Decision, Option<AuthzRequest>)> + use<'a> {
        let active = self.rules.active();
        let authz = http.to_authz_request(&active.rules);
        async move {
            match authz {
                Ok(mut authz) => (
                    self.decide_for(&active, &mut authz, call).await,
                    Some(authz),
                ),
                Err(reason) => {
                    static NO_DOMAIN: Throttle = Throttle::new();
                    if NO_DOMAIN.is_due() {
                        tracing::error!("denying ext_authz calls: {reason}");
                    }
                    (Decision::default(), None)
                }
            }
        }
    }

    async fn decide_for(
        &self,
        active: &Active,
        authz: &mut AuthzRequest,
        call: Request,
    ) -> Decision {
        let request = Request {
            domain: authz.domain.as_bytes().to_vec().into(),
            descriptors: std::mem::take(&mut authz.descriptors),
            is_marked: true,
            ..call
        };
        let mut decision = self.decide_by(active, &request).await;
        if authz.caller == Caller::Refused && decision.denial().is_none() {
            let (verdict, rules_version) = (Verdict::Unauthenticated, active.rules.version.clone());
            metrics::counter!("weir_unauthenticated_total").increment(1);
            if let Some(audit) = &self.observer.audit {
                let fields = json!({
                    "domain": authz.domain,
                    "rule": RULE,
                    "verdict": verdict.name(),
                    "mode": "enforced",
                    "rules_version": rules_version,
                    "request_id": request.id(),
                });
                audit.write("decision", fields);
            }
            decision.refusal = Some(Refusal {
                verdict,
                rule: RULE.into(),
                rules_version,
                retry_after: None,
                shadow: false,
            });
        }
        decision
    }
}
