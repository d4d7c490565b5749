//! The HTTP API. Each dialect turns its wire format into the engine's requests, and events back.

mod body;
mod failure;
mod grammar;
mod metrics;
mod openai;
mod replies;
mod sse;
mod status;
mod tgi;

pub use metrics::Metrics;

use crate::engine::Engine;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use std::io;
use std::sync::Arc;
use tokio::net::TcpListener;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Bytes in a request's body.
    pub payload_limit: usize,
    /// Prompts in one request.
    pub max_client_batch_size: usize,
}

impl Default for Options {
    fn default() -> Options {
        Options { payload_limit: 2_000_000, max_client_batch_size: 32 }
    }
}

/// What all handlers share.
struct App {
    engine: Engine,
    metrics: Metrics,
    options: Options,
}

type State = axum::extract::State<Arc<App>>;

/// Every route. No reply has CORS headers, so browsers keep other sites' pages out.
pub fn routes(engine: Engine, metrics: Metrics, options: Options) -> Router {
    Router::new()
        .route("/", post(tgi::root).get(status::health))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completions))
        .route("/health", get(status::health))
        .route("/info", get(status::info))
        .route("/metrics", get(status::metrics))
        .layer(DefaultBodyLimit::max(options.payload_limit))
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
