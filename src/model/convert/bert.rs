//! BERT, as a sentence embedder or as a cross-encoder: its settings, and the table of its tensors.

use super::plan::{Plan, Refusal, check_activation, check_layers, parse};
use super::weights::Rule;
use crate::model::repository::Repository;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;
use std::num::NonZeroU32;

/// llama.cpp's `llama_pooling_type`, by the older and the newer name in sentence-transformers.
const POOLINGS: [(u32, &str, &str); 3] = [
    (1, "pooling_mode_mean_tokens", "mean"),
    (2, "pooling_mode_cls_token", "cls"),
    (3, "pooling_mode_lasttoken", "lasttoken"),
];
const RANK_POOLING: u32 = 4;

#[derive(Deserialize)]
struct Config {
    vocab_size: NonZeroU32,
    type_vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU32,
    num_attention_heads: NonZeroU32,
    max_position_embeddings: NonZeroU32,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    id2label: Option<BTreeMap<u32, String>>,
}

/// A step of a sentence-transformers model.
#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    path: String,
}

pub(super) fn embedder(repository: &Repository, json: &Value) -> Result<Plan, Refusal> {
    let mut plan = encoder(&parse(json)?, "")?;
    plan.unused.push("pooler.");
    if let Some(pooling) = pooling(repository)? {
        plan.metadata.set("bert.pooling_type", pooling);
    }
    Ok(plan)
}

pub(super) fn classifier(_: &Repository, json: &Value) -> Result<Plan, Refusal> {
    let config: Config = parse(json)?;
    let labels = match &config.id2label {
        Some(labels) => Vec::from_iter(labels.values().map(String::as_str)),
        None => vec!["LABEL_0", "LABEL_1"],
    };
    let width = config.hidden_size.get() as usize;
    let mut plan = encoder(&config, "bert.")?;
    plan.rules.push(Rule::new("bert.pooler.dense", "cls", &[width, width]));
    plan.rules.push(Rule::new("classifier", "cls.output", &[labels.len(), width]));
    plan.metadata.set("bert.classifier.output_labels", labels);
    plan.metadata.set("bert.pooling_type", RANK_POOLING);
    Ok(plan)
}

/// The names of its tensors begin with `prefix`.
fn encoder(config: &Config, prefix: &str) -> Result<Plan, Refusal> {
    let (layers, heads) = (config.num_hidden_layers.get(), config.num_attention_heads.get());
    let sizes = [
        config.vocab_size,
        config.type_vocab_size,
        config.max_position_embeddings,
        config.hidden_size,
        config.intermediate_size,
    ];
    let sizes @ [vocabulary, types, positions, width, inner] = sizes.map(u32::from);
    check_activation(config.hidden_act.as_deref(), &["gelu", "gelu_new", "gelu_pytorch_tanh"])?;
    check_layers(layers)?;
    if width % heads != 0 {
        return Err(format!("{heads} heads do not divide a width of {width}").into());
    }
    if let Some(kind) = config.position_embedding_type.as_ref().filter(|kind| *kind != "absolute") {
        return Err(format!("the position embedding `{kind}` is unknown").into());
    }

    let mut plan = Plan::new(
        "bert",
        &[
            ("context_length", positions),
            ("embedding_length", width),
            ("feed_forward_length", inner),
            ("block_count", layers),
            ("attention.head_count", heads),
        ],
    );
    plan.vocabulary_size = Some(vocabulary as usize);
    plan.metadata.set("bert.attention.causal", false);
    plan.metadata.set("bert.attention.layer_norm_epsilon", config.layer_norm_eps.unwrap_or(1e-12));
    plan.metadata.set("tokenizer.ggml.token_type_count", types);

    let [vocabulary, types, positions, width, inner] = sizes.map(|n| n as usize);
    let rule =
        |from, to, shape: &[usize]| Rule::new(&format!("{prefix}embeddings.{from}"), to, shape);
    plan.rules.extend([
        rule("word_embeddings", "token_embd", &[vocabulary, width]),
        rule("token_type_embeddings", "token_types", &[types, width]).in_f32(),
        rule("position_embeddings", "position_embd", &[positions, width]).in_f32(),
        rule("LayerNorm", "token_embd_norm", &[width]),
    ]);
    plan.unused.push("embeddings.position_ids");
    for layer in 0..layers {
        let rule = Rule::within(format!("{prefix}encoder.layer.{layer}"), format!("blk.{layer}"));
        plan.rules.extend([
            rule("attention.self.query", "attn_q", &[width, width]),
            rule("attention.self.key", "attn_k", &[width, width]),
            rule("attention.self.value", "attn_v", &[width, width]),
            rule("attention.output.dense", "attn_output", &[width, width]),
            rule("attention.output.LayerNorm", "attn_output_norm", &[width]),
            rule("intermediate.dense", "ffn_up", &[inner, width]),
            rule("output.dense", "ffn_down", &[width, inner]),
            rule("output.LayerNorm", "layer_output_norm", &[width]),
        ]);
    }
    Ok(plan)
}

/// How sentence-transformers makes one vector of a text's. A step that GGUF has no place for would
/// change that vector, and is refused.
fn pooling(repository: &Repository) -> Result<Option<u32>, Refusal> {
    if !repository.has("modules.json") {
        return Ok(None);
    }
    let mut pooling = None;
    for module in repository.json::<Vec<Module>>("modules.json")? {
        match module.class.rsplit('.').next() {
            Some("Transformer" | "Normalize") => {}
            Some("Pooling") => {
                let settings = repository.json(&format!("{}/config.json", module.path))?;
                pooling = Some(pooling_type(&settings)?);
            }
            _ => return Err(format!("the module {} is unknown", module.class).into()),
        }
    }
    Ok(pooling)
}

fn pooling_type(settings: &serde_json::Map<String, Value>) -> Result<u32, String> {
    let modes = settings.iter().filter_map(|(key, value)| match value {
        Value::Bool(true) if key.starts_with("pooling_mode_") => Some(key.as_str()),
        Value::String(mode) if key == "pooling_mode" => Some(mode),
        _ => None,
    });
    let modes = Vec::from_iter(modes);
    let known = POOLINGS.iter().find(|&&(_, older, newer)| modes == [older] || modes == [newer]);
    known.map(|known| known.0).ok_or_else(|| format!("the pooling {modes:?} is unknown"))
}
