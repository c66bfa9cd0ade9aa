//! The vote that decides which ranks are at fault when ranks disagree.

use std::collections::BTreeMap;

/// The value that occurs more often than every other, or `None` in a tie or without votes.
///
/// The ranks that voted for this value are cleared, and all others are at fault. In a tie, all ranks
/// are at fault.
pub fn strict_plurality<T: Ord>(votes: &[T]) -> Option<&T> {
    let mut counts = BTreeMap::<&T, usize>::new();
    for vote in votes {
        *counts.entry(vote).or_default() += 1;
    }

    let mut winner = None;
    let mut highest_count = 0;
    for (value, count) in counts {
        if count > highest_count {
            winner = Some(value);
            highest_count = count;
        } else if count == highest_count {
            winner = None;
        }
    }
    winner
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_common_value_wins_even_without_a_majority() {
        assert_eq!(strict_plurality(&[7]), Some(&7));
        assert_eq!(strict_plurality(&[1, 2, 1]), Some(&1));
        assert_eq!(strict_plurality(&[3, 1, 2, 3, 4]), Some(&3));
    }

    #[test]
    fn nothing_wins_a_tie() {
        assert_eq!(strict_plurality::<u8>(&[]), None);
        assert_eq!(strict_plurality(&[1, 2]), None);
        assert_eq!(strict_plurality(&[1, 2, 2, 1, 3]), None);
    }
}
