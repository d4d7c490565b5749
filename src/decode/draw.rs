//! A random choice: the temperature, the filters, and mirostat's feedback.

use super::distribution::Distribution;
use crate::TokenId;
use crate::kernels::{Isa, logits};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use std::f32::consts::LOG2_E;

/// Mirostat 1 fits Zipf's law to so many tokens, as its paper and llama.cpp do.
const ZIPF_TOKENS: usize = 100;

/// A random choice. Its steps apply in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// With a token's position, it alone decides that token's random number.
    pub seed: u64,
    /// Above 0.
    pub temperature: f32,
    pub dynamic: Option<DynamicTemperature>,
    /// 0 is off.
    pub top_k: usize,
    /// Tail-free sampling. 1 is off.
    pub tfs_z: f32,
    /// 1 is off.
    pub top_p: f32,
    /// At most 1; 0 is off.
    pub min_p: f32,
    /// 1 is off.
    pub typical_p: f32,
    pub mirostat: Option<Mirostat>,
}

/// Lowers the temperature where the model is sure, and raises it where it is not.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DynamicTemperature {
    /// How far the temperature may move either way. It stops at 0.
    pub range: f32,
    /// Of the entropy, as a share of the most that the vocabulary allows.
    pub exponent: f32,
}

/// Narrows or widens each draw, to hold the reply's mean surprise at a target.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mirostat {
    pub version: MirostatVersion,
    /// The target, in bits.
    pub tau: f32,
    /// How much of each miss is made up for.
    pub eta: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MirostatVersion {
    /// Keeps as many tokens as would meet the bound on surprise under Zipf's law.
    One,
    /// Keeps the tokens that meet it.
    Two,
}

impl Draw {
    /// A draw from the model's own distribution.
    pub fn seeded(seed: u64) -> Draw {
        Draw {
            seed,
            temperature: 1.0,
            dynamic: None,
            top_k: 0,
            tfs_z: 1.0,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            mirostat: None,
        }
    }

    /// Whether it leaves the model's distribution as it is.
    pub fn is_plain(&self) -> bool {
        *self == Draw::seeded(self.seed)
    }

    pub(super) fn temperature_for(&self, isa: Isa, logits: &[f32]) -> f32 {
        let Some(DynamicTemperature { range, exponent }) = self.dynamic else {
            return self.temperature;
        };
        let entropy = logits::entropy(isa, logits, logits::peak(isa, logits));
        let doubt = (entropy as f32 / (logits.len() as f32).ln()).clamp(0.0, 1.0);
        let (least, most) = ((self.temperature - range).max(0.0), self.temperature + range);
        // `max` also makes a number of what is none.
        (least + (most - least) * doubt.powf(exponent)).max(0.0)
    }

    /// Mirostat moves `most_surprise`.
    pub(super) fn choose(
        &self,
        distribution: &mut Distribution,
        position: usize,
        most_surprise: &mut f32,
    ) -> TokenId {
        if self.top_k > 0 {
            distribution.keep_top_k(self.top_k);
        }
        if self.tfs_z < 1.0 {
            distribution.keep_tail_free(self.tfs_z);
        }
        if self.top_p < 1.0 {
            distribution.keep_top_p(self.top_p);
        }
        if self.min_p > 0.0 {
            distribution.keep_min_p(self.min_p.min(1.0));
        }
        if self.typical_p < 1.0 {
            distribution.keep_typical(self.typical_p);
        }
        if let Some(mirostat) = self.mirostat {
            mirostat.narrow(distribution, *most_surprise);
        }
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(position as u64);
        let token = distribution.quantile(random.random());
        if let Some(mirostat) = self.mirostat {
            *most_surprise = mirostat.next_bound(*most_surprise, distribution.logprob(token));
        }
        token
    }
}

impl Mirostat {
    /// With llama.cpp's defaults.
    pub fn new(version: MirostatVersion) -> Mirostat {
        Mirostat { version, tau: 5.0, eta: 0.1 }
    }

    pub(super) fn first_bound(self) -> f32 {
        2.0 * self.tau
    }

    /// After a draw that had this log-probability.
    pub(super) fn next_bound(self, most_surprise: f32, logprob: f32) -> f32 {
        most_surprise - self.eta * (-logprob * LOG2_E - self.tau)
    }

    pub(super) fn narrow(self, distribution: &mut Distribution, most_surprise: f32) {
        match self.version {
            MirostatVersion::One => {
                let (slope, size) = (zipf_exponent(distribution), distribution.size() as f32);
                let excess = slope - 1.0;
                let count = excess * most_surprise.exp2() / (1.0 - size.powf(-excess));
                distribution.keep_top_k((count.powf(slope.recip()) as usize).max(1));
            }
            MirostatVersion::Two => {
                let likeliest = distribution.best(1)[0];
                let least_surprise = -distribution.logprob(likeliest) * LOG2_E;
                distribution.keep_min_p((least_surprise - most_surprise).exp2().min(1.0));
            }
        }
    }
}

/// The least-squares fit of the falls in log-probability to the rises in log-rank.
fn zipf_exponent(distribution: &mut Distribution) -> f32 {
    let best = distribution.best(ZIPF_TOKENS);
    let (mut products, mut squares) = (0.0, 0.0);
    for (rank, &[token, next]) in (1u16..).zip(best.array_windows()) {
        let rise = f32::from(rank).recip().ln_1p();
        products += rise * (distribution.logprob(token) - distribution.logprob(next));
        squares += rise * rise;
    }
    products / squares
}
