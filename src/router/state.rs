//! The routes for saved states and the prefix cache, and the fields that any generation may have.

use super::State;
use super::access::caller;
use super::body::{self, salted};
use super::failure::Failure;
use super::tgi::Error;
use crate::backend::state::{StateError, StateInfo};
use crate::backend::{CacheScope, CacheStatus};
use crate::engine::{self, ContextShift, Start, StateOptions};
use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, Query};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::UNIX_EPOCH;

const FIELDS: [&str; 5] =
    ["restore_state", "continue_state", "save_state", "cache_prompt", "context_shift"];

/// Reads the top level of a body.
pub fn options(json: &Value) -> Result<StateOptions, Failure> {
    #[derive(Deserialize)]
    struct Fields {
        restore_state: Option<String>,
        continue_state: Option<String>,
        save_state: Option<String>,
        cache_prompt: Option<bool>,
        context_shift: Option<ContextShift>,
    }
    let fields: Fields = body::parse(json)?;
    if fields.restore_state.is_some() && fields.continue_state.is_some() {
        return Err(Failure::invalid("give `restore_state` or `continue_state`, not both"));
    }
    Ok(StateOptions {
        start: fields
            .restore_state
            .map(Start::Restore)
            .or(fields.continue_state.map(Start::Continue)),
        save: fields.save_state,
        bypasses_cache: fields.cache_prompt == Some(false),
        shift: fields.context_shift,
    })
}

/// Refuses the fields in an object where they would do nothing.
pub fn refuse_misplaced(json: &Value) -> Result<(), Failure> {
    match FIELDS.iter().find(|&&field| !json[field].is_null()) {
        Some(field) => Err(Failure::invalid(format!("`{field}` belongs beside the prompt"))),
        None => Ok(()),
    }
}

/// Whose states and cache a call without a body means.
pub struct Caller(CacheScope);

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Error;

    async fn from_request_parts(call: &mut Parts, _: &S) -> Result<Caller, Error> {
        // A misspelt salt would mean someone else's states.
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Salt {
            cache_salt: Option<String>,
        }
        let Query(Salt { cache_salt }) =
            Query::try_from_uri(&call.uri).map_err(Failure::invalid)?;
        Ok(Caller(salted(caller(&call.headers), cache_salt.as_deref())))
    }
}

pub struct Refusal(engine::Error);

impl<E: Into<engine::Error>> From<E> for Refusal {
    fn from(error: E) -> Refusal {
        Refusal(error.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let is_off = matches!(self.0, engine::Error::State(StateError::Off));
        let error = Error::from(Failure::from(self.0));
        if is_off { (StatusCode::NOT_FOUND, error).into_response() } else { error.into_response() }
    }
}

type Name = Result<Path<String>, PathRejection>;

pub async fn list(app: State, Caller(scope): Caller) -> Result<Json<Value>, Refusal> {
    let states = app.engine.states(scope).await?;
    Ok(Json(json!({"states": Value::from_iter(states.iter().map(describe))})))
}

pub async fn show(app: State, Caller(scope): Caller, name: Name) -> Result<Json<Value>, Refusal> {
    let (state, ids) = app.engine.state(scope, &name.or(Err(StateError::Name))?).await?;
    let text = Vec::from_iter(ids.iter().flat_map(|&id| app.engine.vocab().bytes(id)).copied());
    let mut json = describe(&state);
    (json["text"], json["ids"]) = (String::from_utf8_lossy(&text).into(), ids.into());
    Ok(Json(json))
}

pub async fn delete(app: State, Caller(scope): Caller, name: Name) -> Result<StatusCode, Refusal> {
    app.engine.delete_state(scope, &name.or(Err(StateError::Name))?).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn cache(app: State, Caller(scope): Caller) -> Result<Json<CacheStatus>, Refusal> {
    Ok(Json(app.engine.cache_status(scope).await?))
}

pub async fn clear_cache(app: State, Caller(scope): Caller) -> Result<Json<CacheStatus>, Refusal> {
    Ok(Json(app.engine.clear_cache(scope).await?))
}

fn describe(StateInfo { name, bytes, saved, contents }: &StateInfo) -> Value {
    let saved_at = saved.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let mut json = json!({"name": name, "bytes": bytes, "saved_at": saved_at});
    match contents {
        Ok(it) => (json["tokens"], json["has_cells"]) = (it.tokens.into(), it.has_cells.into()),
        Err(error) => json["error"] = error.to_string().into(),
    }
    json
}
