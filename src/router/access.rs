//! Who may call: holders of the API key, and pages of the listed origins.

use super::failure::in_any_dialect;
use crate::backend::CacheScope;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

/// A hash, which compares in constant time and shows nothing when it is printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApiKey(blake3::Hash);

impl ApiKey {
    pub fn new(key: impl AsRef<[u8]>) -> ApiKey {
        ApiKey(blake3::hash(key.as_ref()))
    }
}

/// The keys that a caller shows: as a bearer token, or in Anthropic's header.
fn credentials(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(AUTHORIZATION).map(|value| {
        let value = value.as_bytes();
        match value.split_at_checked("bearer ".len()) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"bearer ") => token,
            _ => value,
        }
    });
    bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes))
}

/// Saved states are filed under this, so it can never be derived in another way.
pub fn caller(headers: &HeaderMap) -> CacheScope {
    let mut keys = Vec::from_iter(credentials(headers).filter(|key| !key.is_empty()));
    // Some clients show their key in both headers.
    keys.dedup();
    keys.into_iter().fold(CacheScope::default(), CacheScope::narrowed)
}

/// Refuses a caller without the key, before the body is read.
pub async fn guard(State(key): State<Option<ApiKey>>, call: Request, next: Next) -> Response {
    if key.is_none_or(|key| credentials(call.headers()).any(|shown| ApiKey::new(shown) == key)) {
        return next.run(call).await;
    }
    let (message, kind) = ("The API key is missing or wrong", "authentication_error");
    let error = in_any_dialect(call.uri(), message, kind, "invalid_api_key");
    (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

/// Without origins it allows nothing, so browsers keep other sites' pages out.
pub fn cors(origins: &[HeaderValue]) -> CorsLayer {
    if origins.is_empty() {
        return CorsLayer::new();
    }
    let any = origins.iter().any(|origin| origin == "*");
    CorsLayer::new()
        .allow_origin(if any { AllowOrigin::any() } else { AllowOrigin::list(origins.to_vec()) })
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        // A wildcard would not cover `Authorization`.
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(Any)
}
