//! Weighted max-min fairness: one level, from which each member's share follows.

/// What a member would take, if nothing held it back.
#[derive(Clone, Copy)]
pub struct Want {
    pub amount: f64,
    pub weight: f64,
}

/// The level at which `room` is used up, if each gets what it wants or its weight times the level,
/// whichever is less. `None` if there is room for all that is wanted.
pub fn fill(room: f64, wants: &mut [Want]) -> Option<f64> {
    if wants.iter().map(|want| want.amount).sum::<f64>() <= room {
        return None;
    }
    let own_level = |want: &Want| want.amount / want.weight;
    wants.sort_unstable_by(|a, b| own_level(a).total_cmp(&own_level(b)));
    let (mut room, mut weight) = (
        room.max(0.0),
        wants.iter().map(|want| want.weight).sum::<f64>(),
    );
    for want in wants {
        if own_level(want) * weight > room {
            return Some(room / weight);
        }
        room -= want.amount;
        weight -= want.weight;
    }
    Some(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_wants_are_met_and_the_rest_is_split_by_weight() {
        let wants = [(900.0, 3.0), (20.0, 1.0), (900.0, 1.0)]
            .map(|(amount, weight)| Want { amount, weight });
        assert_eq!(fill(100.0, &mut wants.clone()), Some(20.0));
        assert_eq!(fill(50.0, &mut wants.clone()), Some(10.0));
        assert_eq!(fill(1820.0, &mut wants.clone()), None);
    }
}
