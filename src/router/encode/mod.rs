//! The routes that read texts and generate nothing. They fail in OpenAI's shape.

mod embeddings;
mod rerank;

pub use embeddings::embeddings;
pub use rerank::rerank;

use super::body::{self, Body, Unsupported};
use super::failure::Failure;
use super::replies::{Unanswered, counted, refused};
use super::{App, metrics};
use crate::engine::{self, Usage};
use axum::extract::Request;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::time::Instant;

/// Returns a call's options, and the model's name for its reply.
async fn read<T: DeserializeOwned>(
    app: &App,
    call: Request,
    unsupported: &Unsupported,
) -> Result<(T, String), Failure> {
    let read = async {
        let (Body { json, .. }, loaded) = (Body::read(call).await?, app.engine.loaded());
        body::refuse(&json, unsupported)?;
        let model = json["model"].as_str().unwrap_or(&loaded.name).to_owned();
        if loaded.adapters.contains(&model) {
            return Err(Failure::invalid("an adapter applies only to generation"));
        }
        Ok((body::parse(&json)?, model))
    };
    read.await.map_err(refused)
}

/// Counts and times a request to the engine.
async fn observed<T>(
    request: impl Future<Output = Result<T, engine::Error>>,
    usage: impl Fn(&T) -> Usage,
) -> Result<T, Failure> {
    let arrived = Instant::now();
    metrics::arrived(1);
    let mut unanswered = Unanswered(1);
    let outcome = request.await;
    unanswered.0 = 0;
    let answer = outcome.map_err(|error| counted(error.into(), 1))?;
    metrics::encoded(arrived, usage(&answer));
    Ok(answer)
}

fn usage(usage: Usage) -> Value {
    json!({"prompt_tokens": usage.tokens, "total_tokens": usage.tokens})
}
