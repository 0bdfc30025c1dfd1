//! What becomes of an HTTP request, where Weir says so in full: through ext_authz and the module.

use std::borrow::Cow;

use bytes::Bytes;
use envoy_types::pb::google::protobuf::Struct;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::answer::{self, AnswerStyle, Header, Headers, header};
use crate::authz::{ACCOUNT_HEADER, AuthzRequest, Caller, PLAN_HEADER};
use crate::model::{Decision, Refusal, Verdict};

/// Envoy does not check a header's value, and an account may come from a token.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

pub struct HttpAnswer {
    /// For the client, on the app's response or on the refusal.
    pub headers: Headers,
    pub metadata: Option<Struct>,
    pub action: HttpAction,
}

pub enum HttpAction {
    /// With these changes to the request's headers.
    Forward {
        set: Headers,
        remove: Vec<Bytes>,
    },
    Refuse(HttpRefusal),
}

pub struct HttpRefusal {
    pub status: u16,
    pub body: Bytes,
}

impl HttpAnswer {
    /// With no `authz` and no denial, the route is not set up.
    pub fn new(decision: &Decision, authz: Option<AuthzRequest>, style: &AnswerStyle) -> Self {
        let mut headers = answer::headers(decision, style);
        let action = match (decision.denial(), authz) {
            (Some(refusal), _) => refuse(refusal, &mut headers, style),
            (None, Some(authz)) => forward(authz),
            (None, None) => return Self::refusal(HttpRefusal::not_set_up()),
        };
        Self {
            headers,
            metadata: answer::dynamic_metadata(decision),
            action,
        }
    }

    /// For one that no rule has decided.
    pub(crate) fn refusal((refusal, headers): (HttpRefusal, Headers)) -> Self {
        Self {
            headers,
            metadata: None,
            action: HttpAction::Refuse(refusal),
        }
    }
}

impl HttpRefusal {
    /// Weir itself cannot be asked.
    pub fn unavailable() -> (Self, Headers) {
        let (status, body) = (503, answer::UNAVAILABLE.into());
        let headers = vec![json_content(), header("retry-after", "1")];
        (Self { status, body }, headers)
    }

    fn not_set_up() -> (Self, Headers) {
        let body = r#"{"error":"Authorization is not set up for this route"}"#.into();
        (Self { status: 403, body }, vec![json_content()])
    }
}

fn json_content() -> Header {
    header("content-type", "application/json")
}

fn refuse(refusal: &Refusal, headers: &mut Headers, style: &AnswerStyle) -> HttpAction {
    let status = match refusal.verdict {
        Verdict::Unauthenticated => 401,
        Verdict::Unavailable => 503,
        Verdict::OverLimit | Verdict::OverShare | Verdict::Blocked | Verdict::TooLarge => 429,
    };
    if status == 401 {
        headers.push(header("www-authenticate", "Bearer"));
    }
    headers.extend(style.has_body.then(json_content));
    let body = style.body(refusal);
    HttpAction::Refuse(HttpRefusal { status, body })
}

fn forward(authz: AuthzRequest) -> HttpAction {
    let (account, plan) = match &authz.caller {
        Caller::Known(identity) => (Some(identity.account()), identity.plan()),
        _ => (None, None),
    };
    let (mut set, mut remove) = (Headers::new(), authz.hidden_headers);
    for (name, value) in [(ACCOUNT_HEADER, account), (PLAN_HEADER, plan)] {
        match value {
            Some(value) => set.push(header(name, Cow::from(percent_encode(value, ESCAPED)))),
            None => remove.push(name.into()),
        }
    }
    HttpAction::Forward { set, remove }
}
