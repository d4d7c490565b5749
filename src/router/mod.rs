//! The HTTP API. Each dialect turns its wire format into the engine's requests, and events back.

mod access;
mod body;
mod failure;
mod grammar;
mod metrics;
mod openai;
mod replies;
mod sse;
mod status;
mod tgi;

pub use access::ApiKey;
pub use metrics::Metrics;

use crate::engine::Engine;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::HeaderValue;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use std::io;
use std::sync::Arc;
use tokio::net::TcpListener;

#[derive(Clone, Debug)]
pub struct Options {
    /// Bytes in a request's body.
    pub payload_limit: usize,
    /// Prompts in one request.
    pub max_client_batch_size: usize,
    /// What every `POST` must show.
    pub api_key: Option<ApiKey>,
    /// The origins whose pages may call, or `*`.
    pub cors_origins: Vec<HeaderValue>,
}

impl Default for Options {
    fn default() -> Options {
        Options {
            payload_limit: 2_000_000,
            max_client_batch_size: 32,
            api_key: None,
            cors_origins: Vec::new(),
        }
    }
}

/// What all handlers share.
struct App {
    engine: Engine,
    metrics: Metrics,
    options: Options,
}

type State = axum::extract::State<Arc<App>>;

/// Every route.
pub fn routes(engine: Engine, metrics: Metrics, options: Options) -> Router {
    Router::new()
        .route("/", post(tgi::root))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completions))
        // The key guards the routes above. Probes and scrapers have none.
        .route_layer(from_fn_with_state(options.api_key, access::guard))
        .route("/", get(status::health))
        .route("/health", get(status::health))
        .route("/info", get(status::info))
        .route("/metrics", get(status::metrics))
        .layer(DefaultBodyLimit::max(options.payload_limit))
        .layer(access::cors(&options.cors_origins))
        .with_state(Arc::new(App { engine, metrics, options }))
}

/// Serves until `stop` resolves, and then until the open requests have their replies.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    stop: impl Future<Output = ()> + Send + 'static,
) -> io::Result<()> {
    // A token must not wait for the last one to be acknowledged. Only a dead socket refuses this.
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    axum::serve(listener, routes).with_graceful_shutdown(stop).await
}
