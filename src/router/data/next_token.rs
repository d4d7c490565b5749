//! What the model expects after a prompt.

use super::{Piece, conversation};
use crate::TokenId;
use crate::engine::{self, GenerateRequest, Invalid, Prompt};
use crate::router::body::{self, Body, Unsupported};
use crate::router::failure::Failure;
use crate::router::replies::{Replies, refused};
use crate::router::tgi::Error;
use crate::router::{App, State, state};
use axum::Json;
use axum::extract::Request;
use serde::Deserialize;
use serde_json::{Value, json};
use std::num::NonZeroUsize;

const DEFAULT_COUNT: usize = 10;
/// The probabilities are the model's own.
const UNSUPPORTED: &Unsupported = &[
    ("temperature", &["1"]),
    ("top_k", &["0", "-1"]),
    ("top_p", &["1"]),
    ("min_p", &[]),
    ("typical_p", &["1"]),
    ("tfs_z", &["1"]),
    ("dynatemp_range", &[]),
    ("mirostat", &[]),
    ("repetition_penalty", &["1"]),
    ("repeat_penalty", &["1"]),
    ("frequency_penalty", &[]),
    ("presence_penalty", &[]),
    ("logit_bias", &[]),
    ("grammar", &[]),
    ("response_format", &[]),
    ("post_sampling_probs", &[]),
];

#[derive(Deserialize)]
struct Call {
    prompt: Option<Input>,
    n_probs: Option<NonZeroUsize>,
    adapter_id: Option<String>,
    /// As in a chat, it selects an adapter only if it names a loaded one.
    model: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of token ids")]
enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
}

pub async fn respond(app: State, call: Request) -> Result<Json<Value>, Error> {
    let request = Body::read(call).await.and_then(|body| read(&app, body)).map_err(refused)?;
    let replies = Replies::start(&app.engine, [request].into_iter()).await.map_err(reword)?;
    let (_, replies) = replies.finish().await?;
    let top = replies.into_iter().flat_map(|reply| reply.tokens).flat_map(|token| token.top);
    let tokens = top.map(|token| {
        let (id, logprob) = (token.id, token.logprob);
        let piece = Piece::from(app.engine.vocab().bytes(id));
        json!({"id": id, "piece": piece, "logprob": logprob, "prob": logprob.exp()})
    });
    Ok(Json(json!({"tokens": Value::from_iter(tokens)})))
}

fn read(app: &App, Body { mut json, cache_scope }: Body) -> Result<GenerateRequest, Failure> {
    let Call { prompt, n_probs, adapter_id, model } = body::parse(&json)?;
    // Only here is it not foreign.
    json.get_mut("n_probs").map(Value::take);
    body::refuse(&json, UNSUPPORTED)?;
    body::refuse(&json, body::FOREIGN)?;
    let state = state::options(&json)?;
    json.get_mut("continue_state").map(Value::take);
    let prompt = match (prompt, json.get("messages").is_some()) {
        (Some(Input::Text(text)), false) => Prompt::Text(text),
        (Some(Input::Tokens(tokens)), false) => Prompt::Tokens(tokens),
        (None, true) => Prompt::Chat(conversation(app, json)?),
        _ => return Err(Failure::invalid("give one of `prompt` and `messages`")),
    };
    let loaded = app.engine.loaded();
    let adapter = adapter_id.filter(|name| !name.is_empty());
    let adapter = adapter.or(model.filter(|name| loaded.adapters.contains(name)));
    let top = n_probs.map_or(DEFAULT_COUNT.min(loaded.limits.max_top_n_tokens), NonZeroUsize::get);
    let request = GenerateRequest { adapter, cache_scope, state, ..GenerateRequest::new(prompt) };
    Ok(request.for_next_tokens(top))
}

/// TGI's words would name its own fields.
fn reword(failure: Failure) -> Failure {
    match failure {
        Failure::Engine(engine::Error::Invalid(Invalid::TopTokens { limit, given })) => {
            Failure::invalid(format!("`n_probs` must be <= {limit}. Given: {given}"))
        }
        Failure::Engine(engine::Error::Invalid(invalid)) => Failure::invalid(invalid),
        other => other,
    }
}
