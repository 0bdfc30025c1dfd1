//! Loads the rules from wherever `--rules` points, and keeps them up to date.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::uri::Authority;
use percent_encoding::percent_decode_str;

use super::ServeOptions;
use crate::background;
use crate::source::{
    Etcd, FileWatch, Files, LiveRules, Remote, RulePath, Selection, SourceHandle, Xds,
};
use crate::telemetry::Observer;

/// How long the start waits for a server's first rules.
const FIRST_RULES_TIMEOUT: Duration = Duration::from_secs(60);

/// It follows files for as long as it is kept, and servers for as long as the runtime runs.
pub struct Sources {
    pub rules: Arc<LiveRules>,
    files: Option<FileWatch>,
    servers: Vec<SourceHandle>,
}

impl Sources {
    /// Files are read at once, and must be good.
    pub fn follow(options: &ServeOptions, observer: Arc<Observer>) -> Result<Self> {
        let rules = LiveRules::new(observer, options.rule_defaults());
        let (urls, paths) = options.rule_sources();
        let files = (!paths.is_empty())
            .then(|| follow_files(options, paths, &rules))
            .transpose()?;
        let servers = urls
            .iter()
            .map(|url| follow_server(options, url, rules.add_source()))
            .collect::<Result<_>>()?;
        Ok(Self {
            rules,
            files,
            servers,
        })
    }

    pub async fn wait_for_rules(&self, options: &ServeOptions) -> Result<()> {
        if options.rules.start_without_rules {
            return Ok(());
        }
        let started = Instant::now();
        while !self.servers.iter().all(SourceHandle::has_delivered) {
            ensure!(
                options.compat.as_ratelimit || started.elapsed() < FIRST_RULES_TIMEOUT,
                "no rules came from the server in {FIRST_RULES_TIMEOUT:?}: see --start-without-rules"
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // A bad edit that running replicas shrug off must not lift the limits at their next start.
        if self.rules.active().rules.domains().is_empty() {
            self.rules.error().map_or(Ok(()), Err)?;
            ensure!(
                options.compat.takes_no_rules,
                "the server has no rules. {}",
                hint(options, "Check the URL, or see --start-without-rules.")
            );
        }
        Ok(())
    }

    pub fn reload_files(&self) {
        if let Some(files) = &self.files {
            files.reload();
        }
    }
}

impl ServeOptions {
    /// The URLs, and the paths.
    fn rule_sources(&self) -> (Vec<&String>, Vec<RulePath>) {
        let given = self.rules.rules.iter();
        let (urls, paths): (Vec<_>, Vec<_>) = given.partition(|source| source.contains("://"));
        let mut paths: Vec<_> = paths
            .into_iter()
            .map(|path| RulePath::new(path, Selection::Yaml))
            .collect();
        paths.extend(self.compat.rule_folder.clone());
        if urls.is_empty() && paths.is_empty() {
            paths.push(RulePath::new("config", Selection::Yaml));
        }
        (urls, paths)
    }

    /// What the start would refuse, as far as that shows with no socket opened and no file written.
    pub fn validate(&self) -> Result<()> {
        self.redis()?;
        self.counters()?;
        self.admin_guard()?;
        let (_, paths) = self.rule_sources();
        if !paths.is_empty() {
            let rules = LiveRules::new(Arc::default(), self.rule_defaults());
            follow_files(self, paths, &rules)?;
        }
        Ok(())
    }
}

/// What to do about having no rules.
fn hint(options: &ServeOptions, for_weir: &'static str) -> &'static str {
    if options.compat.as_ratelimit {
        "With HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED, Weir does not start without any."
    } else {
        for_weir
    }
}

fn follow_files(
    options: &ServeOptions,
    paths: Vec<RulePath>,
    live: &Arc<LiveRules>,
) -> Result<FileWatch> {
    let files = Files::new(paths, live.defaults);
    let starter = "Run `weir init` for a starter rule file, or point --rules at yours.";
    let hint = files
        .are_absent()
        .then(|| format!("\n{}", hint(options, starter)));
    FileWatch::start(files, live.add_source(), options.rules.start_without_rules)
        .map_err(|problems| anyhow!("{problems}{}", hint.unwrap_or_default()))
}

/// `<scheme>://[user:password@]host:port[,host:port…][/prefix]`. No error quotes it, for the password's sake.
fn follow_server(options: &ServeOptions, url: &str, handle: SourceHandle) -> Result<SourceHandle> {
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
            background::spawn(
                "etcd",
                Etcd {
                    remote,
                    prefix: prefix.into(),
                    login,
                }
                .follow(handle.clone()),
            )
        }
        "xds" | "xdss" => {
            let (node_id, node_metadata) =
                (rules.xds_node.clone(), options.compat.xds_metadata.clone());
            background::spawn(
                "xDS",
                Xds {
                    remote,
                    node_id,
                    node_metadata,
                    headers: options.compat.xds_headers.clone(),
                }
                .follow(handle.clone()),
            )
        }
        _ => bail!(
            "--rules takes a path, or a URL that starts with etcd://, etcds://, xds:// or xdss://"
        ),
    };
    Ok(handle)
}
