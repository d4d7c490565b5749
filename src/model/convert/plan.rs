//! What an architecture asks of the converter, and the checks that all architectures make.

use super::weights::Rule;
use crate::llama::gguf::{Metadata, Tensor};
use crate::model::repository::Repository;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// llama.cpp's `LLAMA_MAX_LAYERS`, above which it aborts.
const MAX_LAYERS: u32 = 512;

/// Reads a repository's `config.json`, and any other settings that it needs.
pub(super) type Planner = fn(&Repository, &Value) -> Result<Plan, Refusal>;

/// What about a model is not understood.
pub(super) type Refusal = Box<dyn std::error::Error + Send + Sync>;

/// What goes into one GGUF file.
#[derive(Default)]
pub(super) struct Plan {
    pub metadata: Metadata,
    /// Rows of the embeddings, which may be more than the tokenizer has tokens. A projector has none.
    pub vocabulary_size: Option<usize>,
    pub rules: Vec<Rule>,
    /// Tensors that follow from the settings.
    pub computed: Vec<Tensor<'static>>,
    /// Parts of the names of tensors that the file does not need.
    pub unused: Vec<&'static str>,
}

impl Plan {
    /// For one of llama.cpp's architectures, whose name goes before each key of `sizes`.
    pub fn new(architecture: &str, sizes: &[(&str, u32)]) -> Plan {
        let mut metadata = Metadata::default();
        metadata.set("general.type", "model");
        metadata.set("general.architecture", architecture);
        sizes.iter().for_each(|&(key, size)| metadata.set(format!("{architecture}.{key}"), size));
        Plan { metadata, ..Plan::default() }
    }
}

pub(super) fn parse<T: DeserializeOwned>(config: &Value) -> Result<T, String> {
    T::deserialize(config).map_err(|error| format!("config.json: {error}"))
}

/// llama.cpp knows the activation by the architecture, whatever the config says.
pub(super) fn check_activation(name: Option<&str>, known: &[&str]) -> Result<(), String> {
    match name.filter(|name| !known.contains(name)) {
        Some(name) => Err(format!("the activation `{name}` is unknown")),
        None => Ok(()),
    }
}

pub(super) fn check_layers(layers: u32) -> Result<(), String> {
    if layers > MAX_LAYERS {
        return Err(format!("llama.cpp cannot run {layers} layers"));
    }
    Ok(())
}
