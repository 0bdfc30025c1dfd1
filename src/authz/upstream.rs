//! What the upstream is told of the caller, and what it must not be told by the client.

use std::borrow::Cow;

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::{Caller, HttpRequest};

const ACCOUNT_HEADER: &str = "x-weir-account";
const PLAN_HEADER: &str = "x-weir-plan";
/// Envoy does not check a header's value, and an account may come from a token.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

impl HttpRequest<'_> {
    /// Those to set. Those that the caller has no value for are added to `hidden`.
    pub(super) fn identity_headers(
        &self,
        caller: &Caller,
        hidden: &mut Vec<Bytes>,
    ) -> Vec<(&'static str, String)> {
        let (account, plan) = match caller {
            Caller::Known(identity) => (Some(identity.account()), identity.plan()),
            _ => (None, None),
        };
        let mut added = Vec::new();
        for (name, value) in [(ACCOUNT_HEADER, account), (PLAN_HEADER, plan)] {
            let value = value.map(|value| Cow::from(percent_encode(value, ESCAPED)));
            let sent = self
                .headers
                .iter()
                .filter(|(own, _)| *own == name.as_bytes());
            let is_right_already = self.is_in_module
                && sent
                    .map(|(_, sent)| *sent)
                    .eq(value.as_deref().map(str::as_bytes));
            match value {
                _ if is_right_already => {}
                Some(value) => added.push((name, value.into())),
                None => hidden.push(name.into()),
            }
        }
        added
    }

    /// CGI-style servers take `x_weir_plan` and `x.weir.plan` for `x-weir-plan`.
    pub(super) fn lookalikes_of_identity(&self) -> impl Iterator<Item = Bytes> {
        let is_like = |name: &[u8], own: &str| {
            let dashed = name.iter().map(|byte| {
                if matches!(byte, b'_' | b'.') {
                    b'-'
                } else {
                    *byte
                }
            });
            name.len() == own.len() && name != own.as_bytes() && dashed.eq(own.bytes())
        };
        let names = self.headers.iter().map(|(name, _)| *name);
        names
            .filter(move |name| is_like(name, ACCOUNT_HEADER) || is_like(name, PLAN_HEADER))
            .map(Bytes::copy_from_slice)
    }
}
