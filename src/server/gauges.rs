//! The metrics that are read when Prometheus asks, and not kept up with each call.

use metrics::{counter, describe_counter};

use crate::limiter::Limiter;
use crate::pools::PoolStatus;
use crate::telemetry::Prometheus;

/// That many have series.
const MAX_POOLS: usize = 500;

pub fn publish(limiter: &Limiter) {
    let active = limiter.rules.active();
    active.meters.publish();
    let version = [("version", active.rules.version.to_string())];
    Prometheus::gauge(
        "weir_rules_info",
        "1, labelled with the version of the rules in force.",
        &version,
        1.0,
    );
    limiter.observer.details.publish();
    limiter
        .pools()
        .iter()
        .take(MAX_POOLS)
        .for_each(publish_pool);
    let (backends, backlog) = (limiter.counters().backends(), limiter.counters().backlog());
    let is_up = backends.iter().all(|backend| backend.failure.is_none());
    let replicas = backends.iter().map(|backend| backend.replicas).max();
    describe_counter!(
        "weir_redis_evicted_keys_total",
        "Keys of any client that Redis has evicted, as this replica has seen."
    );
    counter!("weir_redis_evicted_keys_total")
        .absolute(backends.iter().map(|backend| backend.evicted_keys).sum());
    let gauges = [
        (
            "weir_rules_stale",
            "1 while the latest change to the rules stands refused.",
            limiter.rules.error().is_some().into(),
        ),
        (
            "weir_store_up",
            "1 while every Redis server answers, or there is none.",
            is_up.into(),
        ),
        (
            "weir_store_misconfigured",
            "1 while a Redis has never answered, for a wrong password, certificate or ACL.",
            backends
                .iter()
                .any(|backend| backend.mistake.is_some())
                .into(),
        ),
        (
            "weir_replicas",
            "Replicas that share each limit.",
            replicas.unwrap_or(1).into(),
        ),
        (
            "weir_backlog_entries",
            "Keys with hits that Redis is yet to be told of.",
            backlog.keys as f64,
        ),
        (
            "weir_sync_lag_seconds",
            "The age of the oldest such hit.",
            backlog.lag as f64 / 1000.0,
        ),
        (
            "weir_memory_counters",
            "Counters held in this process.",
            limiter.counters().key_count() as f64,
        ),
    ];
    for (name, help, value) in gauges {
        Prometheus::gauge(name, help, &[], value);
    }
}

fn publish_pool(pool: &PoolStatus) {
    let labels = [("domain", pool.domain.clone()), ("pool", pool.name.clone())];
    let capacity = pool.capacity as f64;
    let gauges = [
        (
            "weir_pool_capacity",
            "What all of a pool's members may use together.",
            capacity,
        ),
        (
            "weir_pool_used",
            "What they use, if this replica has had a call on it within a window.",
            pool.used as f64,
        ),
        (
            "weir_pool_share",
            "The share of a member of weight 1, or the capacity while there is room for all.",
            pool.share.map_or(capacity, |share| share.min(capacity)),
        ),
        (
            "weir_pool_held_members",
            "Members that this replica has lately refused for their share.",
            pool.held as f64,
        ),
    ];
    for (name, help, value) in gauges {
        Prometheus::gauge(name, help, &labels, value);
    }
}
