//! Why a call failed. Each dialect gives this its own shape.

use crate::backend::GenerationError;
use crate::backend::state::StateError;
use crate::decode::ChoiceError;
use crate::engine::{Error, Invalid};
use axum::Json;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::response::Response;
use serde_json::{Value, json};
use std::fmt::Display;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The body is not JSON of the right types.
    #[error("{1}")]
    Body(StatusCode, String),
    /// A rule of the dialect is broken.
    #[error("Input validation error: {0}")]
    Invalid(String),
    #[error(transparent)]
    Engine(#[from] Error),
    /// The worker died in the middle of a reply.
    #[error("Incomplete generation")]
    Incomplete,
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Failure {
        Failure::Engine(invalid.into())
    }
}

impl Failure {
    pub fn invalid(cause: impl Display) -> Failure {
        Failure::Invalid(cause.to_string())
    }

    pub fn unsupported(option: impl Display) -> Failure {
        Failure::Invalid(format!("`{option}` is not supported"))
    }

    pub fn status(&self) -> StatusCode {
        match (self, self.cause()) {
            (Failure::Body(status, _), _) => *status,
            (Failure::Engine(Error::State(StateError::Missing(_))), _) => StatusCode::NOT_FOUND,
            (_, Cause::Validation | Cause::Template) => StatusCode::UNPROCESSABLE_ENTITY,
            (_, Cause::Overloaded) => StatusCode::TOO_MANY_REQUESTS,
            (_, Cause::Generation | Cause::Incomplete) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    pub fn cause(&self) -> Cause {
        match self {
            Failure::Body(..) | Failure::Invalid(_) | Failure::Engine(Error::Invalid(_)) => {
                Cause::Validation
            }
            // The caller's grammar has proved too complex, and a retry would fail as well.
            Failure::Engine(Error::Generation(GenerationError::Choice(ChoiceError::Grammar(
                _,
            )))) => Cause::Validation,
            Failure::Engine(
                Error::State(error) | Error::Generation(GenerationError::Save(error)),
            ) => {
                if matches!(error, StateError::Io { .. }) {
                    Cause::Generation
                } else {
                    Cause::Validation
                }
            }
            Failure::Engine(Error::Template(_)) => Cause::Template,
            Failure::Engine(Error::Overloaded) => Cause::Overloaded,
            Failure::Engine(Error::Generation(_)) => Cause::Generation,
            Failure::Engine(Error::Panicked) | Failure::Incomplete => Cause::Incomplete,
        }
    }
}

/// The body of a refusal that is made before a call has reached its dialect.
pub fn in_any_dialect(uri: &Uri, message: &str, kind: &str, code: &str) -> Json<Value> {
    Json(if uri.path().starts_with("/v1/") {
        // OpenAI's shape and Anthropic's at once.
        let error = json!({"message": message, "type": kind, "param": null, "code": code});
        json!({"type": "error", "error": error})
    } else {
        json!({"error": message, "error_type": kind})
    })
}

/// Asks for the shortest wait there is: a place is free as soon as any request ends.
pub fn advise_retry(mut reply: Response) -> Response {
    if reply.status() == StatusCode::TOO_MANY_REQUESTS {
        reply.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    reply
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Validation,
    Template,
    Overloaded,
    Generation,
    Incomplete,
}

impl Cause {
    /// The `err` label of `tgi_request_failure`.
    pub fn label(self) -> &'static str {
        match self {
            Cause::Validation => "validation",
            Cause::Template => "template",
            Cause::Overloaded => "overloaded",
            Cause::Generation => "generation",
            Cause::Incomplete => "incomplete",
        }
    }
}
