//! From a model's name to a warm engine, in one call.

use super::{Engine, LoadError, Loaded, Options};
use crate::backend::StartError;
use crate::model::{self, Source};
use std::path::Path;
use std::{io, panic};
use tokio::task;

/// Why there is no engine.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Model(#[from] model::Error),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error("cannot start a Tokio runtime: {0}")]
    Runtime(#[from] io::Error),
}

impl Engine {
    /// Serves a GGUF file, a model's folder or, with the feature `hub`, a hub repository.
    ///
    /// Like all of the engine's `async` methods, it needs a Tokio runtime with timers.
    pub async fn open(model: impl AsRef<Path>) -> Result<Engine, OpenError> {
        let model = model.as_ref();
        let source = if model.is_file() || model.extension() == Some("gguf".as_ref()) {
            Source { gguf: Some(model.into()), ..Source::default() }
        } else {
            Source { model_id: Some(model.to_string_lossy().into()), ..Source::default() }
        };
        Engine::open_with(&source, Options::default()).await
    }

    /// Finds a model, loads it with `options`, and returns once it is warm.
    pub async fn open_with(source: &Source, options: Options) -> Result<Engine, OpenError> {
        let located = source.locate().await?;
        let loaded = task::spawn_blocking(|| Loaded::open(located, options)).await;
        let loaded = loaded.unwrap_or_else(|error| panic::resume_unwind(error.into_panic()))?;
        Ok(Engine::start(loaded).await?)
    }
}
