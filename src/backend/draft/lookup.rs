//! Guesses from a sequence's own text: what followed its last few tokens the time before.

use super::record::Record;
use crate::TokenId;

/// Matches of this length or more are trusted alike.
const LONGEST_MATCH: usize = 8;
/// How often a match of each length, from 1 up, goes on for another token in ordinary text.
const PRIOR_ODDS: [f32; LONGEST_MATCH] = [0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85];
/// A match of this length shows where a reply copies from. One that is as near as this to the
/// same place takes the copying up again after an edit, and is trusted as if it were that long.
const COPYING: usize = 4;
/// How far back a match is looked for.
const HORIZON: usize = 16_384;

/// An earlier place where the text read as it does now.
#[derive(Clone, Copy)]
struct Match {
    /// How many tokens back.
    distance: usize,
    length: usize,
}

/// One sequence's guesses. It scores them whether or not a step checked them, so it learns for
/// free that a reply has begun to copy, or has stopped.
#[derive(Default)]
pub struct Lookup {
    records: [Record; LONGEST_MATCH],
    /// The last match, and the sequence's length then.
    last: Option<(Match, usize)>,
    /// The distance at which it last copied.
    source: Option<usize>,
}

impl Lookup {
    /// Likely next tokens, each with the odds that it and all before it are right.
    pub fn guess(&mut self, tokens: &[TokenId]) -> impl Iterator<Item = (TokenId, f32)> {
        let found = self.follow(tokens).into_iter().chain(search(tokens, self.source)).rev();
        let found = found.max_by_key(|found| found.length);
        self.last = found.map(|found| (found, tokens.len()));

        let records = self.records;
        found.into_iter().flat_map(move |Match { distance, length }| {
            // A match that overlaps the end repeats.
            let next = tokens[tokens.len() - distance..].iter().cycle().zip(length..);
            next.scan(1.0, move |odds, (&token, length)| {
                let class = length.min(LONGEST_MATCH) - 1;
                *odds *= records[class].odds(PRIOR_ODDS[class]);
                Some((token, *odds))
            })
        })
    }

    /// Scores the last match on the tokens that have come since, and returns it if it still holds.
    fn follow(&mut self, tokens: &[TokenId]) -> Option<Match> {
        let (mut found, since) = self.last?;
        for position in since..tokens.len() {
            let right = tokens[position] == tokens[position - found.distance];
            self.records[found.length.min(LONGEST_MATCH) - 1].note(right);
            if !right {
                return None;
            }
            found.length += 1;
            if found.length > COPYING {
                self.source = Some(found.distance);
            }
        }
        Some(found)
    }
}

/// The longest match for the end of `tokens`; of equals, the latest.
fn search(tokens: &[TokenId], source: Option<usize>) -> Option<Match> {
    let tokens = &tokens[tokens.len().saturating_sub(HORIZON)..];
    let (last, earlier) = tokens.split_last()?;
    let ends = earlier.iter().enumerate().filter(|(_, token)| *token == last);
    let matches = ends.map(|(end, _)| {
        let pairs = tokens[..=end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
        let (distance, length) = (earlier.len() - end, pairs.take_while(|(a, b)| a == b).count());
        let resumes = source.is_some_and(|source| source.abs_diff(distance) <= COPYING);
        Match { distance, length: if resumes { length.max(COPYING) } else { length } }
    });
    matches.max_by_key(|found| found.length)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guesses(lookup: &mut Lookup, tokens: &[TokenId]) -> (Vec<TokenId>, Vec<f32>) {
        lookup.guess(tokens).take(4).unzip()
    }

    #[test]
    fn continues_the_longest_match() {
        let guess = |tokens| guesses(&mut Lookup::default(), tokens).0;
        assert_eq!(guess(&[1, 2, 3, 4, 5, 9, 2, 7, 1, 2]), [3, 4, 5, 9]);
        assert_eq!(guess(&[7, 1, 2, 1, 2]), [1, 2, 1, 2]);
        assert!(guess(&[1, 2, 3]).is_empty());
    }

    #[test]
    fn takes_up_copying_again_after_an_edit() {
        let tokens: Vec<TokenId> = (0..30).chain([11, 99]).chain(0..10).chain([77, 11]).collect();
        let mut lookup = Lookup::default();
        let last = (1..=tokens.len()).map(|end| guesses(&mut lookup, &tokens[..end]).0).last();
        assert_eq!(last.unwrap(), [12, 13, 14, 15]);
    }

    #[test]
    fn confidence_follows_the_record() {
        let last_odds = |tokens: Vec<TokenId>| {
            let mut lookup = Lookup::default();
            (1..=tokens.len()).map(|end| guesses(&mut lookup, &tokens[..end]).1).last().unwrap()
        };
        let copying = last_odds((0..60).chain(0..50).collect());
        let misleading = last_odds((10..60).flat_map(|fresh| [fresh, 1, 2]).collect());
        assert!(copying[3] > 0.85, "{copying:?}");
        assert!(misleading[0] < 0.1, "{misleading:?}");
    }
}
