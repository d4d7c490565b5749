//! The engine for a program that is not `async`.
//!
//! ```no_run
//! use tokenloom::{Prompt, blocking::Engine};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     let engine = Engine::open("model.gguf")?;
//!     for token in engine.generate(Prompt::user("What is a loom?"))? {
//!         print!("{}", token?.text);
//!     }
//!     Ok(())
//! }
//! ```
//!
//! Tokio panics if these calls block one of its tasks. There, use the [`async` engine](crate::Engine).

use crate::backend::Token;
use crate::engine::{self, Error, GenerateRequest, OpenError, Options};
use crate::model::Source;
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;
use tokio::runtime::{Builder, Runtime};

/// An [engine](crate::Engine) with a runtime of its own. Clones share both, and the requests of
/// several threads run in one batch.
#[derive(Clone)]
pub struct Engine {
    engine: engine::Engine,
    runtime: Arc<Runtime>,
}

/// The tokens of a reply, as they come. Dropping it cancels the request.
pub struct Generation {
    generation: engine::Generation,
    runtime: Arc<Runtime>,
}

impl Engine {
    /// Serves a GGUF file, a model's folder or, with the feature `hub`, a hub repository.
    pub fn open(model: impl AsRef<Path>) -> Result<Engine, OpenError> {
        Engine::new(engine::Engine::open(model))
    }

    /// Finds a model, loads it with `options`, and returns once it is warm.
    pub fn open_with(source: &Source, options: Options) -> Result<Engine, OpenError> {
        Engine::new(engine::Engine::open_with(source, options))
    }

    fn new(
        opening: impl Future<Output = Result<engine::Engine, OpenError>>,
    ) -> Result<Engine, OpenError> {
        // A thread of its own, so that a request starts before its first token is asked for.
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Engine { engine: runtime.block_on(opening)?, runtime: Arc::new(runtime) })
    }

    /// Validates a request and queues it.
    pub fn generate(&self, request: impl Into<GenerateRequest>) -> Result<Generation, Error> {
        let generation = self.wait(self.engine.generate(request))?;
        Ok(Generation { generation, runtime: self.runtime.clone() })
    }

    /// Blocks on any other `async` method of the engine: `engine.wait(engine.is_healthy())`.
    pub fn wait<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }
}

impl Generation {
    /// Waits for the rest of the reply.
    pub fn text(&mut self) -> Result<String, Error> {
        self.runtime.block_on(self.generation.text())
    }
}

impl Iterator for Generation {
    type Item = Result<Token, Error>;

    fn next(&mut self) -> Option<Result<Token, Error>> {
        self.runtime.block_on(self.generation.next())
    }
}

impl Deref for Engine {
    type Target = engine::Engine;

    fn deref(&self) -> &engine::Engine {
        &self.engine
    }
}

impl Deref for Generation {
    type Target = engine::Generation;

    fn deref(&self) -> &engine::Generation {
        &self.generation
    }
}

impl DerefMut for Generation {
    fn deref_mut(&mut self) -> &mut engine::Generation {
        &mut self.generation
    }
}
