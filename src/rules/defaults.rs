use crate::model::{Algorithm, FailurePolicy};

/// What stands for a field that the rules leave out.
#[derive(Clone, Copy, Debug)]
pub struct Defaults {
    pub algorithm: Algorithm,
    pub on_store_failure: FailurePolicy,
    /// Without this, a limit needs `requests_per_unit`. With it, none means 0, as in
    /// envoyproxy/ratelimit, whose generators leave a 0 out.
    pub may_omit_amount: bool,
    /// `authz` may reach limits that need a lease, since the Envoy module sees each stream end.
    pub for_module: bool,
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            algorithm: Algorithm::SlidingWindow,
            on_store_failure: FailurePolicy::Local,
            may_omit_amount: false,
            for_module: false,
        }
    }
}
