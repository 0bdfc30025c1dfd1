//! What becomes of an HTTP request, where Weir says so in full: through ext_authz and the module.

use bytes::Bytes;
use envoy_types::pb::google::protobuf::Struct;

use super::answer::{self, AnswerStyle, Header, Headers, header};
use crate::authz::AuthzRequest;
use crate::model::{Decision, Refusal, Verdict};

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
    let added = authz.added_headers.into_iter();
    HttpAction::Forward {
        set: added.map(|(name, value)| header(name, value)).collect(),
        remove: authz.hidden_headers,
    }
}
