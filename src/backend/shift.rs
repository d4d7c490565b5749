//! Context shift: a sequence that has filled its context drops some of its tokens, and goes on.
//!
//! What is left is computed again, like any prompt. Moving cells instead would be faster, but they
//! would remember what was dropped, and move for every sequence that shares them.

use std::ops::Range;

/// Each time a sequence has `at` tokens, it keeps the first `keep` and drops the next `drop`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shift {
    pub keep: usize,
    pub drop: usize,
    pub at: usize,
}

impl Shift {
    /// Whether a shift drops something, and leaves the last token.
    pub fn is_possible(self) -> bool {
        self.drop > 0 && self.keep.saturating_add(self.drop) < self.at
    }

    /// What a sequence of this length must drop now, in as many shifts as it takes.
    pub fn due(self, length: usize) -> Option<Range<usize>> {
        let shifts = length.checked_sub(self.at)? / self.drop + 1;
        Some(self.keep..self.keep + shifts * self.drop)
    }
}
