//! Reads a model's files, and settles the sizes to serve it with.

use super::chat::ChatTemplate;
use super::grammar::Grammars;
use super::tokenizer::Tokenizer;
use crate::backend::Batching;
use crate::backend::state::{StateDir, Store};
use crate::llama::{self, Kernels, Model, Settings, Vocab};
use crate::model::fit::{Fit, FitError, Host, Needs, Wishes};
use crate::model::{Located, check_tokenizer};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub kernels: Kernels,
    pub settings: Settings,
    /// The source of a chat template, to use in place of the model's.
    pub chat_template: Option<String>,
    /// A small model with the same vocabulary, whose guesses this one checks.
    pub draft_gguf: Option<PathBuf>,
    /// LoRA adapters: the name that requests know each by, and its GGUF file.
    pub adapters: Vec<(String, PathBuf)>,
    /// Without it, no state can be saved or restored.
    pub state_dir: Option<StateDir>,
    pub wishes: Wishes,
    pub batching: Batching,
    pub limits: Limits,
}

/// What callers may ask for, besides the lengths in a [`Fit`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_concurrent_requests: NonZeroUsize,
    /// Requests that are tokenized, or have their grammar compiled, at once.
    pub validation_workers: NonZeroUsize,
    pub max_stop_sequences: usize,
    pub max_top_n_tokens: usize,
    pub allow_grammars: bool,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            max_concurrent_requests: const { NonZeroUsize::new(128).unwrap() },
            validation_workers: const { NonZeroUsize::new(2).unwrap() },
            max_stop_sequences: 32,
            max_top_n_tokens: 20,
            allow_grammars: true,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Llama(#[from] llama::Error),
    #[error(transparent)]
    Fit(#[from] FitError),
    #[error(transparent)]
    States(#[from] crate::model::Error),
    #[error("cannot use {}: {cause}", path.display())]
    Tokenizer { path: PathBuf, cause: String },
}

/// A model in memory, with its tokenizer and chat template.
pub struct Loaded {
    pub name: String,
    /// The commit of the hub repository that the weights are from.
    pub sha: Option<String>,
    /// The names of the adapters.
    pub adapters: Vec<String>,
    /// The file's, but for arrays of over 256 items.
    pub metadata: serde_json::Map<String, serde_json::Value>,
    pub fit: Fit,
    pub limits: Limits,
    pub(super) batching: Batching,
    pub(super) model: Arc<Model>,
    pub(super) draft: Option<Arc<Model>>,
    pub(super) tokenizer: Tokenizer,
    /// A model without a usable template still serves raw prompts.
    pub(super) template: Result<ChatTemplate, String>,
    pub(super) grammars: Grammars,
    pub(super) states: Option<Arc<Store>>,
}

impl Loaded {
    pub fn vocab(&self) -> &Vocab {
        self.model.vocab()
    }

    /// Blocks while it reads the weights.
    pub fn open(located: Located, options: Options) -> Result<Loaded, LoadError> {
        let Options {
            kernels,
            settings,
            chat_template,
            draft_gguf,
            adapters,
            state_dir,
            wishes,
            batching,
            limits,
        } = options;
        let mut model = Model::load_with(&located.gguf, kernels, settings)?;
        let (adapters, adapter_files): (Vec<_>, Vec<_>) = adapters.into_iter().unzip();
        adapter_files.iter().try_for_each(|path| model.load_adapter(path))?;
        let model = Arc::new(model);
        let draft = draft_gguf
            .map(|path| Model::load_with(&path, kernels, settings).map(Arc::new))
            .transpose()?;
        let fit = wishes.fit(Needs::of(&model, draft.as_deref()), Host::detect()?)?;
        let open = |dir| Store::new(dir, &model, &located, &adapter_files, fit).map(Arc::new);
        let states = state_dir.map(open).transpose()?;

        let json = located.tokenizer_json.map(|path| {
            read_tokenizer(&path, &model)
                .map_err(|cause| LoadError::Tokenizer { path, cause: cause.to_string() })
        });
        let tokenizer = Tokenizer::new(model.clone(), json.transpose()?);

        let source = chat_template.or(model.chat_template()).or(located.chat_template);
        let source = source.ok_or_else(|| "template not found".to_owned());
        let template = source.and_then(|source| ChatTemplate::of(&source.into(), model.vocab()));

        tracing::info!(
            "Loaded {}: {} threads, {} kernels, a KV pool of {} tokens ({} MiB), up to {} tokens \
             in a request",
            located.name,
            fit.threads,
            model.isa().map_or("stock", |isa| isa.name()),
            fit.pool_tokens,
            fit.pool_bytes >> 20,
            fit.max_total_tokens,
        );
        let trained = model.trained_context();
        if fit.max_total_tokens > trained {
            tracing::warn!(
                "--max-total-tokens is above the {trained} tokens that the model was trained on; \
                 replies degrade past them"
            );
        }
        match &template {
            Err(cause) => tracing::warn!("Chat requests will be refused: {cause}"),
            Ok(template) if template.has_unknown_syntax() => {
                tracing::warn!(
                    "The model's syntax for tool calls is unknown; it is taught another"
                );
            }
            Ok(_) => {}
        }
        let (name, sha, grammars) =
            (located.name, located.sha, Grammars::new(model.clone(), limits.allow_grammars));
        Ok(Loaded {
            name,
            sha,
            adapters,
            metadata: super::data::read_metadata(&located.gguf)?,
            fit,
            limits,
            batching,
            model,
            draft,
            tokenizer,
            template,
            grammars,
            states,
        })
    }
}

fn read_tokenizer(path: &Path, model: &Model) -> tokenizers::Result<tokenizers::Tokenizer> {
    let tokenizer = crate::model::read_tokenizer(path)?;
    check_tokenizer(&tokenizer, model.vocab())?;
    Ok(tokenizer)
}
