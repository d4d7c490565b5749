//! Why a request was not taken.

use super::ImageError;
use super::Task;
use crate::TokenId;
use crate::backend::GenerationError;
use crate::backend::state::StateError;
use crate::decode::GrammarError;
use std::fmt;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Model is overloaded")]
    Overloaded,
    #[error("Input validation error: {0}")]
    Invalid(#[from] Invalid),
    /// The model's chat template is missing or broken, or refuses the conversation.
    #[error("Template error: {0}")]
    Template(String),
    #[error(transparent)]
    State(#[from] StateError),
    #[error("Request failed during generation: {0}")]
    Generation(#[from] GenerationError),
    #[error("Request failed during validation")]
    Panicked,
}

/// What is wrong with a request. Where a message fits every dialect, it is TGI's.
#[derive(Debug, thiserror::Error)]
pub enum Invalid {
    #[error("`{name}` must be {rule}")]
    Range { name: &'static str, rule: &'static str },
    #[error("`stop` supports up to {limit} stop sequences. Given: {given}")]
    StopCount { limit: usize, given: usize },
    #[error("a `stop` sequence may have up to {limit} bytes. Given: {given}")]
    StopLength { limit: usize, given: usize },
    #[error("at most {limit} top log-probabilities are reported. Given: {given}")]
    TopTokens { limit: usize, given: usize },
    #[error("`truncate` must be strictly positive and less than {limit}. Given: {given}")]
    Truncate { limit: usize, given: usize },
    #[error("the prompt cannot be empty")]
    EmptyPrompt,
    #[error("the prompt may have up to {limit} tokens. Given: {given}")]
    PromptLength { limit: usize, given: Count },
    #[error(
        "the prompt and the reply may have up to {limit} tokens together. Given: {prompt} in the \
         prompt and {reply} for the reply"
    )]
    TotalLength { limit: usize, prompt: usize, reply: usize },
    #[error("this model cannot {task}; it can {able}")]
    Task { task: Task, able: String },
    #[error("this server has too little memory to {0} beside generating text")]
    NoMemory(Task),
    #[error("an encoder-decoder model cannot {0}")]
    EncoderDecoder(&'static str),
    #[error("`{list}` must have from 1 to {limit} texts. Given: {given}")]
    TextCount { list: &'static str, limit: usize, given: usize },
    #[error(
        "`{list}[{index}]` may have up to {limit} tokens, unless `truncate` is set. Given: {given}"
    )]
    TextLength { list: &'static str, index: usize, limit: usize, given: Count },
    #[error("`query` may have up to {limit} tokens, with the model's markers. Given: {given}")]
    QueryLength { limit: usize, given: Count },
    #[error("the tokens of `query` times the `documents` may come to {limit}. Given: {given}")]
    QueryCopies { limit: usize, given: usize },
    #[error("in `{list}[{index}]`, {cause}")]
    Item { list: &'static str, index: usize, cause: Box<Invalid> },
    #[error("a text cannot be empty")]
    EmptyText,
    #[error("`dimensions` must be from 1 to {limit}. Given: {given}")]
    Dimensions { limit: usize, given: usize },
    #[error("token id {id} is not in the vocabulary, which has {size} tokens")]
    UnknownToken { id: TokenId, size: usize },
    #[error("no adapter named {0:?} is loaded")]
    UnknownAdapter(String),
    #[error("{0}")]
    Tools(String),
    #[error("{0}")]
    State(&'static str),
    #[error(
        "a context shift must drop at least 1 token, and `keep` and `drop` may add up to {limit} \
         here. Given: {keep} and {drop}"
    )]
    Shift { keep: usize, drop: usize, limit: usize },
    #[error(
        "a reply may shift its context {most} times, which with this `drop` is {limit} tokens. \
         Given: {given}"
    )]
    Shifts { most: usize, limit: usize, given: usize },
    #[error("tokenizer error: {0}")]
    Tokenizer(String),
    #[error("grammar is not supported")]
    GrammarsDisabled,
    #[error("grammar is not valid: {what} is over the limit of {limit}")]
    GrammarSize { what: &'static str, limit: usize },
    #[error(transparent)]
    Image(#[from] ImageError),
    #[error(transparent)]
    Grammar(#[from] GrammarError),
}

impl Invalid {
    /// Fails on the first option whose rule, which is given in words, does not hold.
    pub(crate) fn check_ranges<const N: usize>(
        rules: [(&'static str, (bool, &'static str)); N],
    ) -> Result<(), Invalid> {
        let broken = rules.into_iter().find(|(_, (holds, _))| !holds);
        broken.map_or(Ok(()), |(name, (_, rule))| Err(Invalid::Range { name, rule }))
    }
}

/// A prompt's length in tokens. One that is far too long is not counted to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Count {
    pub tokens: usize,
    pub exact: bool,
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", if self.exact { "" } else { "over " }, self.tokens)
    }
}
