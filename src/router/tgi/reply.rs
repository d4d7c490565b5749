//! Replies in TGI's shapes, whole and streamed.

use super::error::Error;
use super::request::Shown;
use crate::backend::{FinishReason, Summary, Token};
use crate::decode::{Choice, Scored};
use crate::engine::Engine;
use crate::router::failure::Failure;
use crate::router::replies::Reply;
use crate::router::sse::{Encoder, Frames};
use serde::Serialize;
use std::borrow::Cow;

#[derive(Serialize)]
pub struct Generation<'a> {
    pub generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details<Tokens<'a>>>,
}

#[derive(Serialize)]
struct StreamEvent<'a> {
    index: usize,
    token: WireToken<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<WireToken<'a>>,
    generated_text: Option<&'a str>,
    details: Option<Details<InputLength>>,
}

#[derive(Serialize)]
struct Details<More> {
    finish_reason: &'static str,
    generated_tokens: usize,
    seed: Option<u64>,
    cached_tokens: usize,
    #[serde(flatten)]
    more: More,
}

#[derive(Serialize)]
struct Tokens<'a> {
    prefill: Vec<PromptToken<'a>>,
    tokens: Vec<WireToken<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<Sequence<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<WireToken<'a>>>,
}

/// A reply that was not the best.
#[derive(Serialize)]
struct Sequence<'a> {
    generated_text: String,
    #[serde(flatten)]
    details: Details<Tokens<'a>>,
}

#[derive(Serialize)]
struct PromptToken<'a> {
    id: u32,
    text: Cow<'a, str>,
    logprob: Option<f32>,
}

#[derive(Serialize)]
struct InputLength {
    input_length: usize,
}

#[derive(Serialize)]
struct WireToken<'a> {
    id: u32,
    text: Cow<'a, str>,
    logprob: Option<f32>,
    special: bool,
}

pub struct Writer {
    pub engine: Engine,
    pub shown: Shown,
}

/// The index of the reply whose tokens are likeliest on average.
pub fn best(replies: &[Reply]) -> usize {
    let mean = |index: &usize| {
        let tokens = &replies[*index].tokens;
        tokens.iter().filter_map(|token| token.logprob).sum::<f32>() / tokens.len() as f32
    };
    (0..replies.len()).max_by(|a, b| mean(a).total_cmp(&mean(b))).unwrap_or(0)
}

impl Writer {
    pub fn whole<'a>(&'a self, replies: &'a [Reply]) -> Generation<'a> {
        let best = best(replies);
        let others = replies.iter().enumerate().filter(|&(index, _)| index != best);
        let others = others.filter_map(|(index, reply)| {
            let details = self.whole_details(index, reply, Vec::new())?;
            Some(Sequence { generated_text: self.text(reply), details })
        });
        let details = self.whole_details(best, &replies[best], others.collect());
        Generation { generated_text: self.text(&replies[best]), details }
    }

    fn text(&self, reply: &Reply) -> String {
        self.shown.prefix.clone() + &reply.text()
    }

    fn whole_details<'a>(
        &'a self,
        index: usize,
        reply: &'a Reply,
        best_of_sequences: Vec<Sequence<'a>>,
    ) -> Option<Details<Tokens<'a>>> {
        let prefill = reply.prompt.iter().map(|&Choice { token: id, logprob, .. }| PromptToken {
            id,
            text: self.engine.spell(id),
            logprob,
        });
        let top_tokens = reply.tokens.iter().map(|token| self.top_tokens(token));
        self.details(index, &reply.summary, || Tokens {
            prefill: prefill.collect(),
            tokens: reply.tokens.iter().map(|token| self.token(token)).collect(),
            best_of_sequences,
            top_tokens: top_tokens.filter(|top| !top.is_empty()).collect(),
        })
    }

    fn details<T>(
        &self,
        index: usize,
        summary: &Summary,
        more: impl FnOnce() -> T,
    ) -> Option<Details<T>> {
        self.shown.details.then(|| Details {
            finish_reason: match summary.finish_reason {
                FinishReason::Length => "length",
                FinishReason::EndOfGeneration => "eos_token",
                FinishReason::StopString => "stop_sequence",
            },
            generated_tokens: summary.generated_tokens,
            seed: self.shown.seeds.get(index).copied(),
            cached_tokens: summary.cached_tokens,
            more: more(),
        })
    }

    fn token<'a>(&'a self, token: &'a Token) -> WireToken<'a> {
        let &Token { id, special, logprob, .. } = token;
        let text = if special { self.engine.spell(id) } else { token.text.as_str().into() };
        WireToken { id, text, logprob, special }
    }

    fn top_tokens(&self, token: &Token) -> Vec<WireToken<'_>> {
        let wire = |&Scored { id, logprob }| WireToken {
            id,
            text: self.engine.spell(id),
            logprob: Some(logprob),
            special: self.engine.vocab().is_special(id),
        };
        token.top.iter().map(wire).collect()
    }
}

pub struct Stream {
    writer: Writer,
    text: String,
    tokens: usize,
}

impl Stream {
    pub fn new(writer: Writer) -> Stream {
        Stream { text: writer.shown.prefix.clone(), tokens: 0, writer }
    }
}

impl Encoder for Stream {
    fn token(&mut self, frames: &mut Frames, _: usize, token: &Token, summary: Option<&Summary>) {
        self.text += &token.text;
        self.tokens += 1;
        frames.json(&StreamEvent {
            index: self.tokens,
            token: self.writer.token(token),
            top_tokens: self.writer.top_tokens(token),
            generated_text: summary.map(|_| self.text.as_str()),
            details: summary.and_then(|summary| {
                self.writer
                    .details(0, summary, || InputLength { input_length: summary.prompt_tokens })
            }),
        });
    }

    fn end(&mut self, frames: &mut Frames, failure: Option<Failure>) {
        if let Some(failure) = failure {
            frames.json(&Error::from(failure).json());
        }
    }
}
