//! From safetensors to GGUF: first without loss, then through llama.cpp's quantizer.

mod llama;
mod rope;
mod script;
mod vocabulary;
mod weights;

use super::error::{At, Error};
use super::progress::Progress;
use super::repository::Repository;
use super::{Quantization, TokenizerMismatch, check_tokenizer, read_tokenizer};
use crate::llama::Model;
use crate::llama::gguf::{self, Metadata, Tensor};
use serde_json::Value;
use std::fs::{self, File};
use std::path::{self, Path};
use tempfile::TempDir;
use weights::{Rule, Weights};

/// The architectures that need no Python, by their names in `config.json`.
const ARCHITECTURES: &[(&str, Planner)] =
    &[("LlamaForCausalLM", llama::plan), ("MistralForCausalLM", llama::plan)];

/// Reads a `config.json`, or says what it does not know in it.
type Planner = fn(&Value) -> Result<Plan, String>;

/// What an architecture puts into a GGUF file, beside the vocabulary.
#[derive(Default)]
struct Plan {
    metadata: Metadata,
    /// Rows of the embeddings, which may be more than the tokenizer has tokens.
    vocabulary_size: usize,
    rules: Vec<Rule>,
    /// Tensors that follow from the settings.
    computed: Vec<Tensor<'static>>,
    /// How the names of tensors end that the model does not need.
    unused: Vec<&'static str>,
}

/// Whether a file of a repository can have a bearing on its conversion.
pub(super) fn reads(name: &str) -> bool {
    let kinds = [".json", ".jinja", ".model", ".tiktoken", ".txt", ".py"];
    let is_weights = name.starts_with("model") && name.ends_with(".safetensors");
    !name.contains('/') && (is_weights || kinds.iter().any(|kind| name.ends_with(kind)))
}

/// Writes the file `out`, which appears whole or not at all.
pub(super) fn convert(
    repository: &Repository,
    quantization: Quantization,
    trust_remote_code: bool,
    out: &Path,
) -> Result<(), Error> {
    if !repository.has_safetensors() {
        return Err(repository.refusal(
            "it has no model.safetensors or index of them (pickled .bin weights are never read)",
        ));
    }
    if !quantization.needs_no_calibration() {
        let cause = format!("{quantization} needs calibration data; use llama.cpp's own tools");
        return Err(repository.refusal(cause));
    }
    let out = &path::absolute(out).at(out)?;
    let folder = out.parent().filter(|_| !out.is_dir()).ok_or("it is a folder").at(out)?;
    let scratch = TempDir::with_prefix_in("unfinished-conversion-", folder).at(folder)?;
    let (exact, quantized) = (scratch.path().join("exact"), scratch.path().join("quantized"));

    let config = repository.json("config.json")?;
    match planner(repository, &config) {
        Ok(plan) => {
            let plan = plan(&config).map_err(|cause| repository.refusal(cause))?;
            write(repository, &config, plan, &exact)?;
        }
        Err(need) => {
            script::run(repository, &need, trust_remote_code, &exact)?;
            load_checked_vocabulary(repository, &exact)?;
        }
    }

    Progress::new(format!("quantizing to {quantization}"))
        .watch(&quantized, || quantization.apply(&exact, &quantized))
        .map_err(|cause| repository.refusal(cause))?;
    File::open(&quantized).and_then(|file| file.sync_all()).at(out)?;
    fs::rename(&quantized, out).at(out)?;
    tracing::info!("wrote {}", out.display());
    Ok(())
}

/// Our converter for a model, or what about it needs the script.
fn planner(repository: &Repository, config: &Value) -> Result<Planner, String> {
    let architecture = config["architectures"][0].as_str().unwrap_or("(unnamed)");
    match ARCHITECTURES.iter().find(|(name, _)| *name == architecture) {
        None => Err(format!("the architecture {architecture}")),
        _ if !config["quantization_config"].is_null() => Err("a quantized checkpoint".into()),
        _ if !repository.has("tokenizer.json") => Err("a model without tokenizer.json".into()),
        Some(&(_, planner)) => Ok(planner),
    }
}

fn write(repository: &Repository, config: &Value, plan: Plan, out: &Path) -> Result<(), Error> {
    let Plan { mut metadata, vocabulary_size, rules, computed, unused } = plan;
    metadata.set("general.type", "model");
    let name =
        if repository.sha.is_some() { Path::new(&repository.name) } else { &repository.folder };
    metadata.set("general.name", &*name.file_name().unwrap_or_default().to_string_lossy());

    // The vocabulary alone is a file that llama.cpp loads, so it is judged before any download.
    let ends = vocabulary::describe(repository, config, vocabulary_size, &mut metadata)?;
    gguf::write(out, &metadata, Vec::new()).at(out)?;
    let trial = load_checked_vocabulary(repository, out)?;
    vocabulary::declare_ends(&ends, trial.vocab(), &mut metadata)
        .map_err(|cause| repository.refusal(cause))?;

    let weights = Weights::open(repository)?;
    let mut tensors = weights.arrange(rules, &unused).map_err(|cause| repository.refusal(cause))?;
    tensors.extend(computed);
    let progress = Progress::new(format!("converting {}", repository.name));
    progress.expect(tensors.iter().map(Tensor::bytes).sum());
    progress.watch(out, || gguf::write(out, &metadata, tensors)).at(out)
}

fn load_checked_vocabulary(repository: &Repository, gguf: &Path) -> Result<Model, Error> {
    let model = Model::load_vocab(gguf).map_err(|cause| repository.refusal(cause))?;
    let Some(path) = repository.fetch_if_there("tokenizer.json")? else {
        tracing::warn!("{} has no tokenizer.json to check the token ids against", repository.name);
        return Ok(model);
    };
    match check_tokenizer(&read_tokenizer(&path).at(&path)?, model.vocab()) {
        // Tokens that were added after training, such as `<pad>`, have no weights to convert.
        Ok(()) | Err(TokenizerMismatch::Size { .. }) => Ok(model),
        Err(mismatch) => Err(repository.refusal(mismatch)),
    }
}
