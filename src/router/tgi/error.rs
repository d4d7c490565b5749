//! Failures in TGI's shape and words, which its clients match on.

use crate::engine::{self, Invalid};
use crate::router::failure::{Cause, Failure};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub struct Error(Failure);

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        let Failure::Engine(engine::Error::Invalid(invalid)) = failure else {
            return Error(failure);
        };
        Error(Failure::Invalid(match invalid {
            Invalid::EmptyPrompt => "`inputs` cannot be empty".into(),
            Invalid::PromptLength { limit, given } => {
                format!("`inputs` must have less than {limit} tokens. Given: {given}")
            }
            Invalid::TotalLength { limit, prompt, reply } => format!(
                "`inputs` tokens + `max_new_tokens` must be <= {limit}. Given: {prompt} `inputs` \
                 tokens and {reply} `max_new_tokens`"
            ),
            Invalid::TopTokens { limit, given } => {
                format!("`top_n_tokens` must be >= 0 and <= {limit}. Given: {given}")
            }
            Invalid::UnknownAdapter(name) => format!("`adapter_id` {name:?} is not loaded"),
            other => other.to_string(),
        }))
    }
}

impl Error {
    pub fn json(&self) -> Value {
        let error_type = match self.0.cause() {
            Cause::Template => "template_error",
            Cause::Incomplete => "incomplete_generation",
            other => other.label(),
        };
        json!({"error": self.0.to_string(), "error_type": error_type})
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.0.cause() {
            Cause::Generation => StatusCode::FAILED_DEPENDENCY,
            _ => self.0.status(),
        };
        match self.0 {
            Failure::Body(_, plain_text) => (status, plain_text).into_response(),
            _ => (status, Json(self.json())).into_response(),
        }
    }
}
