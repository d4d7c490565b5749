//! From a row of logits to the next piece of a reply: sampling, grammars, text and stop strings.

mod distribution;
mod grammar;
mod sampler;
#[cfg(test)]
mod tests;
mod text;

pub use grammar::{Grammar, GrammarCompiler, GrammarError, GrammarSource};
pub use sampler::{Choice, Draw, Logprobs, Penalties, Sampler, Sampling, Scored};
pub(crate) use text::ReplyText;
pub use text::Stops;

/// Why a reply cannot go on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ChoiceError {
    #[error("no token is possible: all are masked, or the model's logits are not numbers")]
    NoToken,
    #[error("the grammar cannot go on: {0}")]
    Grammar(String),
}
