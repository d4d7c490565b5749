//! One sequence's sampler chain: penalties, bias, grammar, temperature, filters and the draw.

use super::distribution::Distribution;
use super::{ChoiceError, Grammar};
use crate::TokenId;
use crate::kernels::{Isa, logits};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use std::collections::HashMap;

/// How each token is chosen. The default takes the likeliest, unchanged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampling {
    /// `None` is greedy.
    pub draw: Option<Draw>,
    pub penalties: Penalties,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(TokenId, f32)>,
}

/// A random choice. The filters apply after the temperature, in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    /// With a token's position, it alone decides that token's random number.
    pub seed: u64,
    /// Above 0.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: usize,
    /// 1 is off.
    pub top_p: f32,
    /// At most 1; 0 is off.
    pub min_p: f32,
    /// 1 is off.
    pub typical_p: f32,
}

impl Draw {
    /// A draw from the model's own distribution.
    pub fn seeded(seed: u64) -> Draw {
        Draw { seed, temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, typical_p: 1.0 }
    }

    fn choose(&self, distribution: &mut Distribution, position: usize) -> TokenId {
        if self.top_k > 0 {
            distribution.keep_top_k(self.top_k);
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
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(position as u64);
        distribution.quantile(random.random())
    }
}

/// What lowers the logit of a token that has been seen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides it (or multiplies it, if negative) for a token in the prompt or reply. 1 is off.
    pub repetition: f32,
    /// TGI's frequency penalty: subtracted times the token's share of the prompt and reply.
    pub share: f32,
    /// OpenAI's: subtracted for each time that the reply has the token.
    pub frequency: f32,
    /// Subtracted if the reply has the token.
    pub presence: f32,
}

impl Default for Penalties {
    fn default() -> Penalties {
        Penalties { repetition: 1.0, share: 0.0, frequency: 0.0, presence: 0.0 }
    }
}

/// Which log-probabilities a reply reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Logprobs {
    #[default]
    None,
    /// The model's own, as OpenAI reports them, with so many alternatives for each token.
    Model { top: usize },
    /// Those after every step of sampling, as TGI reports them.
    Filtered { top: usize },
}

/// A token and its log-probability.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scored {
    pub id: TokenId,
    pub logprob: f32,
}

/// A token, and the likeliest ones for its place.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub token: TokenId,
    pub logprob: Option<f32>,
    pub top: Vec<Scored>,
}

impl Choice {
    fn scored(token: TokenId, distribution: &mut Distribution, top: usize) -> Choice {
        let best = distribution.best(top);
        let top = best.into_iter().map(|id| Scored { id, logprob: distribution.logprob(id) });
        Choice { token, logprob: Some(distribution.logprob(token)), top: top.collect() }
    }
}

#[derive(Clone, Copy, Default)]
struct Seen {
    anywhere: u32,
    in_reply: u32,
}

/// Chooses the tokens of one reply.
pub struct Sampler {
    isa: Isa,
    sampling: Sampling,
    logprobs: Logprobs,
    grammar: Option<Grammar>,
    /// Kept only if a penalty is on.
    seen: Option<HashMap<TokenId, Seen>>,
    position: usize,
}

impl Sampler {
    pub fn new(
        sampling: Sampling,
        logprobs: Logprobs,
        grammar: Option<Grammar>,
        prompt: &[TokenId],
    ) -> Sampler {
        let seen = (sampling.penalties != Penalties::default()).then(|| {
            let mut seen = HashMap::<_, Seen>::new();
            prompt.iter().for_each(|&token| seen.entry(token).or_default().anywhere += 1);
            seen
        });
        Sampler { isa: Isa::best(), sampling, logprobs, grammar, seen, position: prompt.len() }
    }

    /// Chooses the next token. Leaves `logits` changed.
    pub fn choose(&mut self, logits: &mut [f32]) -> Result<Choice, ChoiceError> {
        let own = matches!(self.logprobs, Logprobs::Model { .. }).then(|| logits.to_vec());
        self.adjust(logits)?;
        let temperature = self.sampling.draw.map_or(1.0, |draw| draw.temperature);
        let mut distribution = Distribution::new(self.isa, logits, temperature)?;
        let token = match self.sampling.draw {
            Some(draw) => draw.choose(&mut distribution, self.position),
            None => distribution.best(1)[0],
        };
        self.accept(token)?;
        Ok(match (self.logprobs, own) {
            (_, Some(own)) => self.score(&own, token)?,
            (Logprobs::Filtered { top }, _) => Choice::scored(token, &mut distribution, top),
            _ => Choice { token, logprob: None, top: Vec::new() },
        })
    }

    /// What the model makes of a token that is given.
    pub fn score(&self, logits: &[f32], token: TokenId) -> Result<Choice, ChoiceError> {
        let top = match self.logprobs {
            Logprobs::Model { top } => top,
            _ => 0,
        };
        Ok(Choice::scored(token, &mut Distribution::new(self.isa, logits, 1.0)?, top))
    }

    /// A sampler that draws as this one would at `position`, to guess with another model's logits.
    pub fn twin(&self, position: usize) -> Sampler {
        let sampling = Sampling { draw: self.sampling.draw, ..Sampling::default() };
        Sampler { position, ..Sampler::new(sampling, Logprobs::None, None, &[]) }
    }

    /// The next token, if the grammar settles it and reporting it takes no logits.
    pub fn forced(&mut self) -> Result<Option<Choice>, ChoiceError> {
        let Some(token) = self.grammar.as_mut().and_then(Grammar::forced) else { return Ok(None) };
        let (logprob, top) = match self.logprobs {
            Logprobs::Model { .. } => return Ok(None),
            Logprobs::Filtered { top } => (Some(0.0), top.min(1)),
            Logprobs::None => (None, 0),
        };
        self.accept(token)?;
        Ok(Some(Choice { token, logprob, top: vec![Scored { id: token, logprob: 0.0 }; top] }))
    }

    fn adjust(&mut self, logits: &mut [f32]) -> Result<(), ChoiceError> {
        let Penalties { repetition, share, frequency, presence } = self.sampling.penalties;
        for (&token, seen) in self.seen.iter().flatten() {
            let logit = &mut logits[token as usize];
            *logit = if *logit < 0.0 { *logit * repetition } else { *logit / repetition };
            *logit -= share * seen.anywhere as f32 / self.position as f32
                + frequency * seen.in_reply as f32
                + presence * seen.in_reply.min(1) as f32;
            *logit = logit.clamp(f32::MIN, f32::MAX);
        }
        for &(token, bias) in &self.sampling.logit_bias {
            logits[token as usize] += bias;
        }
        if let Some(grammar) = &mut self.grammar {
            logits::mask(self.isa, logits, grammar.allowed()?.as_slice());
        }
        Ok(())
    }

    fn accept(&mut self, token: TokenId) -> Result<(), ChoiceError> {
        self.position += 1;
        if let Some(seen) = &mut self.seen {
            let seen = seen.entry(token).or_default();
            seen.anywhere += 1;
            seen.in_reply += 1;
        }
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.accept(token))
    }
}
