//! What Weir says about itself.

pub struct Metrics {
    pub store_up: bool,
    /// Decisions made by the store.
    pub exact: u64,
    /// Decisions made by the failure policy instead.
    pub fallbacks: u64,
    pub unmatched: u64,
    pub replicas: u64,
    pub reloads: u64,
    pub memory_counters: u64,
}

impl Metrics {
    pub fn parse(page: &str) -> Self {
        let total = |name: &str, labels: &str| {
            let series = page.lines().filter_map(|line| line.rsplit_once(' '));
            series
                .filter(|(series, _)| series.starts_with(name) && series.contains(labels))
                .filter_map(|(_, value)| value.parse::<f64>().ok())
                .sum::<f64>() as u64
        };
        let decisions = |outcome| total("weir_decisions_total", &format!("outcome=\"{outcome}"));
        Self {
            store_up: total("weir_store_up", "") > 0,
            exact: decisions("allowed") + decisions("denied"),
            fallbacks: decisions("local_") + decisions("failed_"),
            unmatched: total("weir_unmatched_total", ""),
            replicas: total("weir_replicas", ""),
            reloads: total("weir_reloads_total", ""),
            memory_counters: total("weir_memory_counters", ""),
        }
    }
}
