//! OpenAI's chat and completions routes.

mod chat;
mod completions;
mod error;
mod options;
mod reply;

use super::body::Body;
use super::failure::Failure;
use super::replies::{Replies, refused};
use super::{State, sse};
use crate::decode::Logprobs;
use crate::engine::{Engine, Prompt};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use error::Error;
use options::Options;
use reply::{Piece, Writer};
use serde::Serialize;
use serde_json::Value;

/// What sets the two routes apart.
trait Endpoint: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply.
    const WHOLE: &str;
    /// The `object` of a stream's chunk.
    const CHUNK: &str;

    fn read(json: &Value) -> Result<(Vec<Prompt>, Logprobs), Failure>;

    /// The fields of a choice that hold its text.
    fn text(text: &str, part: Part) -> impl Serialize;

    fn logprobs<'a>(engine: &'a Engine, piece: Piece<'a>) -> impl Serialize;
}

/// Which part of a reply a choice holds.
#[derive(Clone, Copy)]
enum Part {
    Whole,
    Chunk { names_role: bool },
}

pub async fn chat(app: State, call: Request) -> Result<Response, Error> {
    respond::<chat::Chat>(app, call).await
}

/// The conversation in a chat call, for `/chat_tokenize`.
pub fn conversation(json: &Value) -> Result<crate::engine::Chat, Failure> {
    match chat::Chat::read(json)?.0.pop() {
        Some(Prompt::Chat(chat)) => Ok(chat),
        _ => unreachable!("a chat call has one conversation"),
    }
}

pub async fn completions(app: State, call: Request) -> Result<Response, Error> {
    respond::<completions::Completions>(app, call).await
}

async fn respond<E: Endpoint>(app: State, call: Request) -> Result<Response, Error> {
    let read = async {
        let Body { json, cache_scope } = Body::read(call).await?;
        let (prompts, logprobs) = E::read(&json)?;
        let (options, loaded) = (Options::read(&json)?, app.engine.loaded());
        options.check_count(prompts.len(), app.options.max_client_batch_size, loaded)?;
        let requests = options.requests(loaded, prompts, logprobs, cache_scope)?;
        Ok((options.stream, Writer::<E>::new(app.engine.clone(), &options, &requests)?, requests))
    };
    let (streams, writer, requests) = read.await.map_err(refused)?;
    let replies = Replies::start(&app.engine, requests).await?;
    if streams {
        return Ok(sse::respond(replies, writer));
    }
    let (headers, replies) = replies.finish().await?;
    Ok((headers, writer.whole(replies)).into_response())
}
