//! Whether a limit held, judged only by what the callers saw.

use std::time::Duration;

use crate::generator::{Answer, Outcome};

/// Weir keeps time in whole milliseconds, so a window may be shorter by up to one.
const STORE_CLOCK_STEP: Duration = Duration::from_millis(1);

/// The most calls admitted for one key in any trailing window. A call counts only if it was both
/// sent and answered inside the window, so that latency cannot look like an excess.
pub fn fullest_window<'a>(answers: impl IntoIterator<Item = &'a Answer>, window: Duration) -> u64 {
    let mut admitted: Vec<_> = answers
        .into_iter()
        .filter(|it| it.outcome == Outcome::Allowed)
        .collect();
    admitted.sort_by_key(|it| (it.key, it.due));
    let windows = admitted.iter().enumerate().map(|(index, first)| {
        let end = first.due + window - STORE_CLOCK_STEP;
        let sent_inside = admitted[index..]
            .iter()
            .take_while(|it| it.key == first.key && it.due < end);
        sent_inside.filter(|it| it.received < end).count() as u64
    });
    windows.max().unwrap_or(0)
}
