//! From safetensors to GGUF: first without loss, then through llama.cpp's quantizer.

mod bert;
mod idefics;
mod llama;
mod plan;
mod rope;
mod script;
mod t5;
mod vocabulary;
mod weights;

use super::error::{At, Error};
use super::progress::Progress;
use super::repository::Repository;
use super::{Quantization, TokenizerMismatch, check_tokenizer, read_tokenizer, scratch};
use crate::llama::Model;
use crate::llama::gguf::{self, Tensor};
use plan::{Plan, Planner};
use serde_json::Value;
use std::fs::{self, File};
use std::io::Write;
use std::path::{self, Path};
use tempfile::TempDir;
use weights::Weights;

/// Begins the name of the folder in which a file is made.
const SCRATCH: &str = "unfinished-conversion-";

/// The architectures that need no Python.
const ARCHITECTURES: &[Architecture] = &[
    Architecture::new("LlamaForCausalLM", llama::plan),
    Architecture::new("MistralForCausalLM", llama::plan),
    Architecture::new("T5ForConditionalGeneration", t5::plan),
    Architecture::new("BertModel", bert::embedder).in_f16(),
    Architecture::new("BertForSequenceClassification", bert::classifier).in_f16(),
    Architecture::new("Idefics3ForConditionalGeneration", idefics::text).seeing(idefics::projector),
];

struct Architecture {
    /// As in `config.json`.
    name: &'static str,
    model: Planner,
    projector: Option<Planner>,
    default_type: Quantization,
}

impl Architecture {
    const fn new(name: &'static str, model: Planner) -> Architecture {
        Architecture { name, model, projector: None, default_type: Quantization::Q8_0 }
    }

    /// For small encoders, whose vectors are stored, and compared with those of other servers.
    const fn in_f16(self) -> Architecture {
        Architecture { default_type: Quantization::F16, ..self }
    }

    const fn seeing(self, projector: Planner) -> Architecture {
        Architecture { projector: Some(projector), ..self }
    }
}

/// Whether a file of a repository can have a bearing on its conversion.
pub(super) fn reads(name: &str) -> bool {
    let kinds = [".json", ".jinja", ".model", ".tiktoken", ".txt", ".py"];
    let is_weights = name.starts_with("model") && name.ends_with(".safetensors");
    let is_at_top = is_weights || kinds.iter().any(|kind| name.ends_with(kind));
    is_at_top && !name.contains('/') || name.ends_with("Pooling/config.json")
}

/// One GGUF file that a repository's safetensors can be made into.
pub(super) struct Conversion<'a> {
    repository: &'a Repository,
    config: Value,
    /// Ours, or what about the model needs the script.
    planner: Result<Planner, String>,
    pub quantization: Quantization,
}

impl<'a> Conversion<'a> {
    /// The model's, and its image projector's if it has one. `None` asks for their default types.
    pub fn of(
        repository: &'a Repository,
        wanted: Option<Quantization>,
    ) -> Result<(Conversion<'a>, Option<Conversion<'a>>), Error> {
        if !repository.has_safetensors() {
            return Err(repository.refusal(
                "it has no model.safetensors or index of them (pickled .bin weights are never read)",
            ));
        }
        if let Some(wanted) = wanted.filter(|wanted| !wanted.needs_no_calibration()) {
            let cause = format!("{wanted} needs calibration data; use llama.cpp's own tools");
            return Err(repository.refusal(cause));
        }
        let config = repository.json("config.json")?;
        let known = architecture(repository, &config);
        let projector = known.as_ref().ok().and_then(|known| known.projector).map(|planner| {
            let quantization = wanted.filter(|wanted| wanted.suits_a_projector());
            let quantization = quantization.unwrap_or(Quantization::F16);
            Conversion { repository, config: config.clone(), planner: Ok(planner), quantization }
        });
        let default = known.as_ref().map_or(Quantization::Q8_0, |known| known.default_type);
        let (planner, quantization) = (known.map(|known| known.model), wanted.unwrap_or(default));
        Ok((Conversion { repository, config, planner, quantization }, projector))
    }

    /// Writes the file `out`, which appears whole or not at all.
    pub fn write(&self, trust_remote_code: bool, out: &Path) -> Result<(), Error> {
        let &Conversion { repository, quantization, .. } = self;
        let out = &path::absolute(out).at(out)?;
        let folder = out.parent().filter(|_| !out.is_dir()).ok_or("it is a folder").at(out)?;
        // A conversion that was killed leaves gigabytes behind.
        scratch::remove_abandoned(folder, SCRATCH);
        let scratch = scratch::locked(|| TempDir::with_prefix_in(SCRATCH, folder));
        let (scratch, _lock) = scratch.at(folder)?;
        let (exact, quantized) = (scratch.path().join("exact"), scratch.path().join("quantized"));

        match &self.planner {
            Ok(plan) => {
                let plan = plan(repository, &self.config);
                self.write_exact(plan.map_err(|cause| repository.refusal(cause))?, &exact)?;
            }
            Err(need) => {
                script::run(repository, need, trust_remote_code, &exact)?;
                load_checked_vocabulary(repository, &exact)?;
            }
        }

        let progress = Progress::new(format!("quantizing to {quantization}"));
        if let Err(cause) = progress.watch(&quantized, || quantization.apply(&exact, &quantized)) {
            // Of a full disk, llama.cpp says only "iostream error". Another write tells more.
            let file = File::options().create(true).append(true).open(&quantized);
            file.and_then(|mut file| file.write_all(&vec![0; 1 << 20])).at(out)?;
            return Err(repository.refusal(cause));
        }
        File::open(&quantized).and_then(|file| file.sync_all()).at(out)?;
        fs::rename(&quantized, out).at(out)?;
        tracing::info!("wrote {}", out.display());
        Ok(())
    }

    fn write_exact(&self, plan: Plan, out: &Path) -> Result<(), Error> {
        let Plan { mut metadata, vocabulary_size, rules, computed, unused } = plan;
        let repository = self.repository;
        let name =
            if repository.sha.is_some() { Path::new(&repository.name) } else { &repository.folder };
        metadata.set("general.name", &*name.file_name().unwrap_or_default().to_string_lossy());

        // The vocabulary alone is a file that llama.cpp loads, so it is judged before any download.
        if let Some(size) = vocabulary_size {
            let ends = vocabulary::describe(repository, &self.config, size, &mut metadata)?;
            gguf::write(out, &metadata, Vec::new()).at(out)?;
            let trial = load_checked_vocabulary(repository, out)?;
            vocabulary::declare_ends(&ends, trial.vocab(), &mut metadata)
                .map_err(|cause| repository.refusal(cause))?;
        }

        let weights = Weights::open(repository)?;
        let mut tensors =
            weights.arrange(rules, &unused).map_err(|cause| repository.refusal(cause))?;
        tensors.extend(computed);
        let progress = Progress::new(format!("converting {}", repository.name));
        progress.expect(tensors.iter().map(Tensor::bytes).sum());
        progress.watch(out, || gguf::write(out, &metadata, tensors)).at(out)
    }
}

/// Our converter for a model, or what about it needs the script.
fn architecture(repository: &Repository, config: &Value) -> Result<&'static Architecture, String> {
    let name = config["architectures"][0].as_str().unwrap_or("(unnamed)");
    match ARCHITECTURES.iter().find(|known| known.name == name) {
        None => Err(format!("the architecture {name}")),
        _ if !config["quantization_config"].is_null() => Err("a quantized checkpoint".into()),
        _ if !repository.has("tokenizer.json") => Err("a model without tokenizer.json".into()),
        Some(known) => Ok(known),
    }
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
