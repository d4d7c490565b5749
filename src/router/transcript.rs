//! Serves the dialects whose reply is a list of parts, each of which opens, grows and closes.

use super::State;
use super::body::Body;
use super::connection::KeepsBody;
use super::failure::Failure;
use super::openai::Options;
use super::replies::{Replies, refused};
use super::sse::{self, Encoder, Frames};
use crate::TokenId;
use crate::backend::{Summary, Token};
use crate::engine::{Engine, GenerateRequest, Part, ReplyParser};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::Value;

pub trait Dialect: Sized + Send + 'static {
    /// Whether each event has a `sequence_number`.
    const NUMBERS_EVENTS: bool;
    /// Whether it keeps parts of the call, of any size, to repeat them in the reply.
    const KEEPS_BODY: bool = false;

    /// Sets the prompt, and the options that the dialect does not spell as OpenAI's chat does.
    fn read(json: &Value, request: &mut GenerateRequest) -> Result<Self, Failure>;

    /// The reply, as far as it has got.
    fn whole(&self, reply: &Transcript) -> Value;

    /// The events for a step, each with a `type`.
    fn events(&self, reply: &Transcript, step: Step) -> Vec<Value>;
}

/// A step concerns the transcript's last part.
pub enum Step<'a> {
    Begin,
    Open(&'a Part),
    Grow(&'a Part, &'a str),
    Close(&'a Part),
    End,
    Fail(Failure),
}

/// A reply so far.
pub struct Transcript {
    pub engine: Engine,
    /// Without a prefix.
    pub id: String,
    pub model: String,
    pub prompt_tokens: usize,
    pub tokens: Vec<TokenId>,
    pub parts: Vec<Part>,
    pub parser: ReplyParser,
    /// Present once the reply has ended.
    pub summary: Option<Summary>,
}

pub async fn respond<D: Dialect>(app: State, call: Request) -> Result<Response, Failure> {
    let engine = app.engine.clone();
    let read = async {
        let Body { json, cache_scope } = Body::read(call).await?;
        let options = Options::read(&json)?;
        let mut request = options.lone_request(engine.loaded(), cache_scope)?;
        Ok((D::read(&json, &mut request)?, options, request))
    };
    let (dialect, options, request) = read.await.map_err(refused)?;
    let mut replies = Replies::start(&engine, [request].into_iter()).await?;
    let mut reply = Transcript {
        id: format!("{:032x}", rand::random::<u128>()),
        model: options.model.unwrap_or_else(|| engine.loaded().name.clone()),
        prompt_tokens: replies.prompt_tokens,
        tokens: Vec::new(),
        parts: Vec::new(),
        parser: replies.parsers.remove(0),
        summary: None,
        engine,
    };
    if options.stream {
        let stream = sse::respond(replies, Stream { dialect, reply, sent: 0 });
        return Ok((D::KEEPS_BODY.then_some(Extension(KeepsBody)), stream).into_response());
    }
    let (headers, whole) = replies.finish().await?;
    reply.parts = reply.parser.parse(&whole[0].tokens, true);
    reply.tokens = whole[0].tokens.iter().map(|token| token.id).collect();
    reply.summary = Some(whole[0].summary);
    Ok((headers, Json(dialect.whole(&reply))).into_response())
}

struct Stream<D> {
    dialect: D,
    reply: Transcript,
    sent: usize,
}

impl<D: Dialect> Stream<D> {
    fn send(&mut self, frames: &mut Frames, events: Vec<Value>) {
        for mut event in events {
            if D::NUMBERS_EVENTS {
                event["sequence_number"] = self.sent.into();
            }
            self.sent += 1;
            frames.raw(&format!("event: {}\n", event["type"].as_str().unwrap_or_default()));
            frames.json(&event);
        }
    }

    fn of_last_part<'a>(&'a self, step: impl FnOnce(&'a Part) -> Step<'a>) -> Vec<Value> {
        let last = self.reply.parts.last();
        last.map_or(Vec::new(), |part| self.dialect.events(&self.reply, step(part)))
    }
}

impl<D: Dialect> Encoder for Stream<D> {
    fn begin(&mut self, frames: &mut Frames) {
        self.send(frames, self.dialect.events(&self.reply, Step::Begin));
    }

    fn token(&mut self, frames: &mut Frames, _: usize, token: &Token, summary: Option<&Summary>) {
        self.reply.tokens.push(token.id);
        for part in self.reply.parser.parse(std::slice::from_ref(token), summary.is_some()) {
            if self.reply.parts.last().is_none_or(|last| last.section != part.section) {
                self.send(frames, self.of_last_part(Step::Close));
                self.reply.parts.push(Part { section: part.section.clone(), text: String::new() });
                self.send(frames, self.of_last_part(Step::Open));
            }
            if !part.text.is_empty() {
                self.send(frames, self.of_last_part(|last| Step::Grow(last, &part.text)));
            }
            part.join(&mut self.reply.parts);
        }
        self.reply.summary = summary.copied();
    }

    fn end(&mut self, frames: &mut Frames, failure: Option<Failure>) {
        if failure.is_none() {
            self.send(frames, self.of_last_part(Step::Close));
        }
        self.send(frames, self.dialect.events(&self.reply, failure.map_or(Step::End, Step::Fail)));
    }
}
