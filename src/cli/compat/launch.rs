//! Whether Weir was started in envoyproxy/ratelimit's place, and which arguments are for it.

use std::ffi::OsString;
use std::path::Path;

use super::env::Env;
use crate::net::Address;

pub struct Launch {
    pub is_ratelimit: bool,
    pub args: Vec<OsString>,
    /// That program reads no argument, so manifests have all sorts.
    pub ignored: Vec<OsString>,
}

impl Launch {
    pub fn new(mut args: Vec<OsString>, mut weir: clap::Command) -> Self {
        weir.build();
        // Some manifests name that program's binary in `args`, after the image's entry point.
        let is_alias = |arg: &OsString| {
            Path::new(arg).ends_with("ratelimit") && !arg.as_encoded_bytes().starts_with(b"-")
        };
        let alias = args.iter().take(2).rposition(is_alias);
        args.drain(..alias.unwrap_or(0));
        let has_command = args
            .get(1)
            .is_some_and(|arg| weir.find_subcommand(arg).is_some());
        let is_ratelimit =
            alias.is_some() || !has_command && !has_flag(&args, "--redis") && has_its_environment();
        if !is_ratelimit || has_command {
            let ignored = Vec::new();
            return Self {
                is_ratelimit,
                args,
                ignored,
            };
        }

        let mut given = args.into_iter();
        let (mut args, mut ignored) = (Vec::from_iter(given.next()), Vec::new());
        while let Some(arg) = given.next() {
            let text = arg.to_string_lossy();
            let name = text
                .strip_prefix("--")
                .and_then(|flag| flag.split('=').next());
            let mut flags = weir.get_arguments();
            let Some(flag) = flags.find(|flag| name.is_some() && flag.get_long() == name) else {
                ignored.push(arg);
                continue;
            };
            let is_value_next = flag.get_action().takes_values() && !text.contains('=');
            args.push(arg);
            if is_value_next {
                args.extend(given.next());
            }
        }
        Self {
            is_ratelimit,
            args,
            ignored,
        }
    }
}

pub(super) fn has_flag(args: &[OsString], flag: &str) -> bool {
    args.iter()
        .any(|arg| arg.to_string_lossy().split('=').next() == Some(flag))
}

/// It finds no rules without one of these, and has no use for Weir's own Redis setting.
fn has_its_environment() -> bool {
    let env = Env::default();
    let locates_rules = env.get("RUNTIME_SUBDIRECTORY").is_some()
        || env.get("RUNTIME_WATCH_ROOT").is_some()
        || env.text("CONFIG_TYPE", "") == "GRPC_XDS_SOTW";
    locates_rules && env.get("WEIR_REDIS").is_none()
}

/// For the image's health check, where that program's variables move the port.
pub fn http_address() -> Option<Address> {
    let mut env = Env::default();
    env.get("PORT").filter(|_| has_its_environment())?;
    env.listen("", "8080")
}
