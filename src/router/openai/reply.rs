//! The envelope of a reply, whole or streamed.

use super::Endpoint;
use super::completions::Echo;
use super::error::Error;
use super::options::Options;
use crate::backend::{FinishReason, Summary, Token};
use crate::decode::{self, Logprobs};
use crate::engine::{Engine, GenerateRequest, Part, Prompt, ReplyParser};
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
    pub parts: &'a [Part],
    /// `None` if this is the whole reply.
    pub chunk: Option<Chunk>,
    summary: Option<&'a Summary>,
}

/// What a chunk need not say again. TGI's client needs it all in every chunk, and OpenAI's would
/// join the repeats into one word.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub names_role: bool,
    /// Repeats the ids of calls, and spells out that there are none.
    pub is_for_tgi: bool,
    /// Calls that earlier chunks have named.
    pub named_calls: usize,
}

pub struct Writer<E> {
    /// One for each reply, once they have started.
    pub parsers: Vec<ReplyParser>,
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
    /// TGI's client asks for the model `tgi`. So does OpenAI's, in TGI's examples.
    is_tgi_client: bool,
    /// The characters sent of each reply that has begun.
    sent: Vec<Option<usize>>,
    endpoint: PhantomData<E>,
}

impl<E: Endpoint> Writer<E> {
    pub fn new(
        engine: Engine,
        options: &Options,
        common: &GenerateRequest,
        prompts: &[Prompt],
        is_openais_client: bool,
    ) -> Result<Writer<E>, Failure> {
        let model = options.model.as_ref().filter(|&name| name != "tgi");
        let (n, mut echoes) = (options.n(), Vec::new());
        for prompt in prompts.iter().filter(|_| common.score_prompt) {
            echoes.extend(std::iter::repeat_n(
                Echo::new(prompt, options.max_tokens() == Some(0))?,
                n,
            ));
        }
        Ok(Writer {
            parsers: Vec::new(),
            id: format!("{}-{:032x}", E::ID_PREFIX, rand::random::<u128>()),
            created: jiff::Timestamp::now().as_second(),
            model: model.unwrap_or(&engine.loaded().name).clone(),
            streams: options.stream,
            include_usage: options.stream_options.include_usage == Some(true),
            has_logprobs: common.logprobs != Logprobs::None,
            n,
            echoes,
            summaries: vec![None; prompts.len() * n],
            is_tgi_client: options.model.as_deref() == Some("tgi") && !is_openais_client,
            sent: vec![None; prompts.len() * n],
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
        let parsers = self.parsers.iter_mut().zip(&replies);
        let parts =
            Vec::from_iter(parsers.map(|(parser, reply)| parser.parse(&reply.tokens, true)));
        let choices = replies.iter().zip(&parts).enumerate().map(|(index, (reply, parts))| {
            let Reply { tokens, summary, .. } = reply;
            self.choice(
                index,
                Piece { tokens, offset: 0, parts, chunk: None, summary: Some(summary) },
            )
        });
        Json(self.envelope(&choices.collect::<Vec<_>>(), Some(self.usage()))).into_response()
    }

    fn chunk(&mut self, frames: &mut Frames, index: usize, tokens: &[Token]) {
        let summary = self.summaries[index].as_ref();
        let chunk = Chunk {
            names_role: self.is_tgi_client || self.sent[index].is_none(),
            is_for_tgi: self.is_tgi_client,
            named_calls: self.parsers[index].calls(),
        };
        let parts = &self.parsers[index].parse(tokens, summary.is_some());
        if parts.is_empty() && !self.has_logprobs && summary.is_none() {
            return;
        }
        let offset = self.sent[index].unwrap_or(0);
        self.sent[index] =
            Some(offset + tokens.iter().flat_map(|token| token.text.chars()).count());
        let piece = Piece { tokens, offset, parts, chunk: Some(chunk), summary };
        let siblings = &self.summaries[index - index % self.n..][..self.n];
        // A caller who asks for the total must not find it twice.
        let has_usage =
            E::STREAMS_USAGE && !self.include_usage && siblings.iter().all(Option::is_some);
        let usage = has_usage.then(|| Usage::of(siblings, self.n));
        frames.json(&self.envelope(&[self.choice(index, piece)], usage));
    }

    fn usage(&self) -> Usage {
        Usage::of(&self.summaries, self.n)
    }

    fn choice<'a>(&'a self, index: usize, piece: Piece<'a>) -> impl Serialize {
        Choice {
            index,
            text: E::text(piece),
            logprobs: self.has_logprobs.then(|| E::logprobs(&self.engine, piece)),
            finish_reason: piece.summary.map(|summary| match summary.finish_reason {
                FinishReason::Length => "length",
                _ if self.parsers[index].has_called() => "tool_calls",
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
    /// OpenAI's client needs several choices to open in order, each with an empty chunk.
    fn begin(&mut self, frames: &mut Frames) {
        if self.n == 1 {
            return;
        }
        let chunk =
            Some(Chunk { names_role: true, is_for_tgi: self.is_tgi_client, named_calls: 0 });
        let piece = Piece { tokens: &[], offset: 0, parts: &[], chunk, summary: None };
        for index in 0..self.sent.len() {
            self.sent[index] = Some(0);
            frames.json(&self.envelope(&[self.choice(index, piece)], None));
        }
    }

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
