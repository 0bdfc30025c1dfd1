//! Reading environment variables as envoyproxy/ratelimit does.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use crate::model::Window;
use crate::net::Address;

const LONGEST: Duration = Duration::from_millis(Window::LONGEST);

/// Gathers every problem. An empty variable counts as unset.
#[derive(Default)]
pub struct Env {
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

impl Env {
    pub fn get(&self, name: &str) -> Option<String> {
        std::env::var(name).ok().filter(|value| !value.is_empty())
    }

    pub fn text(&self, name: &str, default: &str) -> String {
        self.get(name).unwrap_or_else(|| default.into())
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        self.get(name).map(PathBuf::from)
    }

    pub fn refuse(&mut self, name: &str, reason: impl Display) {
        self.problems.push(format!("{name}: {reason}"));
    }

    pub fn checked<T>(&mut self, name: &str, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|error| self.refuse(name, error)).ok()
    }

    pub fn parsed<T: std::str::FromStr<Err: Display>>(
        &mut self,
        name: &str,
        default: &str,
    ) -> Option<T> {
        self.checked(name, self.text(name, default).parse())
    }

    /// The first is the default.
    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> T {
        let text = self.text(name, choices[0].0);
        let chosen = choices
            .iter()
            .find(|(word, _)| word.eq_ignore_ascii_case(&text))
            .ok_or_else(|| {
                format!(
                    "{text:?} is not supported: choose from {}",
                    choices
                        .iter()
                        .map(|(word, _)| *word)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            });
        self.checked(name, chosen).unwrap_or(&choices[0]).1
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.choice(
            name,
            &[
                ("false", false),
                ("f", false),
                ("0", false),
                ("true", true),
                ("t", true),
                ("1", true),
            ],
        )
    }

    /// One that is not above 0, or is above a year, never ends.
    pub fn duration(&mut self, name: &str, default: &str) -> Duration {
        let text = self.text(name, default);
        let span = self.checked(
            name,
            humantime::parse_duration(text.trim_start_matches(['+', '-'])),
        );
        let is_positive = |span: &Duration| !span.is_zero() && !text.starts_with('-');
        span.filter(is_positive)
            .map_or(LONGEST, |span| span.min(LONGEST))
    }

    /// `a:1,b:2`, or with another mark than the colon.
    pub fn pairs(&self, name: &str, mark: char) -> BTreeMap<String, String> {
        let text = self.text(name, "");
        text.split(',')
            .filter_map(|pair| pair.split_once(mark))
            .map(|(key, value)| (key.into(), value.into()))
            .collect()
    }

    pub fn address(&mut self, name: &str, host: &str, port: &str) -> Option<Address> {
        // In Go, each of these takes both IPv4 and IPv6.
        let host = Some(host.trim_matches(['[', ']']))
            .filter(|host| !matches!(*host, "" | "0.0.0.0"))
            .unwrap_or("::");
        self.checked(
            name,
            if host.contains(':') {
                format!("[{host}]:{port}")
            } else {
                format!("{host}:{port}")
            }
            .parse(),
        )
    }

    pub fn listen(&mut self, prefix: &str, default_port: &str) -> Option<Address> {
        let (host, port) = (format!("{prefix}HOST"), format!("{prefix}PORT"));
        self.address(
            &format!("{host} or {port}"),
            &self.text(&host, ""),
            &self.text(&port, default_port),
        )
    }

    /// Neither counts without the other.
    pub fn identity(&mut self, cert: &str, key: &str) -> (Option<PathBuf>, Option<PathBuf>) {
        let (cert_path, key_path) = (self.path(cert), self.path(key));
        if cert_path.is_some() != key_path.is_some() {
            self.warnings.push(format!(
                "{cert} and {key} have no effect unless both are set"
            ));
        }
        cert_path.zip(key_path).unzip()
    }
}
