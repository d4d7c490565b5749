//! The model as data, under llama-server's and vLLM's names where they have them.

pub mod facts;
pub mod next_token;
pub mod tokens;

use super::body::{self, Body};
use super::failure::Failure;
use super::tgi::Error;
use super::{App, State, openai};
use crate::engine::{Chat, Ending, Template};
use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::task;

/// It would put tokens before the prompt, whose text is not kept.
const STATE: (&str, &[&str]) = ("continue_state", &[]);

/// A token's bytes.
#[derive(Serialize)]
#[serde(untagged)]
enum Piece<'a> {
    Text(&'a str),
    /// They are not whole characters.
    Bytes(&'a [u8]),
}

impl<'a> From<&'a [u8]> for Piece<'a> {
    fn from(bytes: &'a [u8]) -> Piece<'a> {
        str::from_utf8(bytes).map_or(Piece::Bytes(bytes), Piece::Text)
    }
}

pub async fn apply_template(app: State, call: Request) -> Result<Response, Error> {
    let chat = conversation(&app, Body::read(call).await?.json)?;
    let prompt = app.engine.render(chat).await.map_err(Failure::from)?;
    write(move || Json(json!({"prompt": prompt})).into_response()).await
}

/// The conversation of a chat call that asks for no reply, and so may choose its template and end.
pub fn conversation(app: &App, mut json: Value) -> Result<Chat, Failure> {
    #[derive(Deserialize)]
    struct Rendering {
        chat_template: Option<String>,
        add_generation_prompt: Option<bool>,
        continue_final_message: Option<bool>,
    }
    let Rendering { chat_template, add_generation_prompt, continue_final_message } =
        body::parse(&json)?;
    let ending = match (add_generation_prompt, continue_final_message) {
        (None, None) => None,
        (Some(true), Some(true)) => {
            let cause = "`add_generation_prompt` and `continue_final_message` cannot both be true";
            return Err(Failure::invalid(cause));
        }
        (_, Some(true)) => Some(Ending::Continued),
        (Some(false), _) => Some(Ending::Closed),
        _ => Some(Ending::Reply),
    };
    let sandbox = app.options.sandbox.clone();
    if chat_template.is_some() && sandbox.is_none() {
        return Err(Failure::unsupported("chat_template"));
    }
    let template = chat_template.map(|source| Template { source, sandbox });
    body::refuse(&json, &[("documents", &[]), ("add_special_tokens", &[]), STATE])?;
    if let Some(fields) = json.as_object_mut() {
        fields.remove("add_generation_prompt");
        fields.remove("continue_final_message");
    }
    Ok(Chat { template, ending, ..openai::conversation(&json)? })
}

/// A reply can be many times the size of its call, and must not hold up the open streams.
pub async fn write(reply: impl FnOnce() -> Response + Send + 'static) -> Result<Response, Error> {
    // Its memory is counted only once it is written.
    static WRITERS: Semaphore = Semaphore::const_new(2);
    let writer = WRITERS.acquire().await;
    let task = task::spawn_blocking(move || {
        let _writer = writer;
        reply()
    });
    Ok(task.await.or(Err(Failure::Incomplete))?)
}
