use std::fmt;
use std::path::PathBuf;

use redis::{ConnectionAddr, ConnectionInfo, RedisConnectionInfo};

/// Where a server is, before its name is resolved.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Host {
    Tcp(String, u16),
    Unix(PathBuf),
}

/// `redis[s][+sentinel]://[user:password@]host[:port][,host…][/master][/db]`, or `redis+unix:///path`.
/// It displays without its credentials.
#[derive(Clone)]
pub struct RedisUrl {
    pub(super) hosts: Vec<Host>,
    pub(super) tls: bool,
    /// With one, the hosts are Sentinels.
    pub(super) master: Option<String>,
    pub(super) login: RedisConnectionInfo,
    shown: String,
}

impl RedisUrl {
    pub fn uses_tls(&self) -> bool {
        self.tls
    }
}

impl std::str::FromStr for RedisUrl {
    /// Never quotes the URL, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const BAD_SCHEME: &str = "it must start with redis://, rediss://, redis+sentinel://, rediss+sentinel:// or redis+unix://";
        let (scheme, rest) = text.trim().split_once("://").ok_or(BAD_SCHEME)?;
        let (tls, sentinel) = match scheme {
            "redis" | "valkey" => (false, false),
            "rediss" | "valkeys" => (true, false),
            "redis+sentinel" => (false, true),
            "rediss+sentinel" => (true, true),
            "redis+unix" | "unix" if !rest.starts_with('/') => {
                return Err("it must have the form redis+unix:///path[?user=…&pass=…]");
            }
            "redis+unix" | "unix" => {
                let (host, login) = parse_one(&format!("unix://{rest}"))?;
                let shown = format!("{scheme}://{}", rest.split('?').next().unwrap_or_default());
                return Ok(Self {
                    hosts: vec![host],
                    tls: false,
                    master: None,
                    login,
                    shown,
                });
            }
            _ => return Err(BAD_SCHEME),
        };
        let (credentials, location) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        if credentials.contains(['/', '?', '#']) {
            return Err("in a password, write / as %2F, ? as %3F and # as %23");
        }
        if location.contains(['?', '#']) {
            return Err("it takes no options after ? or #");
        }
        let (hosts, path) = location.split_once('/').unwrap_or((location, ""));
        let (master, database) = if sentinel {
            path.split_once('/').unwrap_or((path, ""))
        } else {
            ("", path)
        };
        if sentinel && master.is_empty() {
            return Err(
                "it must end in the master's name, as in redis+sentinel://host:26379/mymaster",
            );
        }
        let parse = |host: &str| {
            let lacks_port = host.ends_with(']') || !host.contains(':');
            let port = if sentinel && lacks_port { ":26379" } else { "" };
            parse_one(&format!("redis://{credentials}{host}{port}/{database}"))
        };
        let (hosts, mut logins): (Vec<_>, Vec<_>) =
            hosts.split(',').map(parse).collect::<Result<_, _>>()?;
        let master = sentinel.then(|| master.to_owned());
        Ok(Self {
            hosts,
            tls,
            master,
            login: logins.swap_remove(0),
            shown: format!("{scheme}://{location}"),
        })
    }
}

fn parse_one(url: &str) -> Result<(Host, RedisConnectionInfo), &'static str> {
    const MALFORMED: &str = "it must have the form redis://[user:password@]host[:port][/db]";
    let info: ConnectionInfo = url.parse().map_err(|_| MALFORMED)?;
    let host = match info.addr() {
        ConnectionAddr::Tcp(host, port) => Host::Tcp(host.clone(), *port),
        ConnectionAddr::Unix(path) => Host::Unix(path.clone()),
        _ => return Err(MALFORMED),
    };
    // CLIENT SETINFO would need a permission of its own, and some proxies hang up on it.
    Ok((host, info.redis_settings().clone().set_skip_set_lib_name()))
}

impl fmt::Display for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.shown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sentinel_url_has_hosts_a_master_and_a_database() {
        let url: RedisUrl = "rediss+sentinel://weir:p%40ss@a,[::1]:5000/main/2"
            .parse()
            .unwrap();
        assert_eq!(
            url.hosts,
            [Host::Tcp("a".into(), 26379), Host::Tcp("::1".into(), 5000)]
        );
        assert_eq!(
            (url.tls, url.master.as_deref(), url.login.db()),
            (true, Some("main"), 2)
        );
        assert_eq!(
            (url.login.username(), url.login.password()),
            (Some("weir"), Some("p@ss"))
        );
    }

    #[test]
    fn a_password_is_never_shown() {
        for text in [
            "redis://:secret@host",
            "redis://u:se@secret@host:1/3",
            "redis+unix:///run/r.sock?pass=secret",
        ] {
            assert!(
                !text
                    .parse::<RedisUrl>()
                    .unwrap()
                    .to_string()
                    .contains("secret"),
                "{text}"
            );
        }
        for text in [
            "host:6379",
            "redis+unix://u:secret@localhost/r.sock",
            "redis://:sec/ret@host",
            "redis://host?password=secret",
            "redis+sentinel://host",
        ] {
            assert!(text.parse::<RedisUrl>().is_err(), "{text}");
        }
    }
}
