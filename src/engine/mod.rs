//! The library's front door: it admits a request, makes it valid, and hands it to the backend.

mod chat;
mod data;
mod embed;
mod error;
mod generation;
mod grammar;
mod images;
mod load;
mod open;
mod request;
mod rerank;
mod sampling;
mod schema;
mod sequence;
mod spans;
mod state;
mod stitch;
mod tasks;
mod template;
mod tokenizer;
mod validate;
mod word_piece;

pub use chat::{
    Call, Chat, Ending, Message, Part, ReplyParser, Section, Template, Tool, ToolChoice, Tools,
};
pub use embed::{EmbedRequest, Embeddings, Input, Usage};
pub use error::{Count, Error, Invalid};
pub use generation::Generation;
#[cfg(feature = "fetch")]
pub use images::Host;
pub use images::{Image, ImageError, ImageFault, ImageOptions, ProjectorSource};
pub use load::{Limits, LoadError, Loaded, Options};
pub use open::OpenError;
pub use request::{GenerateRequest, Prompt};
pub use rerank::{Ranked, Ranking, RerankRequest};
pub use sampling::SamplerOptions;
pub use schema::close_objects;
pub use sequence::{Sequence, SequenceError};
pub use spans::{Specials, Tokenized};
pub use state::{ContextShift, Start, StateOptions};
pub use tasks::Task;
pub use template::{SANDBOX_COMMAND, run_sandbox};

use crate::TokenId;
use crate::backend::{Backend, LlamaBackend, StartError};
use crate::llama::Vocab;
use images::Downloads;
use std::borrow::Cow;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task;

/// A model that is being served. Clones share it.
#[derive(Clone)]
pub struct Engine {
    loaded: Arc<Loaded>,
    backend: Arc<dyn Backend>,
    /// One for each request that has been admitted.
    permits: Arc<Semaphore>,
    /// One for each request that is being validated, which takes a core from the model.
    validators: Arc<Semaphore>,
    /// The same for calls about saved states, which can wait long for the disk.
    clerks: Arc<Semaphore>,
    /// One for the template that is in a sandbox.
    sandbox: Arc<Semaphore>,
}

impl Engine {
    /// Starts the backend, and returns once the model is warm.
    pub async fn start(loaded: Loaded) -> Result<Engine, StartError> {
        let (model, draft) = (loaded.model.clone(), loaded.draft.clone());
        let backend = LlamaBackend::start(model, draft, loaded.fit, loaded.batching).await?;
        Ok(Engine::with_backend(loaded, Arc::new(backend)))
    }

    /// Validates requests for `loaded`, and has another backend answer them. Needs a Tokio runtime.
    pub fn with_backend(loaded: Loaded, backend: Arc<dyn Backend>) -> Engine {
        let semaphore = |size: usize| Arc::new(Semaphore::new(size.min(Semaphore::MAX_PERMITS)));
        let engine = Engine {
            backend,
            permits: semaphore(loaded.limits.max_concurrent_requests.get()),
            validators: semaphore(loaded.limits.validation_workers.get()),
            clerks: semaphore(loaded.limits.validation_workers.get()),
            sandbox: semaphore(1),
            loaded: Arc::new(loaded),
        };
        let loaded = engine.loaded.clone();
        task::spawn_blocking(move || loaded.grammars.warm_up());
        engine
    }

    /// Validates a request and queues it. If too many are in flight, it fails without waiting.
    pub async fn generate(&self, request: impl Into<GenerateRequest>) -> Result<Generation, Error> {
        self.generate_with(self.permit()?, request.into(), &mut Downloads::default()).await
    }

    /// The same for all of `requests` or none. It takes one from them at a time, and fetches a link
    /// that several have only once.
    pub async fn generate_all(
        &self,
        requests: impl ExactSizeIterator<Item = GenerateRequest>,
    ) -> Result<Vec<Generation>, Error> {
        let permits = (0..requests.len()).map(|_| self.permit()).collect::<Result<Vec<_>, _>>()?;
        let (mut all, mut downloads) = (Vec::new(), Downloads::default());
        for (permit, request) in permits.into_iter().zip(requests) {
            all.push(self.generate_with(permit, request, &mut downloads).await?);
        }
        Ok(all)
    }

    async fn generate_with(
        &self,
        permit: OwnedSemaphorePermit,
        mut request: GenerateRequest,
        downloads: &mut Downloads,
    ) -> Result<Generation, Error> {
        let images = self.loaded.take_images(&mut request, downloads).await?;
        let turn = match &request.prompt {
            Prompt::Chat(chat) => self.turn(chat).await,
            Prompt::Text(_) | Prompt::Tokens(_) => None,
        };
        let validated = self.work(permit, move |loaded, permit| {
            let _turn = turn;
            loaded.validate(request, images, permit)
        });
        let (mut request, saved, prompt_characters, parser) = validated.await?;
        if let Some(saved) = saved {
            self.restore(saved, &mut request).await?;
        }
        let (prompt_tokens, max_new_tokens) = (request.prompt.len(), request.max_new_tokens);
        let events = self.backend.schedule(request)?;
        Ok(Generation {
            events,
            parser,
            prompt_characters,
            prompt_tokens,
            max_new_tokens,
            ending: None,
        })
    }

    /// Takes a permit, and does blocking `work` with it once a validation worker is free.
    async fn admit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Loaded, OwnedSemaphorePermit) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.work(self.permit()?, work).await
    }

    /// A place among the requests in flight. Fails without waiting if there is none.
    pub fn permit(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.permits.clone().try_acquire_owned().or(Err(Error::Overloaded))
    }

    /// A template that needs a sandbox can hold a validation worker for seconds. Such chats take
    /// turns, and so leave the other workers to all other requests.
    async fn turn(&self, chat: &Chat) -> Option<OwnedSemaphorePermit> {
        chat.template.as_ref()?.sandbox.as_ref()?;
        self.sandbox.clone().acquire_owned().await.ok()
    }

    async fn work<T: Send + 'static>(
        &self,
        permit: OwnedSemaphorePermit,
        work: impl FnOnce(&Loaded, OwnedSemaphorePermit) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.work_among(&self.validators, permit, work).await
    }

    async fn work_among<T: Send + 'static>(
        &self,
        workers: &Arc<Semaphore>,
        permit: OwnedSemaphorePermit,
        work: impl FnOnce(&Loaded, OwnedSemaphorePermit) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let worker = workers.clone().acquire_owned().await;
        let loaded = self.loaded.clone();
        // The permits move into the task, which runs on even if the caller goes away.
        let task = task::spawn_blocking(move || {
            let _worker = worker;
            work(&loaded, permit)
        });
        task.await.or(Err(Error::Panicked))?
    }

    /// Whether requests can be served. A busy engine is healthy.
    pub async fn is_healthy(&self) -> bool {
        self.backend.health(self.backend.start_health()).await
    }

    /// The model's name and limits.
    pub fn loaded(&self) -> &Loaded {
        &self.loaded
    }

    /// The model's tokens, and its tokenizer.
    pub fn vocab(&self) -> &Vocab {
        self.loaded.model.vocab()
    }

    /// A token by itself. Part of a character is U+FFFD.
    pub fn spell(&self, token: TokenId) -> Cow<'_, str> {
        String::from_utf8_lossy(self.vocab().bytes(token))
    }
}
