//! From a row of logits to the next piece of a reply: sampling, grammars, text and stop strings.

mod distribution;
mod draw;
mod gbnf;
mod grammar;
mod pace;
mod penalties;
mod sampler;
#[cfg(test)]
mod tests;
mod text;

pub use draw::{Draw, DynamicTemperature, Mirostat, MirostatVersion};
pub use grammar::{Grammar, GrammarCompiler, GrammarError, GrammarSource};
pub use penalties::Penalties;
pub use sampler::{Choice, Logprobs, Sampler, Sampling, Scored};
pub(crate) use text::ReplyText;
pub use text::Stops;

/// Why a reply cannot go on.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ChoiceError {
    #[error("no token is possible: all are masked, or the model's logits are not numbers")]
    NoToken,
    #[error("the grammar cannot go on: {0}")]
    Grammar(String),
    #[error("the grammar does not allow token {0} here")]
    Forbidden(crate::TokenId),
}
