//! Anthropic's Messages API.

mod error;
mod reply;
mod request;

use super::body::Body;
use super::failure::Failure;
use super::{State, state, transcript};
use crate::engine::Start;
use axum::Json;
use axum::extract::Request;
use axum::response::Response;
use error::Error;
use serde_json::{Value, json};

pub async fn messages(app: State, call: Request) -> Result<Response, Error> {
    Ok(transcript::respond::<reply::Messages>(app, call).await?)
}

pub async fn count_tokens(app: State, call: Request) -> Result<Json<Value>, Error> {
    let Body { json, cache_scope } = Body::read(call).await?;
    let chat = request::conversation(&json)?;
    let count = match state::options(&json)?.start {
        Some(Start::Continue(name)) => app.engine.count_continued(cache_scope, name, chat).await,
        _ => app.engine.tokenize_chat(chat).await.map(|prompt| prompt.tokens.len()),
    };
    Ok(Json(json!({"input_tokens": count.map_err(Failure::from)?})))
}
