//! What the model's file says: its metadata, its special tokens and its vocabulary.

use super::{Piece, write};
use crate::TokenId;
use crate::llama::Vocab;
use crate::router::State;
use crate::router::failure::Failure;
use crate::router::tgi::Error;
use axum::Json;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::borrow::Cow;

const MAX_PAGE: usize = 10_000;

#[derive(Serialize)]
struct Entry<'a> {
    id: TokenId,
    piece: Piece<'a>,
    token_str: Cow<'a, str>,
    special: bool,
    ends_generation: bool,
}

impl Entry<'_> {
    fn of(vocab: &Vocab, id: TokenId) -> Entry<'_> {
        Entry {
            id,
            piece: vocab.bytes(id).into(),
            token_str: String::from_utf8_lossy(vocab.spelling(id)),
            special: vocab.is_special(id),
            ends_generation: vocab.ends_generation(id),
        }
    }
}

pub async fn props(app: State) -> Json<Value> {
    let (model, vocab) = (app.engine.loaded(), app.engine.vocab());
    let spell = |token: Option<TokenId>| token.map(|token| app.engine.spell(token));
    let special = vocab.roles().map(|(role, id)| (role, json!(Entry::of(vocab, id))));
    Json(json!({
        "model_alias": model.name,
        "default_generation_settings": {"n_ctx": model.fit.max_total_tokens},
        "chat_template": model.chat_template().unwrap_or_default(),
        "bos_token": spell(vocab.bos()).unwrap_or_default(),
        "eos_token": spell(vocab.eos()).unwrap_or_default(),
        "n_vocab": vocab.size(),
        "special_tokens": Value::from_iter(special),
        "metadata": model.metadata,
    }))
}

/// A misspelled filter would list everything, so none is ignored.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Search {
    id: Option<TokenId>,
    piece: Option<String>,
    token_str: Option<String>,
    special: Option<bool>,
    #[serde(default)]
    offset: usize,
    limit: Option<usize>,
}

#[derive(Serialize)]
struct Page<'a> {
    total: usize,
    tokens: Vec<Entry<'a>>,
}

pub async fn vocab(
    app: State,
    search: Result<Query<Search>, QueryRejection>,
) -> Result<Response, Error> {
    let Query(search) = search.map_err(|error| Failure::invalid(error.body_text()))?;
    let Search { id, piece, token_str, special, offset, limit } = search;
    let limit = limit.unwrap_or(MAX_PAGE);
    if limit > MAX_PAGE {
        return Err(Failure::invalid(format!("`limit` must be <= {MAX_PAGE}")).into());
    }
    let permit = app.engine.permit().map_err(Failure::from)?;
    write(move || {
        let _permit = permit;
        let vocab = app.engine.vocab();
        let mut found = match piece {
            Some(piece) => Vec::from_iter(vocab.find(piece.as_bytes())),
            None => vocab.ids().collect(),
        };
        found.retain(|&token| {
            id.is_none_or(|id| id == token)
                && special.is_none_or(|special| special == vocab.is_special(token))
                && token_str.as_ref().is_none_or(|text| text.as_bytes() == vocab.spelling(token))
        });
        let page = found.iter().skip(offset).take(limit).map(|&id| Entry::of(vocab, id));
        Json(Page { total: found.len(), tokens: page.collect() }).into_response()
    })
    .await
}
