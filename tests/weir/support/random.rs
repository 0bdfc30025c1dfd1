//! Choices for seeded timelines. The library's own tests include this file too.

use rand::RngExt;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

pub fn pick<T: Copy>(random: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(random).unwrap()
}

/// Mostly small steps, with some of about a window.
pub fn step(random: &mut SmallRng, window: u64) -> u64 {
    match random.random_range(0..100) {
        0..30 => 0,
        30..60 => random.random_range(1..4),
        60..97 => random.random_range(0..=window / 20),
        _ => pick(random, &[window - 1, window, window / 2]),
    }
}
