//! The envelope of a reply, whole or streamed.

use super::completions::Echo;
use super::error::Error;
use super::options::Options;
use super::{Endpoint, Part};
use crate::backend::{FinishReason, Summary, Token};
use crate::decode::{self, Logprobs};
use crate::engine::{Engine, GenerateRequest};
use crate::router::failure::Failure;
use crate::router::replies::Reply;
use crate::router::sse::{Encoder, Frames};
use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use std::marker::PhantomData;
use std::{mem, slice};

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
struct Choice<Text, Scores> {
    index: usize,
    #[serde(flatten)]
    text: Text,
    logprobs: Option<Scores>,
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
    /// A prompt counts once for its `n` replies, as the one that computed it for the others saw it.
    fn of(summaries: &[Option<Summary>], n: usize) -> Usage {
        let prompts = summaries.chunks(n);
        let prompts =
            prompts.filter_map(|same| same.iter().flatten().min_by_key(|s| s.cached_tokens));
        let prompt_tokens = prompts.clone().map(|summary| summary.prompt_tokens).sum();
        let cached_tokens = prompts.map(|summary| summary.cached_tokens).sum();
        let completion_tokens = summaries.iter().flatten().map(|s| s.generated_tokens).sum();
        Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens },
        }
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
    has_logprobs: bool,
    n: usize,
    /// One for each reply, or none.
    echoes: Vec<Echo>,
    /// Of each reply that has ended.
    summaries: Vec<Option<Summary>>,
    /// TGI's client, which asks for the model `tgi`, needs the role in every chunk. OpenAI's would
    /// join them into one word.
    repeats_role: bool,
    /// The characters sent of each reply that has begun.
    sent: Vec<Option<usize>>,
    endpoint: PhantomData<E>,
}

impl<E: Endpoint> Writer<E> {
    pub fn new(
        engine: Engine,
        options: &Options,
        requests: &[GenerateRequest],
    ) -> Result<Writer<E>, Failure> {
        let model = options.model.as_ref().filter(|&name| name != "tgi");
        let echoed = requests.iter().filter(|request| request.score_prompt);
        let echoes =
            echoed.map(|request| Echo::new(&request.prompt, options.max_tokens() == Some(0)));
        Ok(Writer {
            id: format!("{}-{:032x}", E::ID_PREFIX, rand::random::<u128>()),
            created: jiff::Timestamp::now().as_second(),
            model: model.unwrap_or(&engine.loaded().name).clone(),
            streams: options.stream,
            include_usage: options.stream_options.include_usage == Some(true),
            has_logprobs: requests[0].logprobs != Logprobs::None,
            n: options.n(),
            echoes: echoes.collect::<Result<_, _>>()?,
            summaries: vec![None; requests.len()],
            repeats_role: options.model.as_deref() == Some("tgi"),
            sent: vec![None; requests.len()],
            endpoint: PhantomData,
            engine,
        })
    }

    pub fn whole(mut self, mut replies: Vec<Reply>) -> Response {
        for (echo, Reply { prompt, tokens, summary }) in self.echoes.iter().zip(&mut replies) {
            let prompt = echo.tokens(self.engine.vocab(), mem::take(prompt));
            *tokens = [&prompt, echo.sequel(tokens, summary)].concat();
        }
        self.summaries = replies.iter().map(|reply| Some(reply.summary)).collect();
        let texts: Vec<_> = replies.iter().map(Reply::text).collect();
        let choices = replies.iter().zip(&texts).enumerate().map(|(index, (reply, text))| {
            let Reply { tokens, summary, .. } = reply;
            self.choice(
                index,
                Piece { tokens, offset: 0, part: Part::Whole, text, summary: Some(summary) },
            )
        });
        Json(self.envelope(&choices.collect::<Vec<_>>(), Some(self.usage()))).into_response()
    }

    fn chunk(&mut self, frames: &mut Frames, index: usize, tokens: &[Token]) {
        let text: String = tokens.iter().map(|token| token.text.as_str()).collect();
        let summary = self.summaries[index].as_ref();
        if text.is_empty() && !self.has_logprobs && summary.is_none() {
            return;
        }
        let part = Part::Chunk { names_role: self.repeats_role || self.sent[index].is_none() };
        let offset = self.sent[index].unwrap_or(0);
        self.sent[index] = Some(offset + text.chars().count());
        let piece = Piece { tokens, offset, part, text: &text, summary };
        frames.json(&self.envelope(&[self.choice(index, piece)], None));
    }

    fn usage(&self) -> Usage {
        Usage::of(&self.summaries, self.n)
    }

    fn choice<'a>(&'a self, index: usize, piece: Piece<'a>) -> impl Serialize {
        Choice {
            index,
            text: E::text(piece.text, piece.part),
            logprobs: self.has_logprobs.then(|| E::logprobs(&self.engine, piece)),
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
    fn prompt(&mut self, frames: &mut Frames, index: usize, scores: Vec<decode::Choice>) {
        self.chunk(frames, index, &self.echoes[index].tokens(self.engine.vocab(), scores));
    }

    fn token(
        &mut self,
        frames: &mut Frames,
        index: usize,
        token: &Token,
        summary: Option<&Summary>,
    ) {
        self.summaries[index] = summary.copied();
        let tokens = match (self.echoes.get(index), &mut self.summaries[index]) {
            (Some(echo), Some(summary)) => echo.sequel(slice::from_ref(token), summary),
            _ => slice::from_ref(token),
        };
        self.chunk(frames, index, tokens);
    }

    fn end(&mut self, frames: &mut Frames, failure: Option<Failure>) {
        if let Some(failure) = failure {
            frames.json(&Error::from(failure).json());
        } else if self.include_usage {
            frames.json(&self.envelope::<()>(&[], Some(self.usage())));
        }
        frames.raw("data: [DONE]\n\n");
    }
}
