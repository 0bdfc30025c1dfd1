//! From settings to the parts that they describe. Every file is read once here, so that a wrong
//! path stops the start and does not pass for an outage.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use super::ServeOptions;
use crate::counters::redis::{RedisSettings, RedisUrl};
use crate::counters::{BackendKind, CounterSettings, SharedSecret};
use crate::limiter::LimiterSettings;
use crate::model::{Clock, Role};
use crate::net::{Address, Identity, ServerTls, TlsFiles};
use crate::rules::Defaults;
use crate::server::{AnswerStyle, Budget, HeaderStyle};
use crate::telemetry::{Audit, Observer, Traces};

fn identity(cert: &Option<PathBuf>, key: &Option<PathBuf>) -> Option<Identity> {
    cert.clone()
        .zip(key.clone())
        .map(|(cert, key)| Identity { cert, key })
}

impl ServeOptions {
    /// `None` if no file is named.
    pub(super) fn client_tls(
        &self,
        ca: &Option<PathBuf>,
        cert: &Option<PathBuf>,
        key: &Option<PathBuf>,
    ) -> Result<Option<TlsFiles>> {
        let files = TlsFiles {
            ca: ca.clone(),
            keeps_system_roots: self.compat.as_ratelimit,
            identity: identity(cert, key),
        };
        (files.ca.is_some() || files.identity.is_some())
            .then(|| files.load(&[]).map(|_| files))
            .transpose()
    }

    pub(super) fn rule_defaults(&self) -> Defaults {
        Defaults {
            may_omit_amount: self.compat.as_ratelimit,
            ..self.rules.defaults.get()
        }
    }

    pub(super) fn limiter(&self) -> LimiterSettings {
        let role = match (self.rules.shadow, self.compat.all_quotas) {
            (true, _) => Role::Shadow,
            (_, true) => Role::Quota,
            _ => Role::Enforced,
        };
        LimiterSettings {
            store_timeout: self.store.store_timeout,
            role,
            as_ratelimit: self.compat.as_ratelimit,
        }
    }

    pub(super) fn counters(&self) -> Result<CounterSettings> {
        let secret = self.store.secret.as_deref().map(str::trim);
        ensure!(
            secret.is_none_or(|secret| secret.len() >= 16),
            "--secret must have at least 16 characters"
        );
        Ok(CounterSettings {
            sync_interval: self.store.sync_interval,
            max_counters: self.store.max_counters.get(),
            is_sidecar: self.rules.defaults.for_module
                || matches!(self.ports.grpc, Address::Unix(_)),
            clock: Clock::system(),
            replica_id: rand::random(),
            secret: SharedSecret::new(secret),
        })
    }

    /// It raises the soft limit of open files to the hard one.
    pub fn budget(&self) -> Result<Arc<Budget>> {
        let descriptors = rlimit::increase_nofile_limit(u64::MAX)
            .context("cannot read the limit of open files")?;
        let bytes = usize::from(self.ports.buffer_budget) << 20;
        Ok(Budget::new(
            bytes,
            descriptors.try_into().unwrap_or(usize::MAX),
        ))
    }

    pub(super) fn observer(&self) -> Result<Observer> {
        let open = |path: &PathBuf| {
            Audit::open(path, self.telemetry.audit)
                .with_context(|| format!("cannot open {}", path.display()))
        };
        let audit = self.telemetry.audit_log.as_ref().map(open).transpose()?;
        let traces = Traces::start(&self.compat.traces).context("cannot set up traces")?;
        Ok(Observer {
            audit,
            traces,
            near_limit: self.compat.near_limit,
            shadow: self.rules.shadow,
            ..Observer::default()
        })
    }

    pub fn answer_style(&self) -> AnswerStyle {
        let (headers, compat) = (
            self.rules.headers.unwrap_or(HeaderStyle::XRatelimit),
            &self.compat,
        );
        AnswerStyle {
            headers,
            header_names: compat.header_names.clone(),
            has_body: !compat.omits_body,
            echoes: compat.echoes_request,
            as_ratelimit: compat.as_ratelimit,
        }
    }

    pub(super) fn grpc_tls(&self) -> Result<Option<Arc<ServerTls>>> {
        let ports = &self.ports;
        let load = |identity| {
            ServerTls::new(
                identity,
                ports.grpc_client_ca.clone(),
                ports.grpc_client_name.clone(),
            )
            .map(Arc::new)
        };
        identity(&ports.grpc_cert, &ports.grpc_key)
            .map(load)
            .transpose()
    }

    pub(super) fn redis(&self) -> Result<Vec<(BackendKind, RedisSettings)>> {
        let store = &self.store;
        let is_set = [
            store.global_redis.is_some(),
            store.redis_password_file.is_some(),
            store.redis_prefix.is_some(),
            store.sentinel_auth.is_some(),
        ];
        ensure!(
            store.redis.is_some() || !is_set.contains(&true),
            "the other Redis settings need --redis"
        );
        let mut servers = Vec::new();
        for (kind, flag, url) in [
            (BackendKind::Main, "--redis", &store.redis),
            (BackendKind::Global, "--global-redis", &store.global_redis),
        ] {
            let url = url
                .as_deref()
                .map(str::parse::<RedisUrl>)
                .transpose()
                .map_err(|reason| anyhow!("{flag} is not a valid URL: {reason}"))?;
            servers.extend(url.map(|url| (kind, url, store.sentinel_auth.clone())));
        }
        servers.extend(
            self.compat
                .per_second_redis
                .clone()
                .map(|(url, sentinel_auth)| (BackendKind::PerSecond, url, sentinel_auth)),
        );
        let wants_tls = store.redis_ca.is_some() || store.redis_cert.is_some();
        ensure!(
            !wants_tls || servers.iter().any(|(_, url, _)| url.uses_tls()),
            "--redis-ca and --redis-cert need a rediss:// URL"
        );
        let tls = self
            .client_tls(&store.redis_ca, &store.redis_cert, &store.redis_key)?
            .unwrap_or_default();
        let prefix = store.redis_prefix.clone().unwrap_or_default();
        ensure!(
            !prefix.contains("{}"),
            "the Redis prefix must not hold {{}}, which would leave keys with no cluster hash tag"
        );

        let settings = |(kind, url, sentinel_password)| {
            let (password_file, tls, prefix) = (
                store.redis_password_file.clone(),
                tls.clone(),
                prefix.clone(),
            );
            let settings = RedisSettings {
                password_file,
                sentinel_password,
                tls,
                prefix,
                ..RedisSettings::new(url, store.store_timeout)
            };
            settings.login().map(|_| (kind, settings))
        };
        servers.into_iter().map(settings).collect()
    }

    /// With Redis, fewer workers make larger batches, which cost both sides less.
    pub fn workers(&self) -> usize {
        let cores_each = if self.store.redis.is_some() { 2 } else { 1 };
        let by_cores = || {
            std::thread::available_parallelism()
                .map_or(1, |cores| (cores.get() / cores_each).clamp(1, 8))
        };
        self.process
            .workers
            .map_or_else(by_cores, |workers| workers.get())
    }
}
