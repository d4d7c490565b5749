//! A probability distribution over tokens, which filters narrow without sorting the vocabulary.

use super::ChoiceError;
use crate::TokenId;
use crate::kernels::{Isa, logits};
use std::cell::OnceCell;
use std::cmp::Ordering;

/// How far below the peak, in nats, each further pass over the vocabulary looks. Nearly all draws
/// are settled by the first or second.
const DEPTHS: [f32; 7] = [3.0, 6.0, 9.0, 12.0, 16.0, 24.0, f32::INFINITY];

/// Below this weight the curve of the sorted probabilities has no bend that matters.
const FLAT_TAIL: f32 = 1e-5;

#[derive(Clone, Copy)]
struct Candidate {
    token: TokenId,
    logit: f32,
    /// Its probability relative to that of the peak.
    weight: f32,
}

fn likelier_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

fn mass_of(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.weight)).sum()
}

/// Reorders `candidates`, in linear time, so that the shortest head in `order` that has `mass`
/// comes first and ends with its last member. Returns its length, which is at least 1.
fn select_mass(
    candidates: &mut [Candidate],
    mut mass: f64,
    order: impl Fn(&Candidate, &Candidate) -> Ordering,
) -> usize {
    let mut open = 0..candidates.len();
    while open.len() > 1 {
        let half = open.len() / 2;
        candidates[open.clone()].select_nth_unstable_by(half, &order);
        let front = mass_of(&candidates[open.start..][..half]);
        if front >= mass {
            open.end = open.start + half;
        } else {
            mass -= front;
            open.start += half;
        }
    }
    open.end
}

/// The softmax of a row of logits at some temperature.
pub struct Distribution<'a> {
    isa: Isa,
    logits: &'a [f32],
    peak: f32,
    /// The inverse of the temperature.
    sharpness: f32,
    /// The likeliest tokens, in no order: those down to `floor`.
    head: Vec<Candidate>,
    floor: f32,
    /// The depths still to search. A filter leaves none, and `head` is then all there is.
    depths: &'static [f32],
    mass: OnceCell<f64>,
}

impl<'a> Distribution<'a> {
    pub fn new(isa: Isa, logits: &'a [f32], temperature: f32) -> Result<Self, ChoiceError> {
        let peak = logits::peak(isa, logits);
        if !peak.is_finite() {
            return Err(ChoiceError::NoToken);
        }
        Ok(Distribution {
            isa,
            logits,
            peak,
            sharpness: temperature.recip().clamp(1e-30, 1e30),
            head: Vec::new(),
            floor: f32::INFINITY,
            depths: &DEPTHS,
            mass: OnceCell::new(),
        })
    }

    /// The vocabulary's.
    pub fn size(&self) -> usize {
        self.logits.len()
    }

    /// The `count` likeliest tokens, best first, or as many as are possible.
    pub fn best(&mut self, count: usize) -> Vec<TokenId> {
        self.search_until(|head| head.len() >= count);
        let mut best = self.head.clone();
        if count < best.len() {
            best.select_nth_unstable_by(count, likelier_first);
            best.truncate(count);
        }
        best.sort_unstable_by(likelier_first);
        best.iter().map(|candidate| candidate.token).collect()
    }

    /// The token at which the probabilities, added from the likeliest down, reach `share`.
    pub fn quantile(&mut self, share: f64) -> TokenId {
        let mass = self.search_share(share);
        let mut head = self.head.clone();
        let length = select_mass(&mut head, mass, likelier_first);
        head[length - 1].token
    }

    /// The log-probability of a token that no filter has removed.
    pub fn logprob(&self, token: TokenId) -> f32 {
        (self.logits[token as usize] - self.peak) * self.sharpness - self.mass().ln() as f32
    }

    /// Keeps the `count` likeliest tokens, and any that tie with the last of them.
    pub fn keep_top_k(&mut self, count: usize) {
        self.search_until(|head| head.len() >= count);
        if count < self.head.len() {
            let least = self.head.select_nth_unstable_by(count - 1, likelier_first).1.logit;
            self.head.retain(|candidate| candidate.logit >= least);
        }
        self.close();
    }

    /// Keeps the tokens before the place where the curve of the sorted probabilities has done
    /// `share` of its bending.
    pub fn keep_tail_free(&mut self, share: f32) {
        self.search_until(|head| head.iter().filter(|c| c.weight < FLAT_TAIL).count() >= 3);
        self.head.sort_unstable_by(likelier_first);
        let bend =
            |[a, b, c]: &[Candidate; 3]| f64::from(a.weight - 2.0 * b.weight + c.weight).abs();
        let mut left = f64::from(share) * self.head.array_windows().map(bend).sum::<f64>();
        let tail = self.head.array_windows().position(|three| {
            left -= bend(three);
            left < 0.0
        });
        self.head.truncate(tail.unwrap_or(usize::MAX).max(1));
        self.close();
    }

    /// Keeps the fewest tokens that together have `share` of the probability.
    pub fn keep_top_p(&mut self, share: f32) {
        let mass = self.search_share(share.into());
        let length = select_mass(&mut self.head, mass, likelier_first);
        self.head.truncate(length);
        self.close();
    }

    /// Keeps the tokens that have at least `share` of the likeliest one's probability.
    pub fn keep_min_p(&mut self, share: f32) {
        self.search_until(|head| head.iter().any(|candidate| candidate.weight < share));
        let likeliest = self.head.iter().map(|candidate| candidate.weight).fold(0.0, f32::max);
        self.head.retain(|candidate| candidate.weight >= share * likeliest);
        self.close();
    }

    /// Keeps the tokens whose surprise is nearest the entropy, up to `share` of the probability.
    pub fn keep_typical(&mut self, share: f32) {
        self.search_until(|_| false);
        let mass = mass_of(&self.head);
        // Surprise falls linearly with the logit, so the mean logit stands for the entropy.
        let weighted = self.head.iter().map(|c| f64::from(c.weight) * f64::from(c.logit));
        let mean = (weighted.sum::<f64>() / mass) as f32;
        let length = select_mass(&mut self.head, f64::from(share) * mass, |a, b| {
            (a.logit - mean).abs().total_cmp(&(b.logit - mean).abs()).then(a.token.cmp(&b.token))
        });
        self.head.truncate(length);
        self.close();
    }

    fn mass(&self) -> f64 {
        *self.mass.get_or_init(|| logits::mass(self.isa, self.logits, self.peak, self.sharpness))
    }

    /// Makes the head the whole distribution.
    fn close(&mut self) {
        self.depths = &[];
        self.mass = mass_of(&self.head).into();
    }

    /// Grows the head until it has `share` of the probability, and returns that mass.
    fn search_share(&mut self, share: f64) -> f64 {
        let mass = share * self.mass();
        self.search_until(|head| !head.is_empty() && mass_of(head) >= mass);
        mass
    }

    fn search_until(&mut self, enough: impl Fn(&[Candidate]) -> bool) {
        while let [depth, deeper @ ..] = self.depths
            && !enough(&self.head)
        {
            let floor = (self.peak - depth / self.sharpness).max(f32::MIN);
            logits::find(self.isa, self.logits, floor..self.floor, |token| {
                let logit = self.logits[token];
                let weight = ((logit - self.peak) * self.sharpness).exp();
                self.head.push(Candidate { token: token as TokenId, logit, weight });
            });
            (self.floor, self.depths) = (floor, deeper);
        }
    }
}
