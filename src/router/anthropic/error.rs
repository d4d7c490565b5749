//! Failures in Anthropic's shape, with its statuses.

use crate::engine::{self, Invalid};
use crate::router::failure::Failure;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub struct Error(Failure);

impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        Error(failure)
    }
}

impl Error {
    pub fn json(&self) -> Value {
        let kind = match self.0.status() {
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "api_error",
        };
        let message = match &self.0 {
            // Agents look for these words, and then shorten their history.
            Failure::Engine(engine::Error::Invalid(Invalid::PromptLength { limit, given })) => {
                format!("prompt is too long: {given} tokens > {limit} maximum")
            }
            // The engine does not know this dialect's name.
            stop @ Failure::Engine(engine::Error::Invalid(
                Invalid::StopCount { .. } | Invalid::StopLength { .. },
            )) => stop.to_string().replace("`stop`", "`stop_sequences`"),
            other => other.to_string(),
        };
        json!({"type": "error", "error": {"type": kind, "message": message}})
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.0.status() {
            StatusCode::UNPROCESSABLE_ENTITY => StatusCode::BAD_REQUEST,
            other => other,
        };
        (status, Json(self.json())).into_response()
    }
}
