//! Reads a call's JSON, with errors that name the field.

use super::access::caller;
use super::connection::Refused;
use super::failure::Failure;
use crate::backend::CacheScope;
use crate::engine;
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use serde::Deserialize;
use serde_json::Value;
use std::error::Error;
use std::iter;

/// serde_json's limit.
const MAX_DEPTH: usize = 127;

#[derive(Clone)]
pub struct Body {
    pub json: Value,
    /// Shared only by callers with the same key and `cache_salt`.
    pub cache_scope: CacheScope,
}

impl Body {
    pub async fn read(mut request: Request) -> Result<Body, Failure> {
        if let Some(body) = request.extensions_mut().remove() {
            return Ok(body);
        }
        let headers = request.headers();
        let caller = caller(headers);
        let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        // A page of another site can send other types without the browser asking us first.
        if !content_type.to_ascii_lowercase().starts_with(b"application/json") {
            let message = "Expected request with `Content-Type: application/json`";
            return Err(Failure::Body(StatusCode::UNSUPPORTED_MEDIA_TYPE, message.into()));
        }
        let bytes = Bytes::from_request(request, &()).await.map_err(unread)?;
        let text = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes);
        Body::new(serde_json::from_slice(text).map_err(unreadable)?, caller)
    }

    pub fn new(mut json: Value, caller: CacheScope) -> Result<Body, Failure> {
        tidy(&mut json);

        #[derive(Deserialize)]
        #[serde(expecting = "a JSON object")]
        struct Salted<'a> {
            cache_salt: Option<&'a str>,
        }
        let salt = parse::<Salted>(&json)?.cache_salt;
        Ok(Body { cache_scope: salted(caller, salt), json })
    }

    /// A call for another route's handler, which will [`read`](Body::read) this very body.
    pub fn forward(self) -> Request {
        let mut request = Request::default();
        request.extensions_mut().insert(self);
        request
    }
}

/// The empty key between them keeps a salt from standing for a key.
pub fn salted(caller: CacheScope, salt: Option<&str>) -> CacheScope {
    let salt = salt.filter(|salt| !salt.is_empty());
    salt.map_or(caller, |salt| caller.narrowed(&[]).narrowed(salt.as_bytes()))
}

fn unread(error: BytesRejection) -> Failure {
    let mut causes = iter::successors(error.source(), |&cause| cause.source());
    match causes.find_map(|cause| cause.downcast_ref()) {
        Some(Refused::Crowded) => engine::Error::Overloaded.into(),
        Some(heavy) => Failure::Body(StatusCode::PAYLOAD_TOO_LARGE, heavy.to_string()),
        None => Failure::Body(error.status(), error.body_text()),
    }
}

fn unreadable(error: serde_json::Error) -> Failure {
    if error.to_string().starts_with("recursion limit") {
        return Failure::invalid(format!("the body's nesting is over the limit of {MAX_DEPTH}"));
    }
    let message = format!("Failed to parse the request body as JSON: {error}");
    Failure::Body(StatusCode::BAD_REQUEST, message)
}

/// Clients send `null` for any option that is unset, and sliders send `100.0` for a count.
pub fn tidy(options: &mut Value) {
    let Some(options) = options.as_object_mut() else { return };
    options.retain(|_, value| !value.is_null());
    for value in options.values_mut() {
        if let Some(whole) = value.as_f64().filter(|&number| number == f64::from(number as i32)) {
            *value = (whole as i32).into();
        }
    }
}

pub fn parse<'a, T: Deserialize<'a>>(json: &'a Value) -> Result<T, Failure> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let message = format!("Failed to deserialize the JSON body into the target type: {error}");
        Failure::Body(StatusCode::UNPROCESSABLE_ENTITY, message)
    })
}

/// Options that would change a reply and that are not implemented, each with the values that
/// change nothing, besides `null` and what is empty. If none is listed, they are `false` and 0.
pub type Unsupported = [(&'static str, &'static [&'static str])];

/// What the users of other servers bring along, to any route.
pub const FOREIGN: &Unsupported = &[
    ("json_schema", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("structured_outputs", &[]),
    ("ignore_eos", &[]),
    ("min_tokens", &[]),
    ("min_new_tokens", &[]),
    ("stop_token_ids", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &[]),
    ("skip_special_tokens", &["true"]),
    // 0 asks for the prompt's own, without alternatives.
    ("prompt_logprobs", &["false"]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &[]),
    ("dry_multiplier", &[]),
    ("xtc_probability", &[]),
    ("top_n_sigma", &["-1", "0"]),
    ("min_keep", &["0", "1"]),
    ("n_probs", &[]),
    ("grammar_lazy", &[]),
];

pub fn refuse(options: &Value, unsupported: &Unsupported) -> Result<(), Failure> {
    for (name, harmless) in unsupported {
        let has_effect = match &options[name] {
            Value::Null => false,
            Value::Object(fields) => !fields.is_empty(),
            Value::Array(items) => !items.iter().all(|item| is_among(item, harmless)),
            value if harmless.is_empty() => value != "" && value != 0 && value != false,
            value => value != "" && !is_among(value, harmless),
        };
        if has_effect {
            return Err(Failure::unsupported(name));
        }
    }
    Ok(())
}

fn is_among(value: &Value, spellings: &[&str]) -> bool {
    spellings.contains(&value.to_string().trim_matches('"'))
}
