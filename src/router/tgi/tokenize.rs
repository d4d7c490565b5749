//! `/tokenize` and `/chat_tokenize`.

use super::error::Error;
use super::request::Call;
use crate::engine::Tokenized;
use crate::router::State;
use crate::router::body::Body;
use crate::router::data::{conversation, write};
use crate::router::failure::Failure;
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

#[derive(Serialize)]
struct Token<'a> {
    id: u32,
    text: &'a str,
    start: usize,
    stop: usize,
}

#[derive(Serialize)]
struct Templated<'a> {
    tokenize_response: Vec<Token<'a>>,
    templated_text: &'a str,
}

pub async fn text(app: State, call: Request) -> Result<Response, Error> {
    let Call { inputs, parameters, .. } = Call::read(Body::read(call).await?)?;
    let prompt = app.engine.tokenize(inputs, parameters.truncate).await.map_err(Failure::from)?;
    write(move || Json(tokens(&prompt)).into_response()).await
}

pub async fn chat(app: State, call: Request) -> Result<Response, Error> {
    let chat = conversation(&app, Body::read(call).await?.json)?;
    let prompt = app.engine.tokenize_chat(chat).await.map_err(Failure::from)?;
    write(move || {
        let reply = Templated { tokenize_response: tokens(&prompt), templated_text: &prompt.text };
        Json(reply).into_response()
    })
    .await
}

fn tokens(Tokenized { text, tokens }: &Tokenized) -> Vec<Token<'_>> {
    let tokens = tokens.iter().cloned();
    tokens
        .map(|(id, span)| Token { id, start: span.start, stop: span.end, text: &text[span] })
        .collect()
}
