//! The HTTP API. Each dialect turns its wire format into the engine's requests, and events back.

mod access;
mod anthropic;
mod body;
mod connection;
mod content;
mod conversation;
mod data;
mod docs;
mod encode;
mod failure;
mod front;
mod grammar;
mod metrics;
mod openai;
mod replies;
mod sse;
mod state;
mod status;
mod tgi;
mod transcript;

pub use access::ApiKey;
pub use connection::{ConnectionLimits, serve};
pub use front::Front;
pub use metrics::Metrics;

use crate::engine::Engine;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::HeaderValue;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::{get, post};
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Options {
    /// Bytes in a request's body. `None` follows whether the model takes images.
    pub payload_limit: Option<usize>,
    /// Choices in an OpenAI request, and instances in a Vertex one.
    pub max_client_batch_size: usize,
    /// Replies that a request may pick the best of.
    pub max_best_of: usize,
    /// What every `POST`, and every call about states, the cache or the vocabulary, must show.
    pub api_key: Option<ApiKey>,
    /// The origins whose pages may call, or `*`.
    pub cors_origins: Vec<HeaderValue>,
    /// Replaces what the `x-compute-type` header says.
    pub compute_type: Option<HeaderValue>,
    /// Vertex AI's own path for `/vertex`.
    pub predict_route: Option<String>,
    /// Vertex AI's own path for `/health`.
    pub health_route: Option<String>,
    /// The [program](crate::engine::Template::sandbox) that renders callers' templates. Without it
    /// they are refused.
    pub sandbox: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            payload_limit: None,
            max_client_batch_size: 32,
            max_best_of: 2,
            compute_type: None,
            predict_route: None,
            health_route: None,
            sandbox: None,
            api_key: None,
            cors_origins: Vec::new(),
        }
    }
}

/// What all handlers share.
struct App {
    engine: Engine,
    options: Options,
}

impl App {
    /// More replies than the engine ever admits at once are no overload that a retry could outlast.
    fn admissible(&self, replies: usize) -> usize {
        replies.min(self.engine.loaded().limits.max_concurrent_requests.get())
    }
}

type State = axum::extract::State<Arc<App>>;

/// The routes that need the model. [`Front`] has the others.
fn api(engine: Engine, options: Options) -> Router {
    let usual_limit = if engine.loaded().takes_images() { 32_000_000 } else { 2_000_000 };
    let app = Arc::new(App { engine, options });
    let options = &app.options;
    Router::new()
        .route("/", post(tgi::root))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/tokenize", post(data::tokens::tokenize))
        .route("/chat_tokenize", post(tgi::tokenize::chat))
        .route("/detokenize", post(data::tokens::detokenize))
        .route("/apply-template", post(data::apply_template))
        .route("/next_token", post(data::next_token::respond))
        .route("/props", get(data::facts::props))
        .route("/vocab", get(data::facts::vocab))
        .route("/invocations", post(tgi::platforms::invocations))
        .route("/vertex", post(tgi::platforms::vertex))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/responses", post(openai::responses))
        .route("/v1/embeddings", post(encode::embeddings))
        .route("/v1/rerank", post(encode::rerank))
        .route("/v1/messages", post(anthropic::messages))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/states", get(state::list))
        .route("/states/{*name}", get(state::show).delete(state::delete))
        .route("/cache", get(state::cache).delete(state::clear_cache))
        // The key guards the routes above.
        .route_layer(from_fn_with_state(options.api_key, access::guard))
        .route("/v1/models", get(status::models))
        .route("/info", get(status::info))
        .fallback(openai::not_found)
        .layer(map_response(async |reply| failure::advise_retry(reply)))
        .layer(DefaultBodyLimit::max(options.payload_limit.unwrap_or(usual_limit)))
        .with_state(app.clone())
        .merge(docs::routes())
}
