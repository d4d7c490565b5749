//! Valid requests in, token streams and vectors out: a channel, a batcher and one blocking worker.

mod batcher;
mod cache;
mod draft;
mod images;
mod job;
mod request;
mod shift;
pub mod state;
pub(crate) mod telemetry;
mod texts;
mod thread;
mod watchdog;
mod waves;
mod worker;

pub use cache::CacheStatus;
pub use images::{Picture, Shown, is_stand_in};
pub use request::{CacheScope, Event, FinishReason, GenerationError, Request, Summary, Token};
pub use shift::Shift;
pub use texts::{EncodeRequest, Encoded, Encoding};

use crate::llama::{self, Model};
use crate::model::fit::Fit;
use async_trait::async_trait;
use cache::CacheCall;
use images::Detour;
use job::Submission;
use std::sync::Arc;
use std::time::Duration;
use texts::Order;
use thread::Message;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use watchdog::Watchdog;

/// A reply: tokens, then one [`Event::End`] or one error. Dropping it cancels the request.
pub type EventStream = UnboundedReceiverStream<Result<Event, GenerationError>>;

/// What generates text, in the shape that TGI's router gives its backends.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Queues a request, without blocking.
    fn schedule(&self, request: Request) -> Result<EventStream, GenerationError>;

    /// Queues texts to embed or to score, without blocking.
    fn encode(&self, _request: EncodeRequest) -> Result<Encoding, GenerationError> {
        Err(GenerationError::Invalid("this backend gives no vectors"))
    }

    /// Whether requests can be served. `current_health` is the previous answer.
    async fn health(&self, current_health: bool) -> bool;

    /// The health to assume before the first check.
    fn start_health(&self) -> bool;

    fn name(&self) -> &'static str;

    /// What a caller has in the KV pool, after its cached part is dropped if the call `clears`.
    async fn cache(&self, _: CacheScope, _clears: bool) -> Result<CacheStatus, GenerationError> {
        Err(GenerationError::Invalid("this backend has no prefix cache"))
    }
}

/// How requests are grouped.
#[derive(Clone, Copy, Debug)]
pub struct Batching {
    /// How long the first of a group of arrivals waits for others.
    pub timeout: Duration,
    /// Sequences that run at once, up to 255. Others wait in the queue.
    pub max_size: usize,
    /// Whether to check guesses at the next tokens. It never changes a reply.
    pub speculate: bool,
}

impl Default for Batching {
    fn default() -> Batching {
        Batching { timeout: Duration::from_millis(1), max_size: 128, speculate: true }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Llama(#[from] llama::Error),
    #[error("the model failed its warm-up: {0}")]
    WarmUp(#[from] llama::DecodeError),
    #[error("the model failed its warm-up: {0}")]
    EncoderWarmUp(GenerationError),
    #[error("this kind of model is not served: it is no decoder, encoder or encoder-decoder")]
    Unsupported,
    #[error("the draft model cannot be used: {0}")]
    Draft(&'static str),
    #[error("the worker stopped while it was starting")]
    WorkerStopped,
}

/// The backend on llama.cpp. After it is dropped, running requests finish and the worker ends.
pub struct LlamaBackend {
    submissions: mpsc::UnboundedSender<Submission>,
    /// All but replies go straight here. For texts, a wait could take longer than their pass.
    worker: mpsc::UnboundedSender<Message>,
    images: Detour,
    watchdog: Watchdog,
}

impl LlamaBackend {
    /// Starts the worker, and returns once the model is warm.
    pub async fn start(
        model: Arc<Model>,
        draft_model: Option<Arc<Model>>,
        fit: Fit,
        batching: Batching,
    ) -> Result<LlamaBackend, StartError> {
        let (worker, watchdog) = thread::spawn(model, draft_model, fit, batching).await?;
        let (submissions, arrivals) = mpsc::unbounded_channel();
        tokio::spawn(batcher::run(arrivals, worker.clone(), fit.step_rows, batching.timeout));
        Ok(LlamaBackend { submissions, images: Detour::new(worker.clone()), worker, watchdog })
    }
}

#[async_trait]
impl Backend for LlamaBackend {
    fn schedule(&self, request: Request) -> Result<EventStream, GenerationError> {
        let (submission, events) = Submission::new(request);
        if submission.request.images.is_empty() {
            self.submissions.send(submission).map_err(|_| GenerationError::WorkerStopped)?;
        } else {
            self.images.submit(submission);
        }
        Ok(UnboundedReceiverStream::new(events))
    }

    fn encode(&self, request: EncodeRequest) -> Result<Encoding, GenerationError> {
        let (order, encoding) = Order::new(request);
        self.worker.send(Message::Texts(order)).map_err(|_| GenerationError::WorkerStopped)?;
        Ok(encoding)
    }

    async fn health(&self, _current_health: bool) -> bool {
        // The batcher ends with the worker, and closes the channel.
        !self.submissions.is_closed() && !self.watchdog.is_stuck()
    }

    fn start_health(&self) -> bool {
        true
    }

    fn name(&self) -> &'static str {
        "tokenloom"
    }

    async fn cache(&self, scope: CacheScope, clears: bool) -> Result<CacheStatus, GenerationError> {
        let (answer, status) = oneshot::channel();
        // If the worker has stopped, `answer` is dropped.
        let _ = self.worker.send(Message::Cache(CacheCall { scope, clears, answer }));
        status.await.or(Err(GenerationError::WorkerStopped))
    }
}
