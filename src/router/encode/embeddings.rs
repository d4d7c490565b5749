//! OpenAI's `/v1/embeddings`.

use crate::TokenId;
use crate::engine::{EmbedRequest, Input};
use crate::router::State;
use crate::router::body::Unsupported;
use crate::router::failure::Failure;
use crate::router::openai::Error;
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::task;

/// What the users of other servers bring along.
const UNSUPPORTED: &Unsupported = &[
    ("messages", &[]),
    ("truncate_prompt_tokens", &[]),
    ("truncation_direction", &["right", "Right"]),
    ("add_special_tokens", &["true"]),
    ("normalize", &["true"]),
    ("embd_normalize", &["2"]),
    ("embed_dtype", &["float32"]),
    ("prompt_name", &[]),
];

#[derive(Deserialize)]
struct Options {
    input: Inputs,
    #[serde(default)]
    encoding_format: Format,
    dimensions: Option<usize>,
    #[serde(default)]
    truncate: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of either")]
enum Inputs {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<TokenId>),
    TokenLists(Vec<Vec<TokenId>>),
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Float,
    Base64,
}

#[derive(Serialize)]
struct List {
    object: &'static str,
    data: Vec<Entry>,
    model: String,
    usage: Value,
}

#[derive(Serialize)]
struct Entry {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

impl Format {
    fn write(self, values: Vec<f32>) -> Vector {
        match self {
            Format::Float => Vector::Float(values),
            Format::Base64 => {
                let bytes = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}

pub async fn embeddings(app: State, call: Request) -> Result<Response, Error> {
    let (options, model) = super::read(&app, call, UNSUPPORTED).await?;
    let Options { input, encoding_format, dimensions, truncate } = options;
    let inputs = match input {
        Inputs::Text(text) => vec![Input::Text(text)],
        Inputs::Texts(texts) => texts.into_iter().map(Input::Text).collect(),
        Inputs::Tokens(tokens) => vec![Input::Tokens(tokens)],
        Inputs::TokenLists(lists) => lists.into_iter().map(Input::Tokens).collect(),
    };
    let request = app.engine.embed(EmbedRequest { inputs, truncate, dimensions });
    let answer = super::observed(request, |answer| answer.usage).await?;

    // Millions of numbers would hold up the streams on this thread.
    let write = task::spawn_blocking(move || {
        let vectors = answer.vectors.into_iter().map(|values| encoding_format.write(values));
        let entry = |(index, embedding)| Entry { object: "embedding", index, embedding };
        let (data, usage) = (vectors.enumerate().map(entry).collect(), super::usage(answer.usage));
        Json(List { object: "list", data, model, usage }).into_response()
    });
    Ok(write.await.or(Err(Failure::Incomplete))?)
}
