//! What is behind the port from the start: the probes, and the way to the API once that is there.
//!
//! The API's handlers have a thread of their own. They parse and write megabytes of JSON, and a
//! probe or a token must not wait for that.

use super::failure::in_any_dialect;
use super::{Metrics, Options, access};
use crate::engine::Engine;
use axum::extract::Request;
use axum::http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::{io, panic, thread};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tower::ServiceExt;
use tracing::Instrument;

const LOADING: &str = "The model is loading";
/// When to ask again, while the model loads.
const RETRY_SECONDS: &str = "5";

/// A server through its life: it loads, [serves](Front::open) and [drains](Front::drain).
pub struct Front {
    options: Options,
    handlers: Handlers,
    serving: OnceLock<Serving>,
    is_draining: AtomicBool,
}

struct Serving {
    engine: Engine,
    metrics: Metrics,
    api: Router,
}

type State = axum::extract::State<Arc<Front>>;

impl Front {
    pub fn new(options: Options) -> io::Result<Arc<Front>> {
        let (serving, is_draining) = Default::default();
        Ok(Arc::new(Front { options, handlers: Handlers::start()?, serving, is_draining }))
    }

    /// Every route.
    pub fn routes(self: &Arc<Front>) -> Router {
        let routes = Router::new()
            .route("/", get(readiness).post(forward))
            .route("/health", get(readiness))
            .route("/ping", get(readiness))
            .route("/readyz", get(readiness))
            .route("/livez", get(liveness))
            .route("/metrics", get(metrics))
            .fallback(forward)
            .with_state(self.clone());
        // A second router, since a layer of the first would run after the route is chosen.
        Router::new()
            .fallback_service(routes)
            .layer(from_fn_with_state(self.clone(), localize))
            .layer(from_fn_with_state(self.clone(), send_off))
            .layer(access::cors(&self.options.cors_origins))
    }

    /// Begins to serve. Panics if it does already.
    pub fn open(&self, engine: Engine, metrics: Metrics) {
        let api = super::api(engine.clone(), self.options.clone());
        assert!(self.serving.set(Serving { engine, metrics, api }).is_ok(), "it is open already");
    }

    /// Fails readiness from now on, and serves whoever still comes.
    pub fn drain(&self) {
        self.is_draining.store(true, Relaxed);
    }

    /// A model that is loading has no worker yet that could fail.
    async fn has_failed(&self) -> bool {
        let Some(Serving { engine, .. }) = self.serving.get() else { return false };
        !engine.is_healthy().await
    }
}

async fn liveness(front: State) -> Response {
    if front.has_failed().await { unhealthy("unhealthy") } else { ().into_response() }
}

async fn readiness(front: State) -> Response {
    if front.serving.get().is_none() {
        unhealthy("loading")
    } else if front.is_draining.load(Relaxed) {
        unhealthy("stopping")
    } else {
        liveness(front).await
    }
}

fn unhealthy(state: &str) -> Response {
    let error = json!({"error": state, "error_type": "healthcheck"});
    (StatusCode::SERVICE_UNAVAILABLE, Json(error)).into_response()
}

async fn metrics(front: State) -> impl IntoResponse {
    let text = front.serving.get().map_or_else(Metrics::at_rest, |up| up.metrics.render());
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}

async fn forward(front: State, call: Request) -> Response {
    let Some(Serving { api, .. }) = front.serving.get() else {
        let error = in_any_dialect(call.uri(), LOADING, "unavailable_error", "loading");
        let retry = [(RETRY_AFTER, RETRY_SECONDS)];
        return (StatusCode::SERVICE_UNAVAILABLE, retry, error).into_response();
    };
    front.handlers.run(api.clone().oneshot(call)).await.into_response()
}

/// Applies the names that the hosting platform has for our routes and its hardware.
async fn localize(front: State, mut call: Request, next: Next) -> Response {
    let Options { predict_route, health_route, compute_type, .. } = &front.options;
    for (method, alias, path) in
        [(Method::POST, predict_route, "/vertex"), (Method::GET, health_route, "/health")]
    {
        if call.method() == method && alias.as_deref() == Some(call.uri().path()) {
            *call.uri_mut() = Uri::from_static(path);
        }
    }
    let mut reply = next.run(call).await;
    if let Some(name) = compute_type
        && let Some(header) = reply.headers_mut().get_mut("x-compute-type")
    {
        header.clone_from(name);
    }
    reply
}

/// A client that kept its connection to a draining server could send a request just as that closes.
async fn send_off(front: State, call: Request, next: Next) -> Response {
    let mut reply = next.run(call).await;
    if front.is_draining.load(Relaxed) {
        reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}

/// A thread with a runtime, until this is dropped.
struct Handlers {
    runtime: Handle,
    _alive: oneshot::Sender<()>,
}

impl Handlers {
    fn start() -> io::Result<Handlers> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (_alive, dropped) = oneshot::channel();
        let handlers = Handlers { runtime: runtime.handle().clone(), _alive };
        thread::Builder::new().name("handlers".into()).spawn(move || runtime.block_on(dropped))?;
        Ok(handlers)
    }

    /// As if `work` were awaited here: it is dropped with this future, and its panic goes on here.
    async fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        let mut task = JoinSet::new();
        task.spawn_on(work.in_current_span(), &self.runtime);
        let outcome = task.join_next().await.expect("the set has a task");
        outcome.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))
    }
}
