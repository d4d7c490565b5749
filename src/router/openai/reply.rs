//! The envelope of a reply, whole or streamed.

use super::error::Error;
use super::options::Options;
use super::{Endpoint, Part};
use crate::backend::{FinishReason, Summary, Token};
use crate::engine::Engine;
use crate::router::failure::Failure;
use crate::router::replies::Reply;
use crate::router::sse::{Encoder, Frames};
use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use std::marker::PhantomData;
use std::slice;

const FINGERPRINT: &str = concat!(env!("CARGO_PKG_NAME"), "-", env!("CARGO_PKG_VERSION"));

#[derive(Serialize)]
struct Envelope<'a, Choice> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    system_fingerprint: &'static str,
    choices: &'a [Choice],
    usage: Option<Usage>,
}

#[derive(Serialize)]
struct Choice<Text, Logprobs> {
    index: usize,
    #[serde(flatten)]
    text: Text,
    logprobs: Option<Logprobs>,
    finish_reason: Option<&'static str>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl Usage {
    fn add(&mut self, summary: &Summary) {
        self.prompt_tokens += summary.prompt_tokens;
        self.completion_tokens += summary.generated_tokens;
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
        self.prompt_tokens_details.cached_tokens += summary.cached_tokens;
    }
}

/// Some or all of one reply.
#[derive(Clone, Copy)]
pub struct Piece<'a> {
    pub tokens: &'a [Token],
    /// Characters in the reply's earlier tokens.
    pub offset: usize,
    part: Part,
    text: &'a str,
    summary: Option<&'a Summary>,
}

pub struct Writer<E> {
    engine: Engine,
    id: String,
    created: i64,
    model: String,
    streams: bool,
    include_usage: bool,
    usage: Usage,
    /// TGI's client, which asks for the model `tgi`, needs the role in every chunk. OpenAI's would
    /// join them into one word.
    repeats_role: bool,
    /// The characters sent of each reply that has begun.
    sent: Vec<Option<usize>>,
    endpoint: PhantomData<E>,
}

impl<E: Endpoint> Writer<E> {
    pub fn new(engine: Engine, options: &Options, prompts: usize) -> Writer<E> {
        let model = options.model.as_ref().filter(|&name| name != "tgi");
        Writer {
            id: format!("{}-{:032x}", E::ID_PREFIX, rand::random::<u128>()),
            created: jiff::Timestamp::now().as_second(),
            model: model.unwrap_or(&engine.loaded().name).clone(),
            streams: options.stream,
            include_usage: options.stream_options.include_usage == Some(true),
            usage: Usage::default(),
            repeats_role: options.model.as_deref() == Some("tgi"),
            sent: vec![None; prompts],
            endpoint: PhantomData,
            engine,
        }
    }

    pub fn whole(mut self, replies: &[Reply]) -> Response {
        replies.iter().for_each(|reply| self.usage.add(&reply.summary));
        let texts: Vec<_> = replies.iter().map(Reply::text).collect();
        let choices = replies.iter().zip(&texts).enumerate().map(|(index, (reply, text))| {
            let Reply { tokens, summary, .. } = reply;
            self.choice(
                index,
                Piece { tokens, offset: 0, part: Part::Whole, text, summary: Some(summary) },
            )
        });
        Json(self.envelope(&choices.collect::<Vec<_>>(), Some(self.usage))).into_response()
    }

    fn choice<'a>(&'a self, index: usize, piece: Piece<'a>) -> impl Serialize {
        Choice {
            index,
            text: E::text(piece.text, piece.part),
            logprobs: piece.tokens[0].logprob.map(|_| E::logprobs(&self.engine, piece)),
            finish_reason: piece.summary.map(|summary| match summary.finish_reason {
                FinishReason::Length => "length",
                FinishReason::EndOfGeneration | FinishReason::StopString => "stop",
            }),
        }
    }

    fn envelope<'a, C>(&'a self, choices: &'a [C], usage: Option<Usage>) -> Envelope<'a, C> {
        Envelope {
            id: &self.id,
            object: if self.streams { E::CHUNK } else { E::WHOLE },
            created: self.created,
            model: &self.model,
            system_fingerprint: FINGERPRINT,
            choices,
            usage,
        }
    }
}

impl<E: Endpoint> Encoder for Writer<E> {
    fn token(
        &mut self,
        frames: &mut Frames,
        index: usize,
        token: &Token,
        summary: Option<&Summary>,
    ) {
        summary.into_iter().for_each(|summary| self.usage.add(summary));
        if token.text.is_empty() && token.logprob.is_none() && summary.is_none() {
            return;
        }
        let part = Part::Chunk { names_role: self.repeats_role || self.sent[index].is_none() };
        let offset = self.sent[index].unwrap_or(0);
        self.sent[index] = Some(offset + token.text.chars().count());
        let piece =
            Piece { tokens: slice::from_ref(token), offset, part, text: &token.text, summary };
        frames.json(&self.envelope(&[self.choice(index, piece)], None));
    }

    fn end(&mut self, frames: &mut Frames, failure: Option<Failure>) {
        if let Some(failure) = failure {
            frames.json(&Error::from(failure).json());
        } else if self.include_usage {
            frames.json(&self.envelope::<()>(&[], Some(self.usage)));
        }
        frames.raw("data: [DONE]\n\n");
    }
}
