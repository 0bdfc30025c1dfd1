//! The few totals that are read as well as exported: envoyproxy/ratelimit has names for them too.

use std::fmt::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub static RELOADS: Total = Total::new("weir_reloads_total");
pub static RELOAD_ERRORS: Total = Total::new("weir_reload_errors_total");
pub static MALFORMED_CALLS: Total = Total::new("weir_malformed_calls_total");
pub static CALL_DURATIONS: Durations = Durations {
    counts: [const { AtomicU64::new(0) }; _],
    nanos: AtomicU64::new(0),
};

pub(super) const BUCKET_MICROS: [u64; 12] = [
    50, 100, 250, 500, 1000, 2500, 5000, 10_000, 20_000, 50_000, 250_000, 1_000_000,
];

pub struct Total {
    name: &'static str,
    count: AtomicU64,
}

impl Total {
    const fn new(name: &'static str) -> Self {
        Self {
            name,
            count: AtomicU64::new(0),
        }
    }

    pub fn increment(&self) {
        self.count.fetch_add(1, Relaxed);
        metrics::counter!(self.name).increment(1);
    }

    pub fn get(&self) -> u64 {
        self.count.load(Relaxed)
    }
}

/// A histogram. The exporter's cannot be read, and keep every sample until its upkeep.
pub struct Durations {
    counts: [AtomicU64; BUCKET_MICROS.len() + 1],
    nanos: AtomicU64,
}

impl Durations {
    pub fn record(&self, duration: Duration) {
        let nanos = duration.as_nanos() as u64;
        let bucket = BUCKET_MICROS.partition_point(|bound| bound * 1000 < nanos);
        self.counts[bucket].fetch_add(1, Relaxed);
        self.nanos.fetch_add(nanos, Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().map(|count| count.load(Relaxed)).sum()
    }

    pub fn seconds(&self) -> f64 {
        self.nanos.load(Relaxed) as f64 / 1e9
    }

    /// `labels` are `name="value"`.
    pub(super) fn render(&self, name: &str, labels: &[String]) -> String {
        let help = "From a call's arrival to its decision, without any hold.";
        let mut page = format!("# HELP {name} {help}\n# TYPE {name} histogram\n");
        let bounds = BUCKET_MICROS
            .iter()
            .map(|micros| (*micros as f64 / 1e6).to_string());
        let mut total = 0;
        for (bound, count) in bounds.chain(["+Inf".into()]).zip(&self.counts) {
            total += count.load(Relaxed);
            let labels = in_braces(&[labels, &[format!("le=\"{bound}\"")]].concat());
            let _ = writeln!(page, "{name}_bucket{labels} {total}");
        }
        let (labels, seconds) = (in_braces(labels), self.seconds());
        page + &format!("{name}_sum{labels} {seconds}\n{name}_count{labels} {total}\n")
    }
}

pub(super) fn in_braces(labels: &[String]) -> String {
    match labels {
        [] => String::new(),
        _ => format!("{{{}}}", labels.join(",")),
    }
}
