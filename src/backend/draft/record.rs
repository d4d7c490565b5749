//! How often a source of guesses has been right of late.

/// The prior counts as this many observations.
const PRIOR_WEIGHT: f32 = 4.0;
/// What is left of an observation after each later one.
const MEMORY: f32 = 0.97;

#[derive(Clone, Copy, Default)]
pub struct Record {
    right: f32,
    all: f32,
}

impl Record {
    pub fn note(&mut self, right: bool) {
        self.right = self.right * MEMORY + f32::from(u8::from(right));
        self.all = self.all * MEMORY + 1.0;
    }

    /// Drifts back to the prior, so that a source that has been given up gets another try.
    pub fn fade(&mut self) {
        *self = Record { right: self.right * MEMORY, all: self.all * MEMORY };
    }

    /// The chance that the next guess is right.
    pub fn odds(self, prior: f32) -> f32 {
        (self.right + prior * PRIOR_WEIGHT) / (self.all + PRIOR_WEIGHT)
    }
}
