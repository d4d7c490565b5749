//! Reads a model's files, and settles the sizes to serve it with.

use super::chat::ChatTemplate;
use super::grammar::Grammars;
use super::images::{ImageOptions, Images};
use super::tokenizer::Tokenizer;
use super::word_piece;
use crate::backend::Batching;
use crate::backend::state::{StateDir, Store};
use crate::llama::{self, Kernels, Model, Pooling, Role, Rope, Settings, Vocab};
use crate::model::fit::{Extras, Fit, FitError, Host, Needs, Wishes};
use crate::model::{Located, check_adapter, check_tokenizer};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// For an encoder-decoder model that has no template: the messages, a line each.
const PLAIN_CHAT: &str = "{{ messages | map(attribute='content') | join('\\n') }}{{ eos_token }}";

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
    pub images: ImageOptions,
    /// Bytes to fit into, in place of the container's limit or the machine's memory.
    pub max_memory: Option<NonZeroU64>,
    /// What of that a server keeps for its connections, and the bodies of its calls and replies.
    pub body_bytes: u64,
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
    /// Of a text that is only tokenized or counted. One that fits in a request is always taken.
    pub max_listed_tokens: usize,
    pub allow_grammars: bool,
    /// Memory for the grammars of the requests in flight. Past it, the engine is overloaded.
    pub grammar_bytes: u32,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            max_concurrent_requests: const { NonZeroUsize::new(128).unwrap() },
            validation_workers: const { NonZeroUsize::new(2).unwrap() },
            max_stop_sequences: 32,
            max_top_n_tokens: 20,
            max_listed_tokens: 1 << 21,
            allow_grammars: true,
            grammar_bytes: 2 << 30,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Llama(#[from] llama::Error),
    #[error("{0}")]
    Images(String),
    #[error(transparent)]
    Fit(#[from] FitError),
    #[error(transparent)]
    File(#[from] crate::model::Error),
    #[error("cannot use {}: {cause}", path.display())]
    Tokenizer { path: PathBuf, cause: String },
    #[error("--pooling does not suit this model: {0}")]
    Pooling(&'static str),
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
    pub(super) images: Option<Arc<Images>>,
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
            images,
            max_memory,
            body_bytes,
            wishes,
            batching,
            limits,
        } = options;
        let (adapters, adapter_files): (Vec<_>, Vec<_>) = adapters.into_iter().unzip();
        let (projector, saves_states) = (images.file(&located), state_dir.is_some());
        let extras = Extras { adapters: &adapter_files, projector, saves_states, body_bytes };
        let models = Vec::from_iter([&*located.gguf].into_iter().chain(draft_gguf.as_deref()));
        let host = Host::detect()?.with_memory(max_memory);
        host.admit(&models, extras, kernels, settings)?;

        let mut model = Model::load_with(&located.gguf, kernels, settings)?;
        check_pooling(&model, settings.pooling)?;
        for path in &adapter_files {
            model.load_adapter(path)?;
            check_adapter(path, &located.gguf)?;
        }
        let model = Arc::new(model);
        // The rotary embedding and the pooling that were asked for are the served model's.
        let for_draft = Settings { rope: Rope::default(), pooling: None, ..settings };
        let draft = draft_gguf
            .map(|path| Model::load_with(&path, kernels, for_draft).map(Arc::new))
            .transpose()?;
        let fit = wishes.fit(Needs::of(&model, draft.as_deref())?.with(extras), host)?;
        let open = |dir| Store::new(dir, &model, &located, &adapter_files, fit).map(Arc::new);
        let states = state_dir.map(open).transpose()?;
        let images = Images::load(images, &located, &model, fit)?;

        let json = located.tokenizer_json.map(|path| {
            read_tokenizer(&path, &model)
                .map_err(|cause| LoadError::Tokenizer { path, cause: cause.to_string() })
        });
        let json = json.transpose()?.or_else(|| word_piece::tokenizer(&model));
        let tokenizer = Tokenizer::new(model.clone(), json);

        let source = chat_template.or(model.chat_template()).or(located.chat_template);
        let plain = (model.role() == Some(Role::EncoderDecoder)).then(|| PLAIN_CHAT.to_owned());
        let source = source.or(plain).ok_or_else(|| "template not found".to_owned());
        let template = source.and_then(|source| ChatTemplate::of(&source.into(), model.vocab()));

        announce(&located.name, &model, fit);
        match &template {
            _ if model.role() == Some(Role::Encoder) => {}
            Err(cause) => tracing::warn!("Chat requests will be refused: {cause}"),
            Ok(template) if template.has_unknown_syntax() => {
                tracing::warn!(
                    "The model's syntax for tool calls is unknown; it is taught another"
                );
            }
            Ok(_) => {}
        }
        let (name, sha, grammars) =
            (located.name, located.sha, Grammars::new(model.clone(), limits));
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
            images,
            tokenizer,
            template,
            grammars,
            states,
        })
    }
}

fn check_pooling(model: &Model, wish: Option<Pooling>) -> Result<(), LoadError> {
    match (wish, model.pooling()) {
        (Some(Pooling::Rank), None) => {
            Err(LoadError::Pooling("it has no classifier with one score"))
        }
        (Some(_), None) => Err(LoadError::Pooling("it gives no embeddings")),
        (_, Some(Pooling::Rank)) if model.lacks_pooler() => {
            tracing::warn!(
                "This file lacks the pooler that BERT has before its classifier, so its ranking is \
                 not the original model's; make the file with `tokenloom convert`"
            );
            Ok(())
        }
        _ => Ok(()),
    }
}

fn announce(name: &str, model: &Model, fit: Fit) {
    let Fit { threads, pool_tokens, max_total_tokens: total, .. } = fit;
    let kernels = model.isa().map_or("stock", |isa| isa.name());
    let sizes = match model.pooling().filter(|_| model.role() == Some(Role::Encoder)) {
        Some(pooling) => format!("{pooling:?} pooling, up to {total} tokens in a text"),
        None => format!(
            "a KV pool of {pool_tokens} tokens ({} MiB), up to {total} tokens in a request",
            fit.pool_bytes >> 20
        ),
    };
    tracing::info!("Loaded {name}: {threads} threads, {kernels} kernels, {sizes}");

    let trained = model.trained_context();
    let (flag, longest) = match model.role() {
        Some(Role::EncoderDecoder) => ("--max-input-tokens", fit.max_input_tokens),
        _ => ("--max-total-tokens", total),
    };
    if longest > trained {
        tracing::warn!(
            "{flag} is above the {trained} tokens that the model was trained on; replies degrade \
             past them"
        );
    }
}

fn read_tokenizer(path: &Path, model: &Model) -> tokenizers::Result<tokenizers::Tokenizer> {
    let tokenizer = crate::model::read_tokenizer(path)?;
    check_tokenizer(&tokenizer, model.vocab())?;
    Ok(tokenizer)
}
