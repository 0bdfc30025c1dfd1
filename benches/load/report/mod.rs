//! Figures as Markdown and SVG, ready for the docs.

pub mod chart;
pub mod format;
mod table;

use crate::measure::Median;
use crate::trial::Figures;
use format::{count, megabytes, milliseconds, optional};
pub use table::{Row, columns, print_table};

pub fn median_cells(median: &Median) -> Row {
    let tally = &median.run.tally;
    let cpu = |micros| optional(micros, |micros: f64| format!("{micros:.2} µs"));
    let [service, redis, generator] = median.run.cpu.map(cpu);
    vec![
        ("Decisions/s", count(median.run.rate as u64)),
        ("p50", milliseconds(tally.latency(0.5))),
        ("p99", milliseconds(tally.latency(0.99))),
        ("Allowed", count(tally.allowed)),
        ("Denied", count(tally.denied)),
        ("Errors, all runs", count(median.errors)),
        ("Service CPU", service),
        ("Redis CPU", redis),
        ("Generator CPU", generator),
    ]
}

pub fn trial_cells(figures: &Figures) -> Row {
    let commands = optional(figures.redis_commands_per_call, |it| format!("{it:.4}"));
    let mut cells = median_cells(&figures.median);
    cells.extend([
        ("Redis commands/call", commands),
        ("Fallbacks", optional(figures.fallbacks, count)),
        ("Resident", megabytes(figures.resident_bytes)),
    ]);
    cells
}
