//! OpenAI's chat, completions and Responses routes.

mod chat;
mod completions;
mod error;
mod options;
mod reply;
mod responses;
mod tools;

pub use chat::conversation;
pub use error::Error;
pub use options::Options;

use super::body::Body;
use super::failure::Failure;
use super::replies::{Replies, refused};
use super::{State, sse, transcript};
use crate::decode::Logprobs;
use crate::engine::{Engine, Prompt};
use axum::extract::Request;
use axum::http::header::USER_AGENT;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use reply::{Piece, Writer};
use serde::Serialize;
use serde_json::Value;

/// What sets chat and completions apart.
trait Endpoint: Send + 'static {
    const ID_PREFIX: &str;
    /// The `object` of a whole reply.
    const WHOLE: &str;
    /// The `object` of a stream's chunk.
    const CHUNK: &str;
    /// Whether each prompt's last chunk has its `usage` unasked, as in TGI.
    const STREAMS_USAGE: bool = false;

    fn read(json: &Value) -> Result<(Vec<Prompt>, Logprobs), Failure>;

    /// The fields of a choice that hold its text.
    fn text(piece: Piece) -> impl Serialize;

    fn logprobs<'a>(engine: &'a Engine, piece: Piece<'a>) -> impl Serialize;
}

pub async fn chat(app: State, call: Request) -> Result<Response, Error> {
    respond::<chat::Chat>(app, call).await
}

pub async fn completions(app: State, call: Request) -> Result<Response, Error> {
    respond::<completions::Completions>(app, call).await
}

pub async fn responses(app: State, call: Request) -> Result<Response, Error> {
    Ok(transcript::respond::<responses::Responses>(app, call).await?)
}

/// Under `/v1`, clients expect a reason in OpenAI's shape.
pub async fn not_found(method: Method, uri: Uri) -> Response {
    let (status, path) = (StatusCode::NOT_FOUND, uri.path());
    if !path.starts_with("/v1/") {
        return status.into_response();
    }
    Error::from(Failure::Body(status, format!("Unknown route: {method} {path}"))).into_response()
}

fn is_openais_client(headers: &HeaderMap) -> bool {
    let agent = headers.get(USER_AGENT).and_then(|agent| agent.to_str().ok());
    headers.contains_key("x-stainless-lang") || agent.is_some_and(|agent| agent.contains("OpenAI"))
}

async fn respond<E: Endpoint>(app: State, call: Request) -> Result<Response, Error> {
    let is_openais = is_openais_client(call.headers());
    let read = async {
        let Body { json, cache_scope } = Body::read(call).await?;
        let (prompts, logprobs) = E::read(&json)?;
        let (options, loaded) = (Options::read(&json)?, app.engine.loaded());
        options.check_count(prompts.len(), app.admissible(app.options.max_client_batch_size))?;
        let common = options.common(loaded, logprobs, cache_scope)?;
        let writer = Writer::<E>::new(app.engine.clone(), &options, &common, &prompts, is_openais)?;
        Ok((options.stream, writer, options.requests(common, prompts)))
    };
    let (streams, mut writer, requests) = read.await.map_err(refused)?;
    let mut replies = Replies::start(&app.engine, requests).await?;
    writer.parsers.append(&mut replies.parsers);
    if streams {
        return Ok(sse::respond(replies, writer));
    }
    let (headers, replies) = replies.finish().await?;
    Ok((headers, writer.whole(replies)).into_response())
}
