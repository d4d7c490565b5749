//! Text to tokens and back.

use super::{Piece, STATE, conversation, write};
use crate::TokenId;
use crate::engine::Specials;
use crate::router::State;
use crate::router::body::{self, Body};
use crate::router::failure::Failure;
use crate::router::tgi::{self, Error};
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

#[derive(Deserialize)]
struct Tokenize {
    /// llama-server's, which adds no special tokens unless it is asked to.
    content: Option<String>,
    /// vLLM's, which does.
    prompt: Option<String>,
    #[serde(alias = "add_special_tokens")]
    add_special: Option<bool>,
    parse_special: Option<bool>,
    #[serde(default)]
    with_pieces: bool,
    #[serde(default)]
    return_token_strs: bool,
}

#[derive(Serialize)]
struct Tokens<'a> {
    tokens: Vec<Token<'a>>,
    count: usize,
    max_model_len: usize,
    token_strs: Option<Vec<Cow<'a, str>>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Token<'a> {
    Id(TokenId),
    WithPiece { id: TokenId, piece: Piece<'a> },
}

/// Answers in the dialect whose name for the text the call has.
pub async fn tokenize(app: State, call: Request) -> Result<Response, Error> {
    let body = Body::read(call).await?;
    body::refuse(&body.json, &[STATE])?;
    let has = |name: &&str| body.json.get(name).is_some();
    let texts = ["content", "prompt", "messages"].into_iter().filter(has).count();
    if has(&"inputs") || texts == 0 {
        return tgi::tokenize::text(app, body.forward()).await;
    } else if texts > 1 {
        return Err(Failure::invalid("give one of `content`, `prompt` and `messages`").into());
    }
    let Tokenize { content, prompt, add_special, parse_special, with_pieces, return_token_strs } =
        body::parse(&body.json)?;
    let add = add_special.unwrap_or(prompt.is_some());
    let tokenized = match content.or(prompt) {
        Some(text) => {
            let specials = Specials { add, parse: parse_special.unwrap_or(true) };
            app.engine.tokenize_with(text, specials).await
        }
        None if add || parse_special.is_some() => {
            let cause = "with `messages`, the template alone decides on special tokens";
            return Err(Failure::invalid(cause).into());
        }
        None => app.engine.tokenize_chat(conversation(&app, body.json)?).await,
    };
    let tokens = tokenized.map_err(Failure::from)?.tokens;
    write(move || {
        let (vocab, ids) = (app.engine.vocab(), tokens.iter().map(|&(id, _)| id));
        let token = |id| match with_pieces {
            true => Token::WithPiece { id, piece: vocab.bytes(id).into() },
            false => Token::Id(id),
        };
        let spelled = ids.clone().map(|id| String::from_utf8_lossy(vocab.spelling(id)));
        let reply = Tokens {
            tokens: ids.map(token).collect(),
            count: tokens.len(),
            max_model_len: app.engine.loaded().fit.max_total_tokens,
            token_strs: return_token_strs.then(|| spelled.collect()),
        };
        Json(reply).into_response()
    })
    .await
}

#[derive(Deserialize)]
struct Detokenize {
    tokens: Vec<TokenId>,
    #[serde(default)]
    skip_special_tokens: bool,
    #[serde(default)]
    with_bytes: bool,
}

/// llama-server's name for the text, and vLLM's.
#[derive(Serialize)]
struct Text<'a> {
    content: &'a str,
    prompt: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<&'a [u8]>,
}

pub async fn detokenize(app: State, call: Request) -> Result<Response, Error> {
    let call: Detokenize = body::parse(&Body::read(call).await?.json)?;
    let permit = app.engine.permit().map_err(Failure::from)?;
    let bytes = app.engine.detokenize(&call.tokens, call.skip_special_tokens);
    let bytes = bytes.map_err(Failure::from)?;
    write(move || {
        let _permit = permit;
        let text = &String::from_utf8_lossy(&bytes);
        let bytes = call.with_bytes.then_some(&*bytes);
        Json(Text { content: text, prompt: text, bytes }).into_response()
    })
    .await
}
