//! An etcd or xDS server that `--rules` names.

use anyhow::{Context, Result, bail, ensure};
use http::uri::Authority;
use percent_encoding::percent_decode_str;

use super::ServeOptions;
use crate::background;
use crate::source::{Etcd, Remote, SourceHandle, Xds};

pub enum RuleServer {
    Etcd(Etcd),
    Xds(Xds),
}

impl RuleServer {
    /// `<scheme>://[user:password@]host:port[,host:port…][/prefix]`. No error quotes it, for the password's sake.
    pub fn parse(options: &ServeOptions, url: &str) -> Result<Self> {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (login, hosts) = authority
            .rsplit_once('@')
            .map_or((None, authority), |(login, hosts)| {
                (login.split_once(':'), hosts)
            });
        let hosts = hosts.split(',').map(|host| {
            host.parse()
                .ok()
                .filter(|host: &Authority| host.port_u16().is_some())
        });
        let hosts = hosts
            .collect::<Option<_>>()
            .context("--rules: each server of a URL must be HOST:PORT")?;

        let rules = &options.rules;
        let files = options.client_tls(&rules.rules_ca, &rules.rules_cert, &rules.rules_key)?;
        let is_secure = matches!(scheme, "etcds" | "xdss");
        ensure!(
            is_secure || files.is_none(),
            "--rules-ca and --rules-cert need an etcds:// or xdss:// URL"
        );
        let remote = Remote {
            hosts,
            tls: is_secure.then(|| files.unwrap_or_default()),
            server_name: options.compat.rules_server_name.clone(),
        };
        match scheme {
            "etcd" | "etcds" => {
                let prefix = decode(path.strip_prefix("?prefix=").unwrap_or(path));
                ensure!(
                    !prefix.is_empty(),
                    "--rules: an etcd URL must end in a prefix, as in etcd://host:2379/weir/"
                );
                let login = login.map(|(user, password)| (decode(user), decode(password)));
                Ok(Self::Etcd(Etcd {
                    remote,
                    prefix: prefix.into(),
                    login,
                }))
            }
            "xds" | "xdss" => Ok(Self::Xds(Xds {
                remote,
                node_id: rules.xds_node.clone(),
                node_metadata: options.compat.xds_metadata.clone(),
                headers: options.compat.xds_headers.clone(),
            })),
            _ => bail!(
                "--rules takes a path, or a URL that starts with etcd://, etcds://, xds:// or xdss://"
            ),
        }
    }

    /// For as long as the runtime runs.
    pub fn follow(self, handle: SourceHandle) -> SourceHandle {
        match self {
            Self::Etcd(etcd) => background::spawn("etcd", etcd.follow(handle.clone())),
            Self::Xds(xds) => background::spawn("xDS", xds.follow(handle.clone())),
        };
        handle
    }
}
