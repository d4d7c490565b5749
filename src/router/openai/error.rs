//! Failures in OpenAI's shape, with statuses that its clients' retries understand.

use crate::engine::{self, Invalid};
use crate::router::failure::{Cause, Failure};
use axum::Json;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub struct Error(Failure);

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        let Failure::Engine(engine::Error::Invalid(invalid)) = &failure else {
            return Error(failure);
        };
        // The engine does not know this dialect's names.
        Error(match invalid {
            Invalid::Range { name: "max_new_tokens", rule } => {
                Failure::invalid(Invalid::Range { name: "max_tokens", rule })
            }
            Invalid::TopTokens { .. } => {
                Failure::invalid(format!("in `logprobs` or `top_logprobs`, {invalid}"))
            }
            Invalid::UnknownToken { .. } => {
                Failure::invalid(format!("in `prompt` or `logit_bias`, {invalid}"))
            }
            _ => failure,
        })
    }
}

impl Error {
    pub fn json(&self) -> Value {
        let kind = match self.0.cause() {
            Cause::Validation | Cause::Template => "invalid_request_error",
            Cause::Overloaded => "rate_limit_error",
            Cause::Generation | Cause::Incomplete => "server_error",
        };
        let code = match &self.0 {
            Failure::Engine(engine::Error::Invalid(
                Invalid::PromptLength { .. }
                | Invalid::TotalLength { .. }
                | Invalid::TextLength { .. }
                | Invalid::QueryLength { .. },
            )) => "context_length_exceeded",
            other => other.cause().label(),
        };
        json!({"error": {"message": self.0.to_string(), "type": kind, "param": null, "code": code}})
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.0.status(), Json(self.json())).into_response()
    }
}
