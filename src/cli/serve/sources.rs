//! Loads the rules from wherever `--rules` points, and keeps them up to date.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::ServeOptions;
use super::rule_server::RuleServer;
use crate::source::{FileWatch, Files, LiveRules, RulePath, Selection, SourceHandle};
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
            .map(|url| Ok(RuleServer::parse(options, url)?.follow(rules.add_source())))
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
        let (urls, paths) = self.rule_sources();
        for url in urls {
            RuleServer::parse(self, url)?;
        }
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
