//! Anthropic's Messages API.

mod error;
mod reply;
mod request;

use super::body::Body;
use super::failure::Failure;
use super::{State, transcript};
use axum::Json;
use axum::extract::Request;
use axum::response::Response;
use error::Error;
use serde_json::{Value, json};

pub async fn messages(app: State, call: Request) -> Result<Response, Error> {
    Ok(transcript::respond::<reply::Messages>(app, call).await?)
}

pub async fn count_tokens(app: State, call: Request) -> Result<Json<Value>, Error> {
    let chat = request::conversation(&Body::read(call).await?.json)?;
    let prompt = app.engine.tokenize_chat(chat).await.map_err(Failure::from)?;
    Ok(Json(json!({"input_tokens": prompt.tokens.len()})))
}
