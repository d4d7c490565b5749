//! The plain data that goes into a backend, and that comes out.

use super::state::{Restored, Save, StateError};
use super::{Shift, Shown};
use crate::TokenId;
use crate::decode::{Choice, ChoiceError, Grammar, Logprobs, Sampling, Scored, Stops};
use crate::llama::{DecodeError, ProjectorError};
use crate::schedule::Scope;
use std::time::{Duration, Instant};
use tokio::sync::OwnedSemaphorePermit;

/// A request that has been validated: the prompt is not empty, every token id is in the
/// vocabulary, and the prompt and `max_new_tokens` together fit the pool, unless it shifts.
#[derive(Default)]
pub struct Request {
    pub prompt: Vec<TokenId>,
    /// In the order that the prompt has their [tokens](super::Picture::tokens).
    pub images: Vec<Shown>,
    /// At least 1. An end-of-generation token counts.
    pub max_new_tokens: usize,
    pub sampling: Sampling,
    pub logprobs: Logprobs,
    /// Whether to begin with [`Event::Prompt`]. The prompt then bypasses the prefix cache.
    pub score_prompt: bool,
    /// The number of one of the model's adapters.
    pub adapter: Option<usize>,
    pub stops: Stops,
    pub grammar: Option<Grammar>,
    pub cache_scope: CacheScope,
    pub bypasses_cache: bool,
    pub restored: Option<Restored>,
    pub save: Option<Save>,
    pub shift: Option<Shift>,
    /// Held until the worker has let go of the request. This is what bounds the channel.
    pub permit: Option<OwnedSemaphorePermit>,
}

/// Requests share cached prefixes only within one scope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CacheScope(pub(super) Scope);

impl CacheScope {
    /// A scope inside this one, for those who agree on `key`. The key must hold all that sets
    /// callers apart, and all besides the tokens that changes what is computed.
    pub fn narrowed(self, key: &[u8]) -> CacheScope {
        CacheScope(blake3::keyed_hash(&self.0, key).into())
    }

    pub(super) fn with_adapter(self, adapter: Option<usize>) -> Scope {
        self.narrowed(&adapter.map_or(0, |adapter| adapter + 1).to_le_bytes()).0
    }
}

/// One for each token of a reply, after one for the prompt if that is to be scored.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The model's own log-probability of each token. The first has none.
    Prompt(Vec<Choice>),
    Token(Token),
    /// The last token.
    End(Token, Summary),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: TokenId,
    /// What the reply grows by. It lags the token while a character is unfinished or a stop string
    /// may have begun, and never spells a special token.
    pub text: String,
    pub special: bool,
    /// Present if the request asked for log-probabilities.
    pub logprob: Option<f32>,
    /// The likeliest alternatives, best first.
    pub top: Vec<Scored>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Length,
    EndOfGeneration,
    StopString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub finish_reason: FinishReason,
    pub prompt_tokens: usize,
    /// Of the prompt's tokens, those that came from the prefix cache or a saved state.
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    /// When the backend took the request.
    pub queued: Instant,
    /// When its first step began.
    pub started: Instant,
    /// What choosing its tokens took, the grammar's masks included.
    pub sampling: Duration,
}

/// Why one request failed. Others go on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GenerationError {
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error(transparent)]
    Image(#[from] ProjectorError),
    #[error(transparent)]
    Choice(#[from] ChoiceError),
    #[error(transparent)]
    Save(#[from] StateError),
    #[error("{0}")]
    Context(String),
    #[error("the model gave a value that is not a finite number")]
    NotFinite,
    #[error("the request is not valid: {0}")]
    Invalid(&'static str),
    #[error("the worker has stopped")]
    WorkerStopped,
}
