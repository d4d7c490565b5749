//! The engine's events and errors, in the shapes that TGI's router expects.

use crate::TokenId;
use crate::backend::{self, Event, GenerationError, Summary};
use crate::decode::{Choice, ChoiceError};
use crate::engine::{Engine, Error, Invalid};
use std::mem;

pub enum Response {
    Prefill(Vec<Token>),
    Token { token: Token, top_tokens: Vec<Token>, end: Option<End> },
}

pub struct Token {
    pub id: TokenId,
    pub text: String,
    /// NaN, which the router writes as `null`, if there is none.
    pub logprob: f32,
    pub special: bool,
}

pub struct End {
    pub text: String,
    pub seed: Option<u64>,
    pub summary: Summary,
}

pub(super) struct Writer<'a> {
    engine: &'a Engine,
    seed: Option<u64>,
    text: String,
}

impl<'a> Writer<'a> {
    pub fn new(engine: &'a Engine, seed: Option<u64>) -> Writer<'a> {
        Writer { engine, seed, text: String::new() }
    }

    pub fn response(&mut self, event: Event) -> Response {
        let (backend::Token { id, text, special, logprob, top }, summary) = match event {
            Event::Prompt(scores) => {
                let spell = |score: Choice| self.spelled(score.token, score.logprob);
                return Response::Prefill(scores.into_iter().map(spell).collect());
            }
            Event::Token(token) => (token, None),
            Event::End(token, summary) => (token, Some(summary)),
        };
        self.text += &text;
        let mut token = self.spelled(id, logprob);
        // A chat stream skips special tokens, so one that releases held text must not be marked.
        if !special || !text.is_empty() {
            (token.text, token.special) = (text, false);
        }
        let top_tokens =
            top.iter().map(|other| self.spelled(other.id, Some(other.logprob))).collect();
        let end = summary.map(|summary| End {
            text: mem::take(&mut self.text),
            seed: self.seed,
            summary,
        });
        Response::Token { token, top_tokens, end }
    }

    fn spelled(&self, id: TokenId, logprob: Option<f32>) -> Token {
        let (text, special) = (self.engine.spell(id).into(), self.engine.vocab().is_special(id));
        Token { id, text, logprob: logprob.unwrap_or(f32::NAN), special }
    }
}

/// An error, sorted by what the router can say.
pub enum Failure {
    Overloaded,
    TotalLength { limit: usize, prompt: usize, reply: usize },
    Grammar(String),
    Invalid(String),
    Generation(String),
}

impl Failure {
    /// The `err` label of `tgi_request_failure`.
    pub(super) fn label(&self) -> &'static str {
        match self {
            Failure::Overloaded => "overloaded",
            Failure::Generation(_) => "generation",
            _ => "validation",
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        match error {
            Error::Overloaded => Failure::Overloaded,
            Error::Invalid(Invalid::TotalLength { limit, prompt, reply }) => {
                Failure::TotalLength { limit, prompt, reply }
            }
            Error::Invalid(invalid) => {
                let cause = invalid.to_string();
                // The router puts these words back.
                let grammar = cause.strip_prefix("grammar is not valid: ").map(str::to_owned);
                grammar.map_or(Failure::Invalid(cause), Failure::Grammar)
            }
            Error::Generation(GenerationError::Choice(ChoiceError::Grammar(cause))) => {
                Failure::Grammar(cause)
            }
            Error::Generation(cause) => Failure::Generation(cause.to_string()),
            other => Failure::Generation(other.to_string()),
        }
    }
}
