//! One sequence that its owner drives token by token.

use super::{Engine, Invalid, Loaded};
use crate::TokenId;
use crate::decode::{ChoiceError, Grammar, GrammarSource, Logprobs, Sampler, Sampling};
use crate::llama::{self, Context, ContextOptions, DecodeError, Row};
use std::sync::Arc;

/// Tokens in one pass through the model.
const ROWS: usize = 512;

/// Why a step failed. The sequence still has the tokens that it had, and can go on.
#[derive(Debug, thiserror::Error)]
pub enum SequenceError {
    #[error("only a model that is a decoder alone can be driven step by step")]
    NotDecoder,
    #[error("the sequence is empty: feed it a token first")]
    Empty,
    #[error("a sequence may have up to {0} tokens")]
    Full(usize),
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    Choice(#[from] ChoiceError),
    #[error(transparent)]
    Context(#[from] llama::Error),
    #[error(transparent)]
    Decode(#[from] DecodeError),
}

/// A prompt and its reply, driven token by token on the caller's thread. Its methods block.
///
/// It shares the engine's weights, and has a KV cache of its own. Tokens are computed only when
/// logits are needed, so several that are added in a row take one pass.
///
/// ```no_run
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let engine = tokenloom::blocking::Engine::open("model.gguf")?;
/// let mut sequence = engine.sequence()?;
/// sequence.feed(&engine.vocab().tokenize("One, two,", true, true))?;
/// sequence.logits()?[42] += 5.0;
/// println!("{}", engine.spell(sequence.sample()?));
/// # Ok(())
/// # }
/// ```
pub struct Sequence {
    loaded: Arc<Loaded>,
    context: Context,
    tokens: Vec<TokenId>,
    /// How many of the tokens the context has.
    computed: usize,
    /// After the last of those.
    logits: Vec<f32>,
    sampling: Sampling,
    /// At its start.
    grammar: Option<Grammar>,
    /// Of the reply, once one has begun.
    sampler: Option<Sampler>,
}

impl Engine {
    /// An empty sequence that samples greedily.
    pub fn sequence(&self) -> Result<Sequence, SequenceError> {
        let loaded = self.loaded.clone();
        if !loaded.model.generates_text() {
            return Err(SequenceError::NotDecoder);
        }
        let (cells, threads) = (loaded.fit.max_total_tokens.max(ROWS), loaded.fit.threads);
        let options = ContextOptions { cells, sequences: 1, rows: ROWS, threads };
        Ok(Sequence {
            context: Context::new(loaded.model.clone(), options)?,
            loaded,
            tokens: Vec::new(),
            computed: 0,
            logits: Vec::new(),
            sampling: Sampling::default(),
            grammar: None,
            sampler: None,
        })
    }
}

impl Sequence {
    /// Sets how tokens are chosen, and begins a new reply.
    pub fn configure(
        &mut self,
        sampling: Sampling,
        grammar: Option<GrammarSource>,
    ) -> Result<(), SequenceError> {
        self.loaded.check_sampling(&sampling)?;
        let compiled = grammar.map(|source| self.loaded.grammars.compile(source)).transpose()?;
        self.grammar = compiled.map(|compiled| compiled.grammar);
        (self.sampling, self.sampler) = (sampling, None);
        Ok(())
    }

    /// Adds tokens to the prompt. The reply so far joins it, and the grammar starts anew.
    pub fn feed(&mut self, tokens: &[TokenId]) -> Result<(), SequenceError> {
        self.loaded.check_ids(tokens)?;
        self.check_room(tokens.len())?;
        self.tokens.extend(tokens);
        self.sampler = None;
        Ok(())
    }

    /// The model's logit for each token that could come next. [`sample`](Self::sample) sees any
    /// change to them.
    pub fn logits(&mut self) -> Result<&mut [f32], SequenceError> {
        let last = self.tokens.len().checked_sub(1).ok_or(SequenceError::Empty)?;
        let row = |position| {
            let token = self.tokens[position];
            Row { token, sequence: 0, position, wants_logits: position == last }
        };
        let rows = Vec::from_iter((self.computed..=last).map(row));
        if let Err(error) = rows.chunks(ROWS).try_for_each(|rows| self.context.decode(rows)) {
            self.forget();
            return Err(error.into());
        }
        if let Some(last_row) = rows.len().checked_sub(1) {
            (*self.context.logits(last_row % ROWS)).clone_into(&mut self.logits);
        }
        self.computed = last + 1;
        Ok(&mut self.logits)
    }

    /// Chooses the reply's next token, and adds it. The reply is over once that token
    /// [ends generation](llama::Vocab::ends_generation).
    pub fn sample(&mut self) -> Result<TokenId, SequenceError> {
        self.check_room(1)?;
        let mut logits = self.logits()?.to_vec();
        let token = self.sampler().choose(&mut logits)?.token;
        self.tokens.push(token);
        Ok(token)
    }

    /// Adds a token of the caller's to the reply. The grammar must allow it, and penalties count it.
    pub fn accept(&mut self, token: TokenId) -> Result<(), SequenceError> {
        self.loaded.check_ids([&token])?;
        self.check_room(1)?;
        self.sampler().accept(token)?;
        self.tokens.push(token);
        Ok(())
    }

    /// Drops every token, and keeps the configuration.
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.sampler = None;
        self.forget();
    }

    /// The prompt, and the reply so far.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    fn sampler(&mut self) -> &mut Sampler {
        self.sampler.get_or_insert_with(|| {
            Sampler::new(self.sampling.clone(), Logprobs::None, self.grammar.clone(), &self.tokens)
        })
    }

    fn check_room(&self, more: usize) -> Result<(), SequenceError> {
        let limit = self.loaded.fit.max_total_tokens;
        if self.tokens.len() + more > limit { Err(SequenceError::Full(limit)) } else { Ok(()) }
    }

    fn forget(&mut self) {
        self.context.truncate(0, 0);
        self.computed = 0;
    }
}
