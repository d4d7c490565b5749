//! One sequence's sampler chain: penalties, bias, grammar, temperature, filters and the draw.

use super::distribution::Distribution;
use super::pace::Paced;
use super::penalties::History;
use super::{ChoiceError, Draw, Grammar, Mirostat, Penalties};
use crate::TokenId;
use crate::kernels::{Isa, logits};
use std::time::{Duration, Instant};

/// How each token is chosen. The default takes the likeliest, unchanged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampling {
    /// `None` is greedy.
    pub draw: Option<Draw>,
    pub penalties: Penalties,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(TokenId, f32)>,
}

impl Sampling {
    /// The same, with other random numbers.
    pub fn with_seed(self, seed: u64) -> Sampling {
        Sampling { draw: self.draw.map(|draw| Draw { seed, ..draw }), ..self }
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

/// Chooses the tokens of one reply.
pub struct Sampler {
    isa: Isa,
    sampling: Sampling,
    logprobs: Logprobs,
    grammar: Option<Paced>,
    /// Kept only if a penalty is on.
    history: Option<History>,
    /// Mirostat's μ. Only tokens of the reply move it, so no guess or preemption can.
    most_surprise: f32,
    position: usize,
    spent: Duration,
}

impl Sampler {
    pub fn new(
        sampling: Sampling,
        logprobs: Logprobs,
        grammar: Option<Grammar>,
        prompt: &[TokenId],
    ) -> Sampler {
        let mirostat = sampling.draw.and_then(|draw| draw.mirostat);
        Sampler {
            isa: Isa::best(),
            history: History::new(sampling.penalties, prompt),
            most_surprise: mirostat.map_or(0.0, Mirostat::first_bound),
            position: prompt.len(),
            spent: Duration::ZERO,
            sampling,
            logprobs,
            grammar: grammar.map(Paced::new),
        }
    }

    /// Chooses the next token. Leaves `logits` changed.
    pub fn choose(&mut self, logits: &mut [f32]) -> Result<Choice, ChoiceError> {
        self.timed(|sampler| sampler.run_chain(logits))
    }

    fn run_chain(&mut self, logits: &mut [f32]) -> Result<Choice, ChoiceError> {
        let own = matches!(self.logprobs, Logprobs::Model { .. }).then(|| logits.to_vec());
        self.adjust(logits)?;
        let draw = self.sampling.draw;
        let temperature = draw.map_or(1.0, |draw| draw.temperature_for(self.isa, logits));
        let mut distribution = Distribution::new(self.isa, logits, temperature)?;
        // Whether a forced token comes this way depends on the log-probabilities asked for, so it
        // must not move mirostat.
        let token = match draw.filter(|_| self.forced_token().is_none()) {
            Some(draw) => draw.choose(&mut distribution, self.position, &mut self.most_surprise),
            None => distribution.best(1)[0],
        };
        self.advance(token)?;
        Ok(match (self.logprobs, own) {
            (_, Some(own)) => self.score(&own, token)?,
            (Logprobs::Filtered { top }, _) => Choice::scored(token, &mut distribution, top),
            _ => Choice { token, logprob: None, top: Vec::new() },
        })
    }

    /// Takes a token that was chosen elsewhere. If the grammar forbids it, nothing changes.
    pub fn accept(&mut self, token: TokenId) -> Result<(), ChoiceError> {
        let allows = |grammar: &mut Paced| grammar.with(|grammar| grammar.allows(token));
        let is_allowed = self.grammar.as_mut().map_or(Ok(true), allows)?;
        if is_allowed { self.advance(token) } else { Err(ChoiceError::Forbidden(token)) }
    }

    /// False while another thread works on a slow grammar, which a choice would wait for.
    pub fn is_ready(&mut self) -> bool {
        self.grammar.as_mut().is_none_or(Paced::is_ready)
    }

    /// The time that its choices have taken.
    pub fn spent(&self) -> Duration {
        self.spent
    }

    /// What the model makes of a token that is given.
    pub fn score(&self, logits: &[f32], token: TokenId) -> Result<Choice, ChoiceError> {
        let top = match self.logprobs {
            Logprobs::Model { top } => top,
            _ => 0,
        };
        Ok(Choice::scored(token, &mut Distribution::new(self.isa, logits, 1.0)?, top))
    }

    /// A sampler that draws as this one will, to guess with another model's logits.
    pub fn twin(&self) -> Sampler {
        let sampling = Sampling { draw: self.sampling.draw, ..Sampling::default() };
        Sampler {
            position: self.position,
            most_surprise: self.most_surprise,
            ..Sampler::new(sampling, Logprobs::None, None, &[])
        }
    }

    /// The next token, if the grammar settles it and reporting it takes no logits.
    pub fn forced(&mut self) -> Result<Option<Choice>, ChoiceError> {
        let Some(token) = self.timed(Sampler::forced_token) else { return Ok(None) };
        let (logprob, top) = match self.logprobs {
            Logprobs::Model { .. } => return Ok(None),
            Logprobs::Filtered { top } => (Some(0.0), top.min(1)),
            Logprobs::None => (None, 0),
        };
        self.advance(token)?;
        Ok(Some(Choice { token, logprob, top: vec![Scored { id: token, logprob: 0.0 }; top] }))
    }

    fn adjust(&mut self, logits: &mut [f32]) -> Result<(), ChoiceError> {
        if let Some(history) = &self.history {
            history.penalize(logits);
        }
        for &(token, bias) in &self.sampling.logit_bias {
            logits[token as usize] += bias;
        }
        if let Some(grammar) = &mut self.grammar {
            logits::mask(self.isa, logits, grammar.with(Grammar::allowed)??.as_slice());
        }
        Ok(())
    }

    fn forced_token(&mut self) -> Option<TokenId> {
        self.grammar.as_mut()?.with(Grammar::forced).ok()?
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Sampler) -> T) -> T {
        let began = Instant::now();
        let result = work(self);
        self.spent += began.elapsed();
        result
    }

    fn advance(&mut self, token: TokenId) -> Result<(), ChoiceError> {
        self.position += 1;
        if let Some(history) = &mut self.history {
            history.push(token);
        }
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.accept(token))
    }
}
